"""Every front end makes the request that the pipeline makes, when the model's generation config is edited."""

import json
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from server_support import SPEECH, assert_audio, serving
from support import LYRICS, ROOT, STYLE, assert_refused

from yue2_hf import RequestError, Song, Yue2Pipeline
from yue2_hf.app.commands import generate
from yue2_hf.app.model_defaults import request_defaults
from yue2_hf.app.studio.actions import Studio
from yue2_hf.app.studio.form import Form
from yue2_hf.loaders.pretrained import load_generation_config

EDITS = {"max_new_tokens": 4, "top_k": 7, "guidance_scale": 1.5, "seed": 9, "abc_sampling": {"max_tokens": 3}}
ASKED = {"style": STYLE, "lyrics": LYRICS, "semantic_sampling": {"top_p": 0.5}}
FLAGS = ["--style", STYLE, "--lyrics", LYRICS, "--semantic-sampling", '{"top_p": 0.5}', "--steps", 1]


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **settings}))


@pytest.fixture
def edited(release, tokenizer, tmp_path, monkeypatch):
    configure(release / "YuE2-3B", **EDITS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(tokenizer), "from_pretrained", lambda *args, **options: tokenizer)
    return release


@pytest.fixture
def pipe(edited):
    return Yue2Pipeline.from_pretrained(edited, dtype="float32")


@pytest.fixture
def expected(pipe):
    request = pipe.plan(STYLE, LYRICS, semantic_sampling={"top_p": 0.5}, num_inference_steps=1).request
    music = request.semantic_sampling
    assert (request.seed, request.guidance, request.abc_sampling.max_tokens) == (9, 1.5, 3)
    assert (music.max_tokens, music.top_k, music.top_p) == (4, 7, 0.5)
    return request


def test_generate_and_check(cli, edited, expected):
    assert cli("generate", "--model", edited, *FLAGS, "-o", "song", "--stop-after", "abc")[0] == 0
    assert "up to 4 tokens" in cli("check", "--model", edited, *FLAGS)[1]
    configure(edited / "YuE2-3B", max_new_tokens=2)  # A song that has been started keeps its own request.
    assert cli("generate", "--model", edited, *FLAGS, "-o", "song", "--resume")[0] == 0
    assert (song := Song.load("song")).request == expected and len(song.codes) == 4


def test_best_of(cli, edited, expected, monkeypatch):
    def refuse(settings, requests):
        raise RequestError(f"asked as the pipeline does: {requests == [expected]}")

    monkeypatch.setattr(generate, "load_pipeline", refuse)
    assert_refused(cli("generate", "--model", edited, *FLAGS, "-o", "song", "--best-of", 2), "does: True")


def test_a_batch_takes_the_configs_seed_and_fails_only_a_row_that_conflicts(cli, edited, expected, tmp_path):
    rows = [ASKED | {"id": "song"}, ASKED | {"id": "long", "semantic_sampling": {"min_tokens": 5}}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    for counts in ("1 made, 0 already done, 1 failed", "0 made, 1 already done, 1 failed"):
        _, _, err = cli("batch", "rows.json", "--model", edited, "--steps", 1, "-o", "out")
        assert counts in err and "line 1 (long): semantic_sampling.min_tokens" in err
    assert Song.load("out/song").request == expected


def test_the_server(pipe, expected, tmp_path):
    with serving(pipe, tmp_path / "jobs") as client:
        path = client.submit(ASKED | {"num_inference_steps": 1})
        assert client.ended(path)["status"] == "completed"
        extra = {"cot": "full", "num_inference_steps": 1, "semantic_sampling": ASKED["semantic_sampling"]}
        spoken = client.post(SPEECH, json={"input": LYRICS, "instructions": STYLE, "extra_params": extra})
        audio = pipe(Song(expected)).songs[0].audio
        for reply in (client.get(f"{path}/audio"), spoken):
            assert_audio(reply.content, audio)


def test_the_studio(pipe, expected, tmp_path):
    with closing(Studio(pipe, tmp_path / "songs", num_inference_steps=1)) as studio:
        request = Form(STYLE, LYRICS).to_request(studio.defaults)
    assert request == replace(expected, semantic_sampling=replace(expected.semantic_sampling, top_p=0.95))


def test_the_config_is_found_without_the_weights_where_loading_finds_it(edited, pipe, tmp_path):
    pipe.save_pretrained(tmp_path / "saved")
    pointer = json.loads((ROOT / "config.json").read_text()) | {"weights_repo": str(edited / "YuE2-3B")}
    for name in ("pointer", "pointer-with-config"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(pointer))
    configure(tmp_path / "pointer-with-config", top_k=5)
    (shutil.copytree(edited / "YuE2-3B", tmp_path / "bare") / "generation_config.json").unlink()
    for source, top_k in {"saved": 7, "pointer": 7, "pointer-with-config": 5, "bare": None, "synthetic": None}.items():
        found = request_defaults(load_generation_config(source))
        assert found == request_defaults(Yue2Pipeline.from_pretrained(source, vae=pipe.vae).model.generation_config)
        assert found.get("semantic_sampling", {}).get("top_k") == top_k


def test_a_wrong_setting_or_a_foreign_one_is_refused(cli, edited):
    configure(edited / "YuE2-3B", top_p=5)
    assert_refused(cli("generate", "--model", edited, *FLAGS), "generation config", "top_p")
    configure(edited / "YuE2-3B", no_repeat_ngram_size=2)
    assert_refused(cli("check", "--model", edited, *FLAGS), "no_repeat_ngram_size", "generation_config")
    configure(edited / "YuE2-3B", max_time=60, prefill_chunk_size=8)
    code, _, err = cli("check", "--model", edited, *FLAGS)
    assert code == 0 and "max_time" not in err and "prefill" not in err
