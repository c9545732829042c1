"""From tokens to a score, in the real vocabulary. No weights are needed."""

import random
from itertools import pairwise

import numpy as np
import pytest
from transcriber_support import SCORES, TABLES

from yue2_hf import RequestError, Score
from yue2_hf.score.music import Meter
from yue2_hf.transcriber.chord_names import CHORDS, name_chord
from yue2_hf.transcriber.notation import notate
from yue2_hf.transcriber.vocabulary import EOS, METERS, PROMPT, Kind, Vocabulary
from yue2_hf.transcriber.windows import Windowing, decode_windows

VOCABULARY, WINDOWING, MAX_TOKENS = Vocabulary(300), Windowing.choose(300.0), 5120
IDS = VOCABULARY.ids
CASES = {case["name"]: case for case in SCORES["cases"]}
# The authors' score goes back to its first key for the rests after the recording's end, and ours does not.
LAST_RESTS = ("key_change", "two_windows")


def decode_case(case):
    windows = iter(case["windows"])

    def decode(window):
        golden = next(windows)
        assert window.prefix == golden["tokens"][: golden["prefix_length"] or len(PROMPT)]
        assert (window.start, *window.keep, window.stop) == pytest.approx(
            (golden["start"], *golden["keep"], golden["stop"]), abs=1e-6
        )
        return golden["tokens"]

    return decode_windows(decode, case["duration"], WINDOWING, VOCABULARY, MAX_TOKENS)[0]


def get_sung_line(score):
    return "".join([line for line in score.to_abc().splitlines() if line.endswith("|")][::2])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "abc" in case["full"]])
def test_the_score_is_the_authors(name):
    case, events = CASES[name], decode_case(CASES[name])
    notes = sorted([note.start, note.end, note.pitch, note.voice] for event in events for note in event.notes)
    np.testing.assert_allclose(notes, sorted(case["notes"]), atol=1e-6, rtol=0)
    score = notate(events, case["duration"]).score
    assert score.warnings == ()
    for ours, theirs in ((score, case["full"]["abc"]), (score.without_chords(), case["melody"]["abc"])):
        if name in LAST_RESTS:
            assert ours.to_abc().splitlines()[:-4] == theirs.splitlines()[:-4]
            assert ours == Score.from_abc(theirs.replace("[K:F]", "").replace("[K:Eb]", ""))
        else:
            assert ours.to_abc() == theirs


@pytest.mark.parametrize(
    ("name", "vocal", "warning"),
    [
        ("note_without_cell", '"C"C8z8|"G"G12z2Az|', ""),
        ("chord_without_cell", '"C"C8E8|"C"G12z4|', ""),
        ("skipped_beat", '"C"C8z8|"G"z12|', "1 of its beats"),
        ("position_off_beat", '"C"C8E8|"G"G12z4|Z|', "1 of its beats"),
        ("no_key", '"C"C8E8|"G"G12z4|Z|', "no key"),
        ("meter_without_position", '"C"C8E8|"G"G12z4|', "1 of its beats"),
    ],
)
def test_what_loses_the_authors_whole_score_is_mended(name, vocal, warning):
    assert "error" in CASES[name]["full"]
    score = notate(decode_case(CASES[name]), CASES[name]["duration"]).score
    assert get_sung_line(score) == vocal and score.meter == "4/4"
    assert len(score.warnings) == bool(warning) and warning in "".join(score.warnings)


def test_chords_are_named_as_the_authors_name_them():
    assert len(TABLES["chord_names"]) == 24
    for key, names in TABLES["chord_names"].items():
        assert [name_chord(chord, key) for chord in CHORDS[1:]] == names.split(), key


@pytest.mark.parametrize("plan", TABLES["plans"], ids=lambda plan: str(plan["duration"]))
def test_windows_lie_where_the_authors_do(plan):
    windows = []
    decode_windows(lambda one: windows.append(one) or [EOS], plan["duration"], WINDOWING, VOCABULARY, MAX_TOKENS)
    np.testing.assert_allclose([(one.start, *one.keep) for one in windows], plan["windows"], atol=1e-6)


def test_overlap_and_lookahead_follow_the_window():
    assert Windowing.choose(300.0, window=60) == Windowing(60, 40, 20)
    assert Windowing.choose(300.0, overlap=0) == Windowing(300, 0, 0)
    for wrong in ({"window": 301}, {"overlap": 300}, {"lookahead": 201}, {"overlap": float("nan")}):
        with pytest.raises(RequestError, match=next(iter(wrong))):
            Windowing.choose(300.0, **wrong)


def write_beat(beat, start=0.0, pitch=60, notes=1):
    """Beat number `beat` of a song in 4/4 and C at 120 bpm, in a window that begins at `start`."""
    tokens = [IDS[Kind.SHIFT][4], IDS[Kind.TIME][round(50 * beat - 100 * start)]]
    tokens += [IDS[Kind.METER][METERS.index(Meter(4, 4))], IDS[Kind.POSITION][2 * (beat % 4)], IDS[Kind.KEY][0]]
    return tokens + [IDS[Kind.PITCH][pitch], IDS[Kind.LENGTH][3]] * notes


def notate_tokens(tokens, seconds):
    return notate(decode_windows(lambda _: tokens, seconds, WINDOWING, VOCABULARY, MAX_TOKENS)[0], seconds)


@pytest.mark.parametrize(
    "beats",
    [
        pytest.param([0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11], id="one is missing"),
        pytest.param([0, 1, 2, 3, 4, 5, 5, 6, 7, 8, 9, 10, 11], id="a time stands still"),
        pytest.param([0, 1, 2, 3, 4, 5, 5.2, 6, 7, 8, 9, 10, 11], id="one is stated twice"),
        pytest.param([0, 1, 2, 9, 10, 11], id="more than a bar is missing"),
    ],
)
def test_miscounted_beats_keep_the_meter_and_the_tempo(beats):
    tokens = [token for beat in beats for token in write_beat(int(beat), (int(beat) - beat) / 2)]
    score, bar_times = notate_tokens(tokens, 6.0)
    assert (score.bpm, score.seconds, bar_times) == (120, 6.0, (0, 2, 4, 6))
    assert score.to_abc().count("M:") == 1


def test_a_sung_line_above_the_range_comes_down_and_one_chord_is_doubted():
    tokens = [token for beat in range(64) for token in write_beat(beat, pitch=84)]
    tokens.insert(5, IDS[Kind.CHORD][4])
    score = notate_tokens(tokens, 32.0).score
    assert get_sung_line(score).startswith('"C"c4c4c4c4|')
    assert "an octave lower" in score.warnings[0] and "one chord" in score.warnings[1]


@pytest.mark.parametrize(("seconds", "notes"), [(290, 4), (700, 4), (400, 30)])
def test_dense_music_that_fills_the_tokens_leaves_no_hole(seconds, notes):
    def decode(window):
        assert len(window.prefix) < MAX_TOKENS - 128
        tokens, beat = list(window.prefix), int(np.ceil(2 * window.keep[0] - 1e-3))
        while len(tokens) < MAX_TOKENS and beat / 2 - window.start < window.stop - 0.01:
            tokens, beat = tokens + write_beat(beat, window.start, 60 + beat % 12, notes), beat + 1
        return [*tokens[:MAX_TOKENS], EOS]

    events, warnings = decode_windows(decode, seconds, WINDOWING, VOCABULARY, MAX_TOKENS)
    score = notate(events, seconds, warnings).score
    assert [note.pitch for note in score._music.vocal] == [60 + beat % 12 for beat in range(2 * seconds)]
    assert (score.bpm, score.warnings) == (120, ())


def test_a_model_that_loops_is_given_up():
    def decode(window):
        calls.append(window)
        return [*window.prefix, *write_beat(0), *[IDS[Kind.PITCH][60]] * MAX_TOKENS][: MAX_TOKENS + 1]

    calls = []
    _, warnings = decode_windows(decode, 450, WINDOWING, VOCABULARY, MAX_TOKENS)
    assert len(calls) <= 8 and "silent from 0 to 200 s" in warnings[0]


def draw_any_tokens(rng, window):
    """Whatever the grammar allows."""
    tokens = list(window.prefix)
    for _ in range(rng.randrange(300)):
        ids = rng.choice([ids for ids in VOCABULARY.list_allowed(tokens) if EOS not in ids])
        tokens.append(rng.choice(ids[: rng.choice((9, len(ids)))]))
    return [*tokens, EOS]


def draw_faulty_song(rng, window):
    """A song with changes of all kinds, in which some tokens are lost or wrong."""
    tokens, time, meter, beat = list(window.prefix), window.keep[0] - window.start, None, rng.randrange(2)
    period, faults = rng.uniform(0.25, 1) * max(window.stop / 30, 1), rng.choice((0, 0.02, 0.2))
    while time < min(window.stop, 299.9):
        event = [IDS[Kind.SHIFT][2], IDS[Kind.TIME][round(100 * time)]]
        if meter is None or (beat == 0 and rng.random() < 0.2):
            meter = Meter(rng.randint(2, 7), rng.choice((2, 4, 4, 8)))
            event.append(IDS[Kind.METER][METERS.index(meter)])
        event.append(IDS[Kind.POSITION][beat * 8 // meter.denominator])
        event += [rng.choice(IDS[kind]) for kind in (Kind.SECTION, Kind.KEY, Kind.CHORD) if rng.random() < 0.2]
        event += [rng.choice(IDS[Kind.PITCH]), rng.choice(IDS[Kind.LENGTH][:9])]
        event += [IDS[Kind.SHIFT][2], rng.choice(IDS[Kind.PITCH])]
        wrong = (rng.choice(IDS[VOCABULARY.split(one)[0]]) if rng.random() < faults else one for one in event)
        tokens += [token for token in wrong if rng.random() >= faults]
        time, beat = time + period * rng.uniform(0.9, 1.1), (beat + 1) % meter.beats
    return [*tokens, EOS]


@pytest.mark.parametrize("draw", [draw_any_tokens, draw_faulty_song])
def test_any_tokens_give_a_score_in_the_dialect(draw):
    made = 0
    for seed in range(60):
        rng = random.Random(seed)
        seconds = rng.uniform(301, 500) if seed % 10 == 0 else rng.uniform(3, 40)
        events, _ = decode_windows(lambda one, rng=rng: draw(rng, one), seconds, WINDOWING, VOCABULARY, MAX_TOKENS)
        try:
            score, bar_times = notate(events, seconds)
        except RequestError as error:
            assert "no beat" in str(error), seed
            continue
        made += 1
        for text in (score.to_abc(), score.without_chords().to_abc()):
            again = Score.from_abc(text)
            assert again.warnings == () and again.to_abc() == text, seed
        assert len(bar_times) == score.sections[-1].bars.stop + 1, seed
        assert all(before < after for before, after in pairwise(bar_times)) and bar_times[-1] > seconds - 1e-5, seed
        heard = {(note.pitch % 12, note.voice) for event in events for note in event.notes}
        voices = enumerate((score._music.vocal, score._music.ins))
        assert {(note.pitch % 12, voice) for voice, notes in voices for note in notes} <= heard, seed
    assert made > 20
