import random

import pytest
from score_support import EXAMPLE, MODEL_SCORES, random_music
from support import run_python

from yue2_hf import Score
from yue2_hf.lyrics.syllables import count_syllables
from yue2_hf.score.lyrics_fit import fit_warnings
from yue2_hf.score.music import ScoreError
from yue2_hf.score.theory import parse_key
from yue2_hf.score.writer import write_abc

HEADER = EXAMPLE[: EXAMPLE.index("K:G")]
TEXTS = pytest.mark.parametrize("text", [EXAMPLE, *(path.read_text() for path in MODEL_SCORES)], ids=len)


def one_group(vocal, ins="Z|", key="C"):
    return f"{HEADER}K:{key}\nV: Vocal\n{vocal}\nV: Ins\n{ins}\n"


def pitches(score):
    return [note.pitch for note in score._music.vocal]


def test_the_example():
    score = Score.from_abc(EXAMPLE)
    assert (score.seconds, score.bpm, score.key, score.meter, score.has_chords) == (18.75, 96, "G", "4/4", True)
    assert score.sections == (
        ("intro", range(2), 0, 5, 1),
        ("verse", range(2, 6), 5, 13.75, 9),
        ("chorus", range(6, 8), 13.75, 18.75, 3),
    )
    assert pitches(score) == [62, 67, 69, 71, 69, 67, 73, 74, 72, 71, 73, 76, 81]


def test_score_needs_no_torch(tmp_path):
    script = "import sys, yue2_hf; yue2_hf.Score.from_abc(sys.argv[1]); print({'torch', 'numpy'} & set(sys.modules))"
    assert run_python(script, EXAMPLE, cwd=tmp_path) == "set()\n"


@TEXTS
def test_the_models_spelling_is_reproduced_from_the_notes(text):
    score = Score.from_abc(text)
    assert write_abc(score._music) == score.to_abc() == score.transpose(5).transpose(-5).to_abc() == text


def test_another_valid_spelling_is_kept_until_an_edit():
    text = one_group("c2-c2z12|Z|", "Z|Z|")
    score = Score.from_abc(text)
    assert score.with_tempo(96).transpose(0).without_chords().to_abc() == text
    assert score.with_tempo(97).to_abc() == one_group("c4z12|Z|", "Z2|").replace("=96", "=97")


def test_accidentals_hold_in_every_octave_and_over_ties():
    assert pitches(Score.from_abc(one_group("^F2f2=f2F2z8|"))) == [66, 78, 77, 65]
    held = Score.from_abc(one_group("z12^F4-|F4F4z8|", "Z2|"))
    assert pitches(held) == [66, 65] and "z12^F4-|^F4=F4z8|" in write_abc(held._music)
    assert "^^c16|" in Score.from_abc(one_group("^c16|", key="Dm")).transpose(1).to_abc()


def test_write_then_read_and_transposing_there_and_back():
    for seed in range(300):
        generator = random.Random(seed)
        score, step = Score(random_music(generator)), generator.randint(-24, 24)
        moved = Score.from_abc(score.transpose(step).to_abc())
        assert Score.from_abc(score.to_abc()) == score == moved.transpose(-step)
        assert pitches(moved) == [pitch + step for pitch in pitches(score)]


def test_edits():
    score = Score.from_abc(EXAMPLE)
    assert 'K:Ab\n% intro\nV: Vocal\nZ|"Ab"z8"Eb/G"z6E2|' in score.transpose(1).to_abc()
    assert score.with_key("e flat major") == score.transpose(-4) and score.with_tempo(48).seconds == 37.5
    assert score.transpose(-9).with_key("F") == score.transpose(-2)  # Down would leave the voice's band.
    assert "G2A2B6A2G4-|" in score.without_chords().to_abc() and "V: Ins\nZ2|" in score.to_abc()
    assert [one.label for one in score.repeat("verse").cut("intro").sections] == ["verse", "verse", "chorus"]
    assert score.repeat("verse", 3).cut("Verse 2").cut(1) == score == score.arrange(["intro", 1, -1])
    assert Score.from_abc(score.arrange(["chorus", "intro"]).to_abc()).key == "A"
    moved = Score.from_abc(one_group('"C"z4e4z8|', "C16|")).instrumental()
    assert moved.to_abc() == one_group('"C"z16|', "C4e4C8|") and moved.instrumental() is moved
    for edit, message in (
        (lambda: score.with_key("Em"), "G has the same signature"),
        (lambda: score.transpose(100), "MIDI range"),
        (lambda: score.cut("bridge"), "it has intro, verse, chorus"),
        (lambda: score.arrange([]), "1 to 20,000 bars"),
        (lambda: score.repeat("verse", 20_000), "limit of 20,000 bars"),
    ):
        with pytest.raises(ValueError, match=message):
            edit()


def test_random_edits_stay_valid():
    for seed in range(150):
        generator = random.Random(seed)
        score = Score(random_music(generator))
        order = generator.choices(range(len(score.sections)), k=4)
        arranged = score.arrange(order)
        assert arranged.seconds == pytest.approx(sum(score.sections[i].end - score.sections[i].start for i in order))
        assert set(score._music.vocal) <= set(score.instrumental()._music.ins)
        for edited in (arranged, score.instrumental(), score.without_chords()):
            assert Score.from_abc(edited.to_abc()) == edited


@pytest.mark.parametrize(
    ("text", "key"), [("bb", "Bb"), ("F♯ minor", "F#m"), ("a#m", "Bbm"), (" Gb ", "F#"), ("b", "B")]
)
def test_key_names(text, key):
    assert parse_key(text) == key


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (one_group("c16|c8|", "Z2|"), "line 10, voice Vocal, bar 2: its lengths add up to 8 units"),
        (one_group("Z|", '"C"z16|'), "line 12, voice Ins, bar 1: the chord 'C' belongs in Vocal"),
        (one_group('"C9"z16|'), "line 10, voice Vocal, bar 1: the chord 'C9' is outside"),
        (one_group("c5z11|"), "the length 5"),
        (one_group("(3cde z12|"), r"'\(3cde z12' is outside"),
        (one_group("c8-d8|"), "another pitch"),
        (one_group("c16-|Z|", "Z2|"), "bar 2: a tie leads into a rest"),
        (one_group("Z2|"), "has 1 bars, and Vocal's has 2"),
        (one_group("Z4|Z|"), "at most 4 bars"),
        (one_group("z8[K:D]z8|"), "voice Ins, bar 1: its meter or key"),
        (one_group("c'''''16|"), "MIDI range"),
        (EXAMPLE.replace("M:4/4", "M:C"), "line 3: meter must be"),
        (HEADER, "ends before its first whole group"),
        ("z" * 3_000_000, "limit"),
    ],
    ids=lambda value: value[-24:],
)
def test_errors_name_line_voice_and_bar(text, message):
    with pytest.raises(ScoreError, match=message):
        Score.from_abc(text)


def test_a_score_cut_anywhere_is_mended_to_its_last_whole_group(caplog):
    ends = {
        EXAMPLE.index(line) + len(line): bars for line, bars in (("fz3|", 2), ("d2e2|", 5), ("b4|", 6), ("A16|", 8))
    }
    for cut in range(min(ends), len(EXAMPLE)):
        score = Score.from_abc(EXAMPLE[:cut])
        assert len(score._music.bars) == ends[max(end for end in ends if end <= cut)]
        assert bool(score.warnings) == (cut not in ends and cut - 1 not in ends)
        assert not Score.from_abc(score.to_abc()).warnings
    assert "cut off" in caplog.text
    assert Score.from_abc(one_group("c16-|") + "V: Vo").to_abc() == one_group("c16|")


def test_damaged_text_is_read_or_refused_cleanly():
    generator, refused = random.Random(0), 0
    for _ in range(2000):
        at = generator.randrange(len(EXAMPLE))
        text = (
            EXAMPLE[:at] + generator.choice(["", *'z|"-\n9^%', "[K:D]", "²"]) + EXAMPLE[at + generator.randrange(3) :]
        )
        try:
            music = Score.from_abc(text)._music
        except ScoreError as error:
            assert str(error).startswith("line ")
            refused += 1
        else:
            assert Score.from_abc(write_abc(music))._music == music
    assert 1000 < refused < 2000


@pytest.mark.parametrize(
    ("text", "count"),
    [("The kettle hums at half past five", 8), ("石桥下的水", 5), ("Привет, мир", 3), ("きょうは 노래", 5)],
)
def test_syllables(text, count):
    assert count_syllables(text) == count


def test_lyrics_that_fit_badly():
    score, verse = Score.from_abc(EXAMPLE), "[Verse 1]\n" + "la " * 10
    assert fit_warnings(verse + "\n[Chorus]\nla la la", score._music) == []
    assert "about 60 syllables for the score's 13" in fit_warnings(verse + "la " * 50, score._music)[0]
    assert fit_warnings(verse + "\n[Bridge]\nla", score._music) == [
        "the lyrics have a section 'bridge', and the score has none"
    ]
