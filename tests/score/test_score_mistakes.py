"""Whatever a user gives wrongly is a `RequestError`. The front ends show any other exception as a bug of ours."""

import itertools
import random
import re

import pytest
from score_support import EXAMPLE
from test_score_abc import JIG
from test_score_musicxml import CLOSE, OPEN, document, ending, note, sound

from yue2_hf import RequestError, Score, check_lyrics, tidy_lyrics
from yue2_hf.common.errors import collect_warnings

ROUNDS = 60
SCORE = Score.from_abc(EXAMPLE)
REPEATS = document(
    "<attributes><key><fifths>1</fifths><mode>dorian</mode></key><transpose><chromatic>2</chromatic></transpose>"
    f'</attributes><sound tempo="90"/>{OPEN}{note("C")}',
    ending(1) + note("D", more='<tie type="start"/>') + CLOSE,
    ending(2) + note("D") + "<backup><duration>6</duration></backup>" + note("E", 3) + sound("dacapo"),
)
PASTED = "[ti:A]\n[00:01.00][00:09.5]**Verse 1:** la (x2)\nG  D\n1\n00:00:01,000 --> 00:00:02,000\n{soc}&amp;\n(Chorus)"
RTF = r"{\rtf1\ansi\ansicpg1252{\fonttbl{\f0\fcharset128 A;}}\uc1\f0 [Verse]\par caf\'e9 \u-10179?\u-8704?\par}"
NUMBERS = (b"", b"0", b"-1", b"0.001", b"33", b"9999999999", b"9" * 5000, "²".encode(), "٣".encode())


def damage(data, rng):
    """The data with a number replaced, cut off, or with a few bytes changed, dropped or copied from elsewhere."""
    if rng.random() < 0.3:
        number = rng.choice(list(re.finditer(rb"[0-9]+", data)))
        return data[: number.start()] + rng.choice(NUMBERS) + data[number.end() :]
    for _ in range(rng.randint(1, 3)):
        at, source = rng.randrange(len(data)), rng.randrange(len(data))
        data = data[:at] + rng.choice([rng.randbytes(1), data[source : source + 9]]) + data[at + rng.randrange(4) :]
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


def count_refusals(clean, read):
    rng, refused = random.Random(0), 0
    for _ in range(ROUNDS):
        try:
            with collect_warnings():
                read(damage(clean, rng))
        except RequestError:
            refused += 1
    return refused


@pytest.mark.parametrize(
    ("suffix", "clean"),
    [(".abc", None), (".abc", JIG.encode()), (".mid", None), (".xml", None), (".xml", REPEATS), (".mxl", None)],
    ids=["dialect", "ordinary", "midi", "musicxml", "repeats", "archive"],
)
def test_a_damaged_file_is_refused_or_gives_a_valid_score(suffix, clean, tmp_path):
    path = SCORE.save(tmp_path / f"a{suffix}")

    def read(data):
        path.write_bytes(data)
        score = Score.load(path)
        assert Score.from_abc(score.to_abc()) == score

    assert count_refusals(clean or path.read_bytes(), read) > 0


@pytest.mark.parametrize("clean", [PASTED, RTF], ids=["pasted", "rtf"])
def test_damaged_lyrics_are_refused_or_tidied(clean):
    def read(data):
        text = data.decode(errors="replace")
        check_lyrics(text)
        tidy_lyrics(text).encode()

    assert count_refusals(clean.encode(), read) < ROUNDS


@pytest.mark.parametrize("value", [1.5, True, b"C", object(), [None], {"C": 1}, "\0.abc", "\ud800", 10**30])
def test_a_bad_argument_of_any_method_is_the_users_mistake(value, tmp_path):
    path = SCORE.save(tmp_path / "a.abc")
    for call in (
        *(Score.from_abc, Score.load, Score.from_audio, SCORE.save, SCORE.transpose, SCORE.with_key, SCORE.with_tempo),
        *(SCORE.with_chords, SCORE.harmonize, SCORE.find, SCORE.arrange, SCORE.cut, SCORE.repeat),
        lambda value: Score.load(path, track=value),
        lambda value: Score.from_audio(path, bpm=value),
        lambda value: SCORE.with_chords("C", value),
        lambda value: SCORE.repeat(0, value),
    ):
        with pytest.raises(RequestError):
            call(value)


def test_endless_sections_and_half_a_character_are_refused():
    with pytest.raises(RequestError, match="20,000 bars"):
        SCORE.arrange(itertools.repeat(0))
    with pytest.raises(RequestError, match="half of a character"):
        Score.from_abc(EXAMPLE.replace("intro", "\ud83c"))
