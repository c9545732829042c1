"""Typed chords, chords found for a melody, and the preview."""

import random

import numpy as np
import pytest
import soundfile
from score_support import random_music
from support import ROOT

from yue2_hf import Score
from yue2_hf.app.cli import main
from yue2_hf.common.errors import collect_warnings
from yue2_hf.score.formats.reading import read_any_abc

EXAMPLE = ROOT / "examples/score.abc"
SCORE = Score.load(EXAMPLE)


def tune(body, key="C", meter="4/4"):
    return Score(read_any_abc(f"M:{meter}\nL:1/4\nQ:1/4=60\nK:{key}\n{body}\n")[0])


def chords(score):
    return [" ".join(symbol for _, symbol in bar.chords) for bar in score._music.bars]


@pytest.mark.parametrize(
    "typed", ["Em C", "Em, C", "Em-C", "Em - C", "| Em | C |", "E-|C", "Emin\r\nC", "Em | C |\nEm | C", ["Em", "C"]]
)
def test_a_sections_chords_are_replaced_and_nothing_else(typed):
    edited, before = SCORE.with_chords(typed, "chorus"), chords(SCORE)
    assert chords(edited) == [*before[:10], "Em", "C", "Em", "C", *before[14:]]
    assert edited.without_chords() == SCORE.without_chords()
    assert Score.from_abc(edited.to_abc()) == edited


def test_chords_share_a_bar_on_its_beats():
    with collect_warnings() as warnings:
        bars = tune("C4|C4|C4|C4|").with_chords("C G9 | % | F G Am | N.C.")._music.bars
    halves = ((0, "C"), (512, "G7"))
    assert [bar.chords for bar in bars] == [halves, halves, ((0, "F"), (512, "G"), (768, "Am")), ()]
    assert warnings == ["Score: chords rewritten: G9 as G7."]


@pytest.mark.parametrize(
    ("typed", "section", "message"),
    [
        ("C H7", None, "'H7' is not a chord"),
        (" ", None, "no chords"),
        ("C D E F G", "chorus", "fill 5 bars, and bars 11 to 14"),
        ("C D E F G |", None, "too few for 5 chords"),
        ("C N.C. |", None, "cannot follow"),
        ("C", "bridge", "no section 'bridge'"),
    ],
)
def test_bad_chords_are_refused(typed, section, message):
    with pytest.raises(ValueError, match=message):
        SCORE.with_chords(typed, section)


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (tune("CDEG|AFAc|BGdB|c4|"), ["C", "F", "G", "C"]),
        (tune("Acec|dfdA|e^GBe|A4|", "Am"), ["Am", "Dm", "E", "Am"]),
        (tune("EGB|cAc|BdF|E3|", "Eb", "3/4"), ["Eb", "Ab", "Bb", "Eb"]),
        (tune("CEGE|FAGB|c4|"), ["C", "F G", "C"]),
        (tune('CDEG|"Dm7"AFAc|BGdB|c4|').with_chords("N.C. Dm7 N.C. N.C."), ["C", "Dm7", "G", "C"]),
    ],
)
def test_a_melody_gets_the_chords_that_it_outlines(score, expected):
    assert chords(score.harmonize()) == expected


def test_harmonizing_keeps_to_its_section_and_says_when_nothing_is_left_to_do():
    assert [bool(one) for one in chords(SCORE.without_chords().harmonize("outro"))] == [False] * 14 + [True] * 2
    with collect_warnings() as warnings:
        assert SCORE.harmonize() is SCORE
    assert "have chords already" in warnings[0]


def test_any_score_with_new_chords_is_in_the_dialect():
    for seed in range(40):
        score = Score(random_music(random.Random(seed)))
        has_notes = score._music.vocal or score._music.ins
        for edited in (score.with_chords("F#m7"), score.harmonize() if has_notes else score.with_chords("C")):
            assert all(chords(edited)) and Score.from_abc(edited.to_abc()) == edited, seed


def test_the_preview_sounds_each_note_and_chord_at_its_time():
    def loudest(audio, count):
        spectrum = np.abs(np.fft.rfft(audio * np.hanning(len(audio)), rate))
        peaks = [at for at in np.argsort(-spectrum)[:40] if spectrum[at] == spectrum[at - 2 : at + 3].max()]
        return {round(69 + 12 * np.log2(hertz / 440)) for hertz in peaks[:count]}

    audio, rate = tune('A c z2|"F"z4|').preview()
    seconds = audio.reshape(8, rate)
    assert (loudest(seconds[0], 1), loudest(seconds[1], 1), loudest(seconds[4], 4)) == ({69}, {72}, {41, 48, 53, 57})
    assert not seconds[2:4].any() and audio.dtype == np.float32
    with pytest.raises(ValueError, match="at most 30"):
        SCORE.with_tempo(1).preview()


@pytest.mark.parametrize("suffix", [".wav", ".FLAC", ".mp3", ".ogg"])
def test_convert_writes_a_preview(tmp_path, suffix):
    short = SCORE.arrange(["intro"])
    assert main(["score", "convert", str(short.save(tmp_path / "a.abc")), str(tmp_path / f"a{suffix}")]) == 0
    audio, rate = soundfile.read(tmp_path / f"a{suffix}")
    assert len(audio) / rate == pytest.approx(short.seconds, abs=0.1) and 0.1 < np.abs(audio).max() < 1


def test_the_command_puts_chords_in_the_new_key_on_the_sections_as_read(capsys):
    flags = ["--chords", "3=D E", "--cut", "intro", "--key", "A", "--strip-chords", "--harmonize"]
    assert main(["score", "edit", str(EXAMPLE), *flags]) == 0
    found = chords(Score.from_abc(capsys.readouterr().out))
    assert found[8:12] == ["D", "E", "D", "E"] and all(found) and found[-1].endswith("A")
