"""`yue2-hf score`."""

import shlex
import shutil
from pathlib import Path

import pytest
from support import ROOT, run_python

from yue2_hf import Score
from yue2_hf.app.cli import main

TEXT = (ROOT / "examples/score.abc").read_text()
SCORE = Score.from_abc(TEXT)


@pytest.fixture
def score(tmp_path, monkeypatch, capfd):
    """Runs a command beside `a.abc`, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/score.abc", "a.abc")
    return lambda line: (main(["score", *shlex.split(line)]), *capfd.readouterr())


def test_check_passes_the_dialect_and_shows_warnings(score):
    assert score("check a.abc") == (0, "a.abc: G, 4/4, 88 bpm, 16 bars, 43.6 s, with chords\n", "")
    Path("cut.ABC").write_text(TEXT[:-9], encoding="utf-16", newline="\r\n")
    status, printed, errors = score("check cut.ABC")
    assert status == 0 and "14 bars" in printed and errors.count("cut off") == 1


def test_check_names_the_place_and_the_way_out(score):
    Path("b.abc").write_text(TEXT.replace("A8z6F2", "A8z6F4"))
    status, printed, errors = score("check b.abc")
    assert (status, printed, errors.count("\n")) == (1, "", 1)
    assert "b.abc: line 16, voice Vocal, bar 4" in errors and "yue2-hf score convert" in errors


def test_convert_brings_ordinary_abc_into_the_dialect_and_says_what_was_lost(score):
    Path("tune.abc").write_text("X:1\nT:Tune\nM:C\nL:1/4\nQ:1/4=100\nK:D\n|: {e}d c B A :|\n")
    assert score("check tune.abc")[0] == 1
    status, printed, errors = score("convert tune.abc b.abc")
    assert (status, printed) == (0, "b.abc\n") and "grace" in errors
    assert score("check b.abc")[:2] == (0, "b.abc: D, 4/4, 100 bpm, 2 bars, 4.8 s, no chords\n")


@pytest.mark.parametrize("name", ["b.musicxml", "b.mid"])
def test_convert_there_and_back(score, name):
    assert score(f"convert a.abc {name}") == (0, f"{name}\n", "")
    assert score(f"convert {name} -o c.abc") == (0, "c.abc\n", "")
    assert Path("c.abc").read_text() == TEXT


@pytest.mark.parametrize("track", ["2", "Ins"])
def test_track_picks_the_melody(score, track):
    score("convert a.abc b.musicxml")
    assert Score.from_abc(score(f"edit b.musicxml --track {track}")[1]).sections[0].vocal_notes == 9


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", SCORE),
        ("--transpose -3 --bpm 120", SCORE.transpose(-3).with_tempo(120)),
        ("--key Bb --strip-chords", SCORE.transpose(3).without_chords()),
        ("--instrumental", SCORE.instrumental()),
        ("--cut 1 --cut outro --repeat 3", SCORE.arrange([1, 2, 2])),
        ("--arrange 'chorus, 2,Chorus 1' --repeat verse:3", SCORE.arrange([2, 1, 1, 1, 2])),
    ],
)
def test_edit(score, flags, expected):
    assert score(f"edit a.abc {flags}") == (0, expected.to_abc(), "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("edit a.abc --cut bridge", "intro, verse, chorus, outro"),
        ("edit a.abc --cut 0", "1 to 4"),
        ("edit a.abc --repeat verse:x", "SECTION:TIMES"),
        ("edit a.abc --cut 2 --repeat verse", "both"),
        ("edit a.abc --arrange verse --cut verse", "no section"),
        ("edit a.abc --bpm 0", "bpm"),
        ("edit a.abc --bpm 99 -o a.abc", "--overwrite"),
        ("convert a.abc", "one output"),
        ("convert a.abc b.abc -o c.abc", "one output"),
        ("convert a.abc b.pdf", ".svg"),
        ("show missing.abc", "missing.abc"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(score, line, message):
    status, printed, errors = score(line)
    assert (status, printed, errors.count("\n")) == (1, "", 1) and message in errors
    assert [path.read_text() for path in Path().iterdir()] == [TEXT]


def test_a_file_can_be_edited_in_place(score):
    assert score("edit a.abc --bpm 99 -o a.abc --overwrite")[0] == 0
    assert Path("a.abc").read_text() == TEXT.replace("=88", "=99")


def test_show_prints_what_the_docs_say(score):
    status, printed, _ = score("show a.abc")
    assert status == 0 and printed.splitlines()[3].split() == ["2", "verse", "3-10", "0:05.5", "21.8", "28"]
    assert printed in (ROOT / "docs/scores.md").read_text()


def test_a_tune_is_fitted_and_gets_its_words(score, tmp_path):
    (tmp_path / "words.txt").write_text("Chorus:\nHold the light for me tonight\n")
    code, _, err = score("edit a.abc --fit words.txt --lyrics-file words.txt -o b.musicxml")
    assert code == 0 and "chorus has bars" in err
    assert score("show b.musicxml")[1].endswith("\n[Chorus]\nHold the light for me tonight\n")
    assert "holds no words" in score("convert b.musicxml b.abc")[2]


def test_abc_needs_no_large_library(score, tmp_path):
    lines = ["check a.abc", "show a.abc", "edit a.abc --key A", "convert a.abc b.abc"]
    script = (
        f"import sys\nfrom yue2_hf.app.cli import main\n"
        f"assert not any(main(['score', *one.split()]) for one in {lines})\n"
        "print({'torch', 'numpy', 'verovio', 'music21'} & set(sys.modules))"
    )
    assert run_python(script, cwd=tmp_path).endswith("set()\n")
