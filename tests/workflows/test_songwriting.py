"""The walkthrough's commands, in order. Flags are added that choose the tiny checkpoint and keep the songs short."""

import re
import shlex
from pathlib import Path

from support import ROOT
from tinytag import TinyTag

from yue2_hf import Score, Song
from yue2_hf.workflows import editing

PAGE = (ROOT / "docs/songwriting.md").read_text()
SMALL = ["--model", "TINY", "--steps", "1", "--abc-sampling", '{"max_tokens": 2}']
SMALL += ["--semantic-sampling", '{"min_tokens": 25, "max_tokens": 25}']
HEADER = (ROOT / "examples/score.abc").read_text().split("% intro")[0]
BARS = '% {}\nV: Vocal\n"G"G4A4B4d4|\nV: Ins\nZ|\n'


def test_the_walkthrough_ends_in_a_tagged_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(editing, "LEEWAY", 2)
    words = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1]
    Path("words.txt").write_text(words)
    Path("new-words.txt").write_text(words.replace("ramp", "rope"))
    Score.from_abc(HEADER + BARS.format("verse") * 3).without_chords().save("hum.m4a")

    blocks = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "")
    for _, *command in map(shlex.split, blocks.splitlines()):
        code, _, errors = cli(*command, *(SMALL if command[0] == "generate" else []))
        assert code == 0, errors
        if "--stop-after" in command:  # Made-up weights plan no chorus.
            plan = Score.from_abc(HEADER + BARS.format("verse") + BARS.format("chorus") + 3 * BARS.split("\n", 1)[1])
            plan.with_tempo(400).save("plan.abc", overwrite=True)

    tags = TinyTag.get("Last Ferry.m4a")
    assert (tags.title, tags.artist) == ("Last Ferry", "My band") and "rope" in tags.other["lyrics"][0]
    assert Song.load("two.mp3").origin["changed"] == ["chorus"] and Score.load("tune.abc").has_chords
