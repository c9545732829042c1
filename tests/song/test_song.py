import base64
import doctest
import functools
import io
import re
import shutil
import sys
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest
import soundfile
from support import LYRICS, QUICK, ROOT, STYLE

from yue2_hf import Score, Song
from yue2_hf.song.arguments import make_request

EXAMPLE = ROOT / "examples/score.abc"


def test_a_notebook_plays_a_song_that_has_audio():
    song = Song(make_request({"style": STYLE, "lyrics": LYRICS}))
    assert song._repr_html_() is None
    tone = np.sin(np.arange(48000, dtype=np.float32) / 20) * np.float32([[0.5], [0.25]])
    html = replace(song, audio=tone)._repr_html_()
    data = re.fullmatch(r'<audio controls src="data:audio/mpeg;base64,([^"]+)"></audio>', html)[1]
    heard, rate = soundfile.read(io.BytesIO(base64.b64decode(data)))
    assert rate == 48000 and np.abs(heard.T - tone)[:, 2000:-2000].max() < 0.02


def test_a_notebook_shows_a_scores_sheet_with_its_labels_as_text():
    score = Score.from_abc(EXAMPLE.read_text().replace("% verse", "% <script>verse</script>"))
    sheet = ElementTree.fromstring(score._repr_svg_())
    assert {"<script>verse</script>", "chorus"} <= {text.strip() for text in sheet.itertext()}
    assert not [element for element in sheet.iter() if element.tag.endswith("script")]


def test_without_the_score_extra_a_notebook_says_what_to_install(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "verovio", None)
    assert Score.load(EXAMPLE)._repr_svg_() is None and ".[score]" in caplog.text


@pytest.mark.parametrize("module", ["score.score", "song.song"])
def test_the_docstrings_examples_run(module, pipe, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    quick = functools.partial(pipe, **QUICK)
    quick.plan = functools.partial(pipe.plan, **QUICK)
    song = quick(STYLE, LYRICS, seed=7).songs[0] if module == "song.song" else SimpleNamespace(abc=EXAMPLE.read_text())
    names = {"pipe": quick, "song": song, "score": Score.load(EXAMPLE)}
    result = doctest.testmod(import_module(f"yue2_hf.{module}"), extraglobs=names, verbose=False)
    assert result.attempted > 3 and not result.failed
