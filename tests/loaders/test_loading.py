import json
import shutil

import hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import LYRICS, QUICK, ROOT, SHORT, STYLE, assert_same_song, run_python
from transformers import conversion_mapping

from yue2_hf import Yue2Config, Yue2ForCausalLM, Yue2Pipeline, Yue2Tokenizer, Yue2Vae, Yue2VaeConfig

WITHOUT_PACKAGE = f"""
import json, sys, torch
sys.modules["yue2_hf"] = sys.modules["diffusers"] = sys.modules["soundfile"] = None
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

def song(repo, auto=AutoModel, **options):
    model = auto.from_pretrained(repo, trust_remote_code=True, dtype=torch.float32, **options)
    tokenizer = AutoTokenizer.from_pretrained(repo, trust_remote_code=True, **options)
    assert type(model).__module__.startswith("transformers_modules") and model.dtype == torch.float32
    print(model.generate(**tokenizer.encode_song({STYLE!r}, {LYRICS!r}), seed=1, **{SHORT!r}).tolist())
    return model, tokenizer
"""


@pytest.fixture
def release(checkpoint, tmp_path):
    """A copy of the tiny release to damage, with the code files that must never run."""
    folder = shutil.copytree(checkpoint(), tmp_path / "release")
    (folder / "YuE2-3B/custom_generate").mkdir()
    for name in ("YuE2-3B/modeling_yue2.py", "YuE2-3B/custom_generate/generate.py", "YuE2-Vae/modeling_vae.py"):
        (folder / name).write_text("raise SystemExit('the checkpoint ran its own code')")
    return folder


@pytest.fixture
def expected(load, tokenizer):
    inputs = tokenizer.encode_song(STYLE, LYRICS)
    return lambda name="tiny": str(load(name).model.generate(**inputs, seed=1, **SHORT).tolist())


@pytest.mark.parametrize(
    ("kind", "config", "name"), [(Yue2ForCausalLM, Yue2Config, "YuE2-3B"), (Yue2Vae, Yue2VaeConfig, "YuE2-Vae")]
)
def test_the_default_and_released_configs_give_the_released_tensors(kind, config, name):
    release = ROOT / "tests/release" / name
    tensors = {key: value["shape"] for key, value in json.loads((release / "tensors.json").read_bytes()).items()}
    for one in (config(), config.from_pretrained(release)):
        with torch.device("meta"):
            assert {key: list(value.shape) for key, value in kind(one).state_dict().items()} == tensors


def test_our_config_file_restates_the_release():
    ours, theirs = (
        json.loads((folder / "config.json").read_bytes()) for folder in (ROOT, ROOT / "tests/release/YuE2-3B")
    )
    different = {key for key in ours if ours[key] != theirs.get(key)}
    assert different == {"architectures", "auto_map", "custom_pipelines", "weights_repo"}
    assert (ours["auto_map"], ours["custom_pipelines"]) == (Yue2Config().auto_map, Yue2Config().custom_pipelines)


def test_a_clone_loads_and_saves_without_the_package(release, tmp_path, expected):
    script = """
clone, weights = sys.argv[1:]
model, tokenizer = song(clone, weights_repo=weights, attn_implementation="eager", device_map="cpu")
assert model.config._attn_implementation == "eager"
model.save_pretrained("saved")
tokenizer.save_pretrained("saved")
assert not json.load(open("saved/config.json")).get("weights_repo")
song("saved", AutoModelForCausalLM)
"""
    printed = run_python(WITHOUT_PACKAGE + script, ROOT, release / "YuE2-3B", cwd=tmp_path, HF_HUB_OFFLINE="1")
    assert printed.splitlines() == [expected()] * 2


def test_the_hub_serves_code_and_weights_from_two_repositories(release, checkpoint, tmp_path, expected):
    weights = {"main": release / "YuE2-3B", "other": checkpoint("tiny-variant") / "YuE2-3B"}
    options = 'revision="v1", token="secret", cache_dir="cache"'
    online = f'song("us/code", {options})\nsong("us/code", AutoModelForCausalLM, weights_revision="other", {options})'
    repos = {"us/code": {"v1": ROOT}, "m-a-p/YuE2-3B": weights}
    with hub.serve(repos, tokens={"m-a-p/YuE2-3B": "secret"}) as (url, asked):
        printed = run_python(WITHOUT_PACKAGE + online, cwd=tmp_path, HF_ENDPOINT=url)
        assert printed.splitlines() == [expected(), expected("tiny-variant")]
        assert not [path for path in asked if "m-a-p" in path and path.endswith(".py")]
        assert (tmp_path / "cache/models--m-a-p--YuE2-3B").is_dir()
        assert not (tmp_path / "hf/hub/models--m-a-p--YuE2-3B").exists()
        asked.clear()
        offline = WITHOUT_PACKAGE + f'song("us/code", {options})'
        assert run_python(offline, cwd=tmp_path, HF_ENDPOINT=url, HF_HUB_OFFLINE="1").strip() == expected()
        assert not asked


def test_the_package_loads_the_release_by_name(release, checkpoint, tmp_path, pipe):
    script = f"""
    import sys, torch, yue2_hf
    from transformers import AutoModel, AutoTokenizer
    from yue2_hf import Yue2Pipeline
    from yue2_hf.app.cli import main

    def codes(pipe):
        print(pipe({STYLE!r}, {LYRICS!r}, seed=1, **{QUICK!r}).songs[0].codes.tolist())

    pipe = Yue2Pipeline.from_pretrained(dtype=torch.float32)
    codes(pipe)
    remote = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True, dtype="float32")
    codes(Yue2Pipeline(**pipe.components | {{"model": remote}}))
    parts = {{"model": remote, "tokenizer": pipe.tokenizer}}
    legacy = Yue2Pipeline.from_pretrained(vae="m-a-p/YuE2-Vae-legacy", vae_revision="old", **parts)
    assert not torch.equal(legacy.vae.decoder.layers[0].bias, pipe.vae.decoder.layers[0].bias)
    Yue2Pipeline.from_pretrained(local_files_only=True, tokenizer=pipe.tokenizer)

    yue2_hf.register()
    yue2_hf.register()
    for trust in (None, True):
        assert type(AutoModel.from_pretrained("m-a-p/YuE2-3B", trust_remote_code=trust)) is yue2_hf.Yue2ForCausalLM
    assert type(AutoModel.from_pretrained("m-a-p/YuE2-Vae")) is yue2_hf.Yue2Vae
    assert type(AutoTokenizer.from_pretrained("m-a-p/YuE2-3B")) is yue2_hf.Yue2Tokenizer
    sys.stderr = sys.stdout
    assert main(["generate", "--style", "pop", "--model", "them/gated"]) == 1
    """
    repos = {f"m-a-p/{name}": {"main": release / name} for name in ("YuE2-3B", "YuE2-Vae")}
    repos |= {"m-a-p/YuE2-Vae-legacy": {"old": checkpoint("tiny-variant") / "YuE2-Vae"}, "them/gated": {}}
    with hub.serve(repos, tokens={"them/gated": "secret"}) as (url, _):
        *songs, refusal = run_python(script, ROOT, cwd=tmp_path, HF_ENDPOINT=url).splitlines()
    assert songs == [str(pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0].codes.tolist())] * 2
    assert all(words in refusal for words in ("403", "--model FOLDER", "--model synthetic"))
    assert not (tmp_path / "runs").exists()


def test_a_native_ports_renaming_table_is_not_applied(checkpoint, model, monkeypatch):
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    for key in ("yue2", "Yue2ForCausalLM"):
        renaming = [conversion_mapping.WeightRenaming("nar_mlp", "acoustic_mlp")]
        monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, key, renaming)
    loaded = Yue2ForCausalLM.from_pretrained(checkpoint() / "YuE2-3B", dtype="float32")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_saved_pipeline_round_trips(pipe, tmp_path):
    pipe.model.llm2vae.bias.data += 1
    pipe.save_pretrained(tmp_path / "saved", max_shard_size="50MB")
    with pytest.raises(FileExistsError):
        pipe.save_pretrained(tmp_path / "saved")
    loaded = Yue2Pipeline.from_pretrained(tmp_path / "saved")
    loaded.save_pretrained(tmp_path / "saved", overwrite=True)
    lyrics = "e\u0301 <abc> 石桥 <|endoftext|>"
    assert_same_song(*(one(STYLE, lyrics, seed=1, **QUICK).songs[0] for one in (pipe, loaded)))
    for part in ("model", "vae"):
        torch.testing.assert_close(*(getattr(one, part).state_dict() for one in (pipe, loaded)), atol=0, rtol=0)
    assert (tmp_path / "saved/vae/remote/entry.py").is_file()
    (tmp_path / "saved/model_index.json").write_text('{"_class_name": "Yue2Pipeline", "_format_version": 99}')
    with pytest.raises(ValueError, match="format version 99"):
        Yue2Pipeline.from_pretrained(tmp_path / "saved")


def test_dtypes_leave_the_vae_in_float32(checkpoint, tokenizer):
    pipe = Yue2Pipeline.from_pretrained(checkpoint(), tokenizer=tokenizer)
    assert (pipe.model.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)
    assert (pipe.to("cpu", torch.float16).model.dtype, pipe.vae.dtype) == (torch.float16, torch.float32)
    assert (pipe.to(dtype=torch.bfloat16).model.dtype, pipe.vae.dtype) == (torch.bfloat16, torch.float32)


def test_a_device_map_with_offloaded_layers_runs_on_the_plain_loop(load, pipe, tmp_path):
    places = {name: "cpu" for name, _ in pipe.model.named_children() if name != "model"}
    places |= {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "layers.0")}
    places |= {"model.layers.1": "disk", "model.layers.2": "disk"}
    song = load(device_map=places, offload_folder=tmp_path)(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    assert song.execution["semantic"] == "plain"
    assert_same_song(song, pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0])


@pytest.mark.parametrize(
    ("kind", "folder", "name"),
    [
        (Yue2ForCausalLM, "YuE2-3B", "model.layers.2.nar_mlp.up_proj.weight"),
        (Yue2ForCausalLM, "YuE2-3B", "latent_pos_embed.pe"),
        (Yue2Vae, "YuE2-Vae", "decoder.layers.0.weight_v"),
    ],
)
def test_a_missing_misshapen_or_cut_off_tensor_is_an_error(release, kind, folder, name):
    path = release / folder / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items()}
    save_file(tensors | {name: tensors[name][1:].clone()}, path)
    with pytest.raises(ValueError, match=f"{name} in .* has shape"):
        kind.from_pretrained(path.parent)
    save_file({key: value for key, value in tensors.items() if key != name}, path)
    with pytest.raises(ValueError, match=f"lacks 1 of .* {name}"):
        kind.from_pretrained(path.parent)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="cut off"):
        kind.from_pretrained(path.parent)


def test_another_model_as_the_vae_is_named(release):
    with pytest.raises(ValueError, match="of type 'yue2', where 'yue2_vae' is needed"):
        Yue2Vae.from_pretrained(release / "YuE2-3B")
    save_file({"unet.conv_in.weight": torch.zeros(1)}, release / "YuE2-Vae/model.safetensors")
    with pytest.raises(ValueError, match=r"such as unet\.conv_in\.weight"):
        Yue2Vae.from_pretrained(release / "YuE2-Vae")


def test_a_missing_or_cut_off_vocabulary_is_an_error(release):
    path = release / "YuE2-3B/qwen.tiktoken"
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:1000]))
    with pytest.raises(ValueError, match="has 1000 tokens"):
        Yue2Tokenizer.from_pretrained(path.parent)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="no vocabulary"):
        Yue2Tokenizer.from_pretrained(path.parent)
    with pytest.raises(ValueError, match="needs a vocabulary"):
        Yue2Tokenizer()
