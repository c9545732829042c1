"""A song knows its weights by what they are, follows its adapters, and names no path of the machine."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import hub
import numpy as np
import peft
import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file
from support import LYRICS, QUICK, QUICK_FLAGS, ROOT, STYLE, assert_refused

from yue2_hf import RequestError, Score, Song, Yue2ForCausalLM, Yue2Pipeline, Yue2Tokenizer
from yue2_hf.app.model_defaults import read_model_defaults
from yue2_hf.app.server.bodies import SpeechBody, read_song_fields
from yue2_hf.app.studio.form import Form
from yue2_hf.app.studio.library import Library
from yue2_hf.common.hub import NotCachedError, Place
from yue2_hf.common.local_paths import hide_paths
from yue2_hf.loaders.export import export
from yue2_hf.loaders.pretrained import load_generation_config, load_trained_cots, locate
from yue2_hf.modeling.fingerprint import compute_fingerprint
from yue2_hf.song.arguments import make_request
from yue2_hf.workflows.records import is_same_model, weights_record

SONG = ["generate", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS, "--backend", "tuned", "--dtype", "float32"]
Q = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch, tokenizer):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(Yue2Tokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    monkeypatch.chdir(tmp_path)


def write_lora(name, value=0.01, **metadata):
    path = Path(f"{name}.safetensors").resolve()
    save_file({f"{Q}.lora_A": torch.full((1, 64), value), f"{Q}.lora_B": torch.ones(128, 1)}, path, metadata)
    return path


def change(file, name):
    tensors = {key: value.clone() for key, value in load_file(file).items()}
    file.unlink()
    save_file(tensors | {name: tensors[name] + 0.01}, file)


def assert_no_path(folder, tmp_path):
    for file in Path(folder).rglob("*"):
        assert file.is_dir() or str(tmp_path.parent.parent).encode() not in file.read_bytes(), file


def test_a_fingerprint_is_that_of_the_values(pipe, load):
    wanted = [compute_fingerprint(part) for part in (pipe.model, pipe.vae)]
    assert wanted[0] == "249f7afe7e24b2f41579d6d88e96e971"  # Songs store it, so it never changes.
    pipe(STYLE, LYRICS, cot="off", seed=1, **QUICK)  # A backend may join weights.
    assert compute_fingerprint(pipe.model) == wanted[0]
    pipe.to(torch.float16).vae.half()
    pipe.enable_sequential_cpu_offload(device="cpu")
    assert [compute_fingerprint(part) for part in (pipe.model, pipe.vae)] == wanted

    model, seen = load(dtype="bfloat16").model, set(wanted[:1])
    assert compute_fingerprint(model) in seen
    for weight in model.parameters():
        weight.data += 0.02
        seen.add(compute_fingerprint(model))
    assert len(seen) == len(list(model.parameters())) + 1


class Wrapper(torch.Tensor):
    """As torchao's tensors: its values are in other tensors, and it computes nothing else."""

    def __new__(cls, levels):
        tensor = torch.Tensor._make_wrapper_subclass(cls, levels.shape, dtype=torch.float32)
        tensor.levels = levels
        return tensor

    def __tensor_flatten__(self):
        return ["levels"], None

    @classmethod
    def __torch_dispatch__(cls, *args):
        raise NotImplementedError


def test_any_change_makes_other_weights(load):
    base, records = weights_record(load().model)["model"], []
    for alpha in ("1", "2"):
        Path("adapter_config.json").write_text(f'{{"lora_alpha": {alpha}}}')
        (fused := load()).load_lora_weights(write_lora("a"))
        fused.fuse_lora()
        records.append(weights_record(fused.model)["model"])
    fused.enable_int8()
    records.append(weights_record(fused.model)["model"])
    assert {record["fingerprint"] for record in records} == {base["fingerprint"]}
    config = peft.LoraConfig(r=1, target_modules=[Q], init_lora_weights=False)
    records.append(weights_record(peft.get_peft_model(load().model, config).merge_and_unload())["model"])
    layer = (quantized := load().model).get_submodule(Q)
    layer._parameters["weight"] = Wrapper((layer.weight.detach() * 100).to(torch.int8))
    records += [weights_record(quantized)["model"], base]
    assert [[is_same_model(one, other) for one in records] for other in records] == torch.eye(6).bool().tolist()


def test_the_pipeline_refuses_other_weights_under_the_songs_name(pipe):
    song = pipe(STYLE, LYRICS, cot="off", seed=1, **QUICK).songs[0]
    pipe.model.get_submodule(Q).weight.data += 0.01
    for go_on in (lambda: pipe(replace(song, latents=None, audio=None)), lambda: pipe.extend(song, 1)):
        with pytest.raises(RequestError, match=f"YuE2-3B .fingerprint {song.weights['model']['fingerprint']}"):
            go_on()
    assert pipe.synthesize(song).weights["model"]["fingerprint"] == compute_fingerprint(pipe.model)


def test_commands_find_local_weights_and_notice_a_change(cli, release, tmp_path):
    lora = write_lora("folk", intended_cot="melody")
    assert cli(*SONG, "--model", release, "--lora", f"{lora}:0.5", "--stop-after", "semantic", "-o", "a")[0] == 0
    assert Song.load("a").request.cot == "melody"
    shutil.copytree("a", "b")
    assert cli("generate", "--resume", "-o", "a")[0] == 0
    assert_no_path("a", tmp_path)
    resume, extend = ["generate", "--resume", "-o", "b"], ["extend", "a", "--seconds", "1"]

    moved = release.rename(tmp_path / "moved")
    assert_refused(cli(*resume), "YuE2-3B", "fingerprint", "--model")
    assert cli(*extend, "--model", moved / "YuE2-3B", "--vae", moved / "YuE2-Vae", "-o", "c")[0] == 0
    assert Song.load("c").weights == Song.load("a").weights
    change(moved / "YuE2-Vae/model.safetensors", "decoder.layers.0.bias")
    for command in (resume, ["decode", "a", "-o", "d.wav"]):
        assert_refused(cli(*command), "YuE2-Vae holds other weights")
    write_lora("folk", 0.02)
    assert_refused(cli(*resume), "folk.safetensors holds other weights")
    write_lora("folk", intended_cot="melody")
    change(moved / "YuE2-3B/model.safetensors", f"{Q}.weight")
    assert_refused(cli(*resume), "YuE2-3B holds other weights")
    tune = (moved / "YuE2-3B").rename(moved / "tune")
    assert_refused(cli(*resume, "--model", tune), "was started with --model YuE2-3B")


def test_an_old_song_loses_its_paths_and_still_resumes(cli, pipe, tmp_path):
    lora = write_lora("folk")
    pipe.load_lora_weights(lora)
    result = pipe.plan(STYLE, LYRICS, seed=1, **QUICK).save("songs/old") / "result.json"
    adapter = {name: pipe.model.adapters_in_use[0][name] for name in ("name", "source", "sha256", "strengths")}
    weights = {
        "model": {"name": pipe.model.name_or_path, "dtype": "float32", "adapters": [adapter | {"fused": True}]},
        "vae": {"name": pipe.vae.name_or_path, "dtype": "float32"},
        "flags": {"device": "cpu", "lora": [f"{lora}:1"], "plain": True},
    }
    result.write_text(json.dumps(json.loads(result.read_text()) | {"weights": weights}))
    shutil.copytree("songs/old", "songs/titled")
    Library(Path("songs")).set_title("titled", "Kettle")
    assert_no_path("songs/titled", tmp_path)
    assert_no_path(Song.load("songs/old").save("again"), tmp_path)
    for folder in ("songs/old", "again"):
        assert cli("generate", "--resume", "--stop-after", "semantic", "-o", folder)[0] == 0
        assert_no_path(folder, tmp_path)


def test_a_saved_pipeline_names_no_path_and_keeps_its_adapters_cot(cli, pipe, tmp_path):
    pipe.load_lora_weights(write_lora("folk", intended_cot="off"))
    pipe.fuse_lora()
    pipe.save_pretrained("saved")
    assert_no_path("saved", tmp_path)
    assert list(load_trained_cots("saved").values()) == [["off"]] and not pipe.model.config.trained_cots
    saved = Yue2Pipeline.from_pretrained("saved")
    plan = saved.plan(STYLE, LYRICS, **QUICK)
    assert (plan.request.cot, plan.weights["model"]["name"]) == ("off", "saved")
    assert cli("generate", "--resume", "--stop-after", "semantic", "-o", plan.save("a"), "--plain")[0] == 0


def test_paths_in_a_message():
    text = f"{Path.home()}/a.abc: '/srv/jo/b.abc'; D:\\Users\\jo\\c.abc; 3/4 of https://a.b/c/d in runs/x/y"
    assert hide_paths(text) == "a.abc: 'b.abc'; c.abc; 3/4 of https://a.b/c/d in runs/x/y"


def test_every_door_follows_the_adapters_cot(cli, pipe):
    full = pipe.plan(STYLE, LYRICS, **QUICK)
    pipe.load_lora_weights(write_lora("folk", intended_cot=" Melody"), "folk")
    defaults = read_model_defaults(pipe.model)
    requests = [
        pipe.plan(STYLE, LYRICS, **QUICK).request,
        make_request(read_song_fields({"style": STYLE, "lyrics": LYRICS}, "the body"), defaults=defaults),
        SpeechBody(input=LYRICS, instructions=STYLE).to_request(defaults),
        Form(STYLE, LYRICS).to_request(defaults),
    ]
    row = {"id": "a", "style": STYLE, "lyrics": LYRICS, "abc_sampling": {"max_tokens": 2}}
    row["semantic_sampling"] = {"max_tokens": 2}
    Path("rows.jsonl").write_text(f"{json.dumps(row)}\n{json.dumps(row | {'id': 'b', 'cot': 'full'})}")
    result = cli("batch", "rows.jsonl", "-o", "out", "--model", "TINY", "--lora", "folk.safetensors", "--steps", 1)
    assert "line 2 (b): this song has cot full, but the LoRA folk was trained for cot melody" in result[2]
    assert {request.cot for request in (*requests, Song.load("out/a").request)} == {"melody"}

    for refused in (lambda: pipe.plan(STYLE, LYRICS, cot="off"), lambda: pipe(full)):
        with pytest.raises(RequestError, match="folk was trained for cot melody; verbatim"):
            refused()
    pipe.load_lora_weights(write_lora("punk", intended_cot="off"), "punk")
    with pytest.raises(RequestError, match="do not go together"):
        pipe.plan(STYLE, LYRICS)
    assert pipe.plan(STYLE, LYRICS, verbatim=True, **QUICK).request.cot == "full"
    pipe.set_adapters(["folk", "punk"], [0, 1])
    assert pipe.plan(STYLE, LYRICS).request.cot == "off"
    with pytest.raises(RequestError, match="bpm works through the score, but the LoRA punk"):
        pipe.plan(STYLE, LYRICS, bpm=90)


@pytest.mark.parametrize("base", ["Qwen/Qwen3-1.7B", "m-a-p/YuE-s1-7B-anneal-en-cot", "/srv/jo/checkpoint-500"])
def test_an_adapter_for_another_model_loads_only_on_purpose(cli, pipe, base):
    lora = write_lora("other", base_model=base)
    with pytest.raises(RequestError, match=f"trained on {base}.*any_base=True"):
        pipe.load_lora_weights(lora)
    assert not pipe.get_list_adapters()
    assert_refused(cli(*SONG, "--model", "TINY", "--lora", lora), "lora convert --any-base")
    assert_refused(cli("lora", "convert", lora, "copy"), "--any-base")
    assert cli("lora", "convert", lora, "copy", "--any-base", "--model", "synthetic")[0] == 0
    assert b"/srv" not in Path("copy/adapter_model.safetensors").read_bytes()
    pipe.load_lora_weights("copy")
    pipe.load_lora_weights(lora, any_base=True)
    assert len(pipe.get_active_adapters()) == 2


def test_a_file_that_is_not_cached_is_not_taken_for_missing(release, pipe, tmp_path):
    repo, online = release / "YuE2-3B", {"cache_dir": tmp_path / "cache"}
    offline = online | {"local_files_only": True}
    shutil.copytree(release / "YuE2-Vae", repo / "vae")
    write_lora("lora").rename(release / "lora.safetensors")
    (release / "adapter_config.json").write_text('{"lora_alpha": 4}')
    with hub.serve_here({"us/tune": {"main": repo}, "us/lora": {"main": release}}) as (_, asked):
        for name in ("config.json", "model_index.json"):
            Place.of("us/tune", online).find(name)
        Place.of("us/lora", online).find("lora.safetensors")
        with pytest.raises(NotCachedError, match=r"vae/config\.json of us/tune is not in the cache"):
            locate("us/tune", None, offline)
        with pytest.raises(NotCachedError, match=r"adapter_config\.json"):
            pipe.load_lora_weights("us/lora/lora.safetensors", **offline)
        locate("us/tune", None, online)
        with pytest.raises(OSError, match=r"generation_config\.json of us/tune is not in the cache"):
            load_generation_config("us/tune", **offline)
        Yue2ForCausalLM.from_pretrained("us/tune", **online)
        asked.clear()
        model = Yue2ForCausalLM.from_pretrained("us/tune", **offline)
        with pytest.raises(NotCachedError, match="LICENSE"):
            export(pipe.components | {"model": model}, tmp_path / "out")
        assert not asked and not (tmp_path / "out").exists()

        # `hf download` notes no missing file, but lists those that there are.
        snapshot_download("us/tune", allow_patterns="config.json", cache_dir=tmp_path / "other")
        place = Place.of("us/tune", offline | {"cache_dir": tmp_path / "other"})
        assert place.find("model_index.json") is None
        with pytest.raises(NotCachedError):
            place.find("model.safetensors")


def test_an_adapters_cot_holds_for_a_retakes_score_and_not_for_a_verbatim_one(pipe):
    score = Score.load(ROOT / "examples/score.abc")
    pipe.load_lora_weights(write_lora("folk", intended_cot="full"))
    assert pipe.plan(STYLE, LYRICS, abc=score.without_chords(), verbatim=True).request.cot == "melody"
    plan = pipe.plan(STYLE, LYRICS, abc=score)
    song = replace(plan, codes=np.zeros(1100, np.int32), latents=np.zeros((1100, 64), np.float32))
    with pytest.raises(RequestError, match="trained for cot full"):
        pipe.retake(song, abc=score.without_chords())
