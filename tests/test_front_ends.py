"""The same request makes the same song, with the same warnings, error and record, whichever way it comes in."""

import json
import logging
import re
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from server_support import serving
from support import LYRICS, ROOT, STYLE, assert_same_song

from yue2_hf import RequestError, Song, Yue2ForCausalLM, Yue2Pipeline
from yue2_hf.app.studio.actions import Studio
from yue2_hf.app.studio.form import Form

SCORE = (ROOT / "examples/score.abc").read_text()
# The studio has no fields for sampling or guidance, so those come from the generation config.
SHORT = {"do_sample": True, "max_new_tokens": 4, "abc_sampling": {"max_tokens": 3}}
CASES = {
    "edited config": ({"top_k": 7, "min_p": 0.5, "temperature": 0.8}, {}),
    "supplied score": ({}, {"abc": SCORE, "bpm": 100}),
    "guidance": ({"guidance_scale": 1.5}, {}),
    "chunked prefill": ({"prefill_chunk_size": 16}, {}),
    "out of time": ({"max_time": 0}, {"abc": SCORE}),
    "broken weights": ({}, {}),
}
FAILURES = {"out of time": "max_time or a stopping criterion ended the semantic stage", "broken weights": "not finite"}


class FrontEnds:
    """Each method returns the folder of its song, or the message of its error."""

    def __init__(self, release, cli, fields):
        self.pipe, self.cli = Yue2Pipeline.from_pretrained(release, dtype="float32"), cli
        self.pipe.set_progress_bar_config(disable=True)
        self.told = {}  # The warnings of the front ends whose users see no log.
        self.flags = ["--model", release, "--dtype", "float32", "--device", "cpu", "--steps", 1]
        self.fields = {"style": STYLE, "lyrics": LYRICS, "seed": 3} | fields
        self.arguments = {"prompt": STYLE, "lyrics": LYRICS, "seed": 3, "num_inference_steps": 1} | fields

    def in_python(self, name, make):
        try:
            return make().save(name)
        except (FloatingPointError, RequestError) as error:
            return str(error)

    def call(self):
        return self.in_python("call", lambda: self.pipe(**self.arguments).songs[0])

    def stages(self):
        pipe = self.pipe
        return self.in_python(
            "stages", lambda: pipe.decode(pipe.synthesize(pipe.generate_codes(pipe.plan(**self.arguments))))
        )

    def stream(self):
        return self.in_python("stream", lambda: list(self.pipe.stream(**self.arguments))[-1])

    def command(self):
        Path("song.json").write_text(json.dumps(self.fields))
        code, _, err = self.cli("generate", "song.json", "-o", "command", *self.flags)
        return err.splitlines()[-1] if code else Path("command")

    def batch(self):
        Path("rows.jsonl").write_text(json.dumps(self.fields | {"id": "song"}))
        code = self.cli("batch", "rows.jsonl", "-o", "batch", *self.flags)[0]
        return json.loads(Path("batch/_summary.jsonl").read_bytes())["error"] if code else Path("batch/song")

    def server(self):
        with serving(self.pipe, Path("jobs")) as client:
            job = client.ended(client.submit(self.fields | {"num_inference_steps": 1}))
        self.told["server"] = job["warnings"]
        return job["error"]["message"] if job["error"] else Path("jobs", job["id"])

    def studio(self):
        form = Form(STYLE, LYRICS, seed="3", score=self.fields.get("abc", ""), bpm=str(self.fields.get("bpm", "")))
        with closing(Studio(self.pipe, Path("studio"), num_inference_steps=1)) as studio:
            operation = studio.start(partial(studio.render, form=form))
            assert operation.finished.wait(300)
        for note in operation.notes:
            if "under Options" not in note:  # This one is about the page's own fields.
                logging.getLogger("yue2_hf").warning(note)
        return operation.summary if operation.failed else Path("studio", *operation.takes)


def record_of(song):
    weights = {name: song.weights[name] for name in ("model", "vae", "scheduler")}
    return song.request, song.prompt_ids, song.execution, list(song.timings), weights


@pytest.mark.parametrize("case", CASES)
def test_every_front_end_makes_the_same_song(case, release, cli, tokenizer, tmp_path, monkeypatch, caplog):
    config, fields = CASES[case]
    (release / "YuE2-3B/generation_config.json").write_text(json.dumps(SHORT | config))
    if case == "broken weights":
        weights = {name: one.clone() for name, one in load_file(release / "YuE2-3B/model.safetensors").items()}
        weights["model.norm.weight"][0] = float("nan")
        save_file(weights, release / "YuE2-3B/model.safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(tokenizer), "from_pretrained", lambda *args, **options: tokenizer)
    front_ends, results, warnings = FrontEnds(release, cli, fields), {}, {}
    for name in ("call", "stages", "stream", "command", "batch", "server", "studio"):
        caplog.clear()
        results[name] = getattr(front_ends, name)()
        logged = [one.getMessage() for one in caplog.records if one.levelno == logging.WARNING]
        warnings[name] = [re.sub(r"(?i)^(warning: )?line 1 \(song\): ", "", one) for one in logged]

    warnings |= front_ends.told
    assert warnings == dict.fromkeys(warnings, warnings["call"])
    if case in FAILURES:
        assert FAILURES[case] in results["call"]
        assert [name for name, result in results.items() if results["call"][1:] not in str(result)] == []
        return
    expected = Song.load(results["call"])
    assert "The music was truncated at 4 tokens" in warnings["call"][-1]
    assert expected.execution["semantic"] == ("plain" if case == "chunked prefill" else "tuned")
    assert expected.request.guidance == config.get("guidance_scale", 1)
    assert expected.request.semantic_sampling.min_p == config.get("min_p", 0)
    for name, folder in results.items():
        song = Song.load(folder)
        assert record_of(song) == record_of(expected), name
        assert_same_song(song, expected)


def test_whatever_knows_its_songs_goes_through_generate(release, cli, tokenizer, tmp_path, monkeypatch):
    (release / "YuE2-3B/generation_config.json").write_text(json.dumps(SHORT))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(tokenizer), "from_pretrained", lambda *args, **options: tokenizer)
    generate = Yue2ForCausalLM.generate

    def only_code_five(ids, scores):
        scores[:, 151853 + 5] += 1000
        return scores

    def overridden(self, input_ids, **options):
        return generate(self, input_ids, **options, logits_processor=[only_code_five])

    front_ends = FrontEnds(release, cli, {"abc": SCORE})
    pipe, usual = front_ends.pipe, Song.load(front_ends.call())
    monkeypatch.setattr(Yue2ForCausalLM, "generate", overridden)
    for name in ("stages", "command", "studio"):
        assert Song.load(getattr(front_ends, name)()).codes.tolist() == [5] * 4, name
    assert pipe(**front_ends.arguments, best_of=2, rank=lambda song: 0).songs[0].codes.tolist() == [5] * 4
    assert pipe.extend(usual, 1).codes.tolist() == usual.codes.tolist() + [5] * 25
    assert pipe.retake(usual, 0.04, 0.16).codes.tolist() == [usual.codes[0], 5, 5, 5]
    monkeypatch.setattr(Yue2ForCausalLM, "generate", generate)
    assert pipe.retake(usual, 0.04, 0.16, logits_processor=[only_code_five]).codes.tolist()[1:] == [5] * 3
