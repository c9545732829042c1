import json
import time
from pathlib import Path

import hub
import pytest
import torch
from diffusers import PipelineQuantizationConfig
from safetensors.torch import load_file, save_file
from simulated_cuda import H100, T4, simulate
from support import LYRICS, QUICK, ROOT, STYLE, assert_refused, assert_same_song
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_MAPPING,
    TOKENIZER_MAPPING,
    AutoModel,
    AutoTokenizer,
    conversion_mapping,
)
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

import yue2_hf
from yue2_hf import Yue2Config, Yue2ForCausalLM, Yue2Pipeline, Yue2Tokenizer, Yue2Vae, Yue2VaeConfig
from yue2_hf.common.errors import RequestError
from yue2_hf.common.hub import PINNED_REVISIONS
from yue2_hf.loaders.export import export
from yue2_hf.loaders.text_to_audio import Yue2TextToAudioPipeline
from yue2_hf.modeling import checkpoint as loading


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


def test_the_release_loads_by_name_and_then_without_a_request(release, checkpoint, tmp_path, pipe, monkeypatch):
    repos = {f"m-a-p/{name}": {"main": release / name} for name in ("YuE2-3B", "YuE2-Vae")}
    repos["m-a-p/YuE2-Vae-legacy"] = {"old": checkpoint("tiny-variant") / "YuE2-Vae"}
    with hub.serve_here(repos) as (_, asked):
        loaded = Yue2Pipeline.from_pretrained(dtype=torch.float32, cache_dir=tmp_path / "cache")
        assert_same_song(*(one(STYLE, LYRICS, seed=1, **QUICK).songs[0] for one in (pipe, loaded)), atol=0)
        revisions = {path.split("/")[4] for path in asked if "/resolve/" in path}
        assert len(revisions) == 2 and revisions < set(PINNED_REVISIONS.values())
        asked.clear()
        hub.start_a_new_day(monkeypatch, tmp_path)
        Yue2Pipeline.from_pretrained(cache_dir=tmp_path / "cache")
        options = {"tokenizer": pipe.tokenizer, "cache_dir": tmp_path / "cache"}
        Yue2Pipeline.from_pretrained(ROOT, **options)
        offline = Yue2Pipeline.from_pretrained(local_files_only=True, cache_dir=tmp_path / "cache")
        assert not asked and offline.model.name_or_path == "m-a-p/YuE2-3B"
        legacy = Yue2Pipeline.from_pretrained(vae="m-a-p/YuE2-Vae-legacy", vae_revision="old", **options)
    assert not torch.equal(legacy.vae.decoder.layers[0].bias, pipe.vae.decoder.layers[0].bias)


def test_the_pinned_revisions_are_those_that_doctor_verifies():
    recorded = json.loads((ROOT / "app/release/files.json").read_bytes())
    assert {repo: record["revision"] for repo, record in recorded.items()} == PINNED_REVISIONS


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (401, "GatedRepo", "accept its terms at .*/them/model, then log in"),
        (403, "GatedRepo", "accept its terms"),
        (403, "", "a token that may read it"),
        (429, "", "wait five minutes"),
        (404, "RepoNotFound", "check the name"),
        (404, "RevisionNotFound", "no such revision"),
        (503, "", "try again later"),
    ],
)
def test_a_refusal_of_the_hub_says_what_to_do(status, code, words, tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # The Hub's client waits between its tries.
    with hub.serve_here({}, refusals={"them/model": (status, {"X-Error-Code": code})}):
        for kind in (Yue2ForCausalLM, Yue2Tokenizer):
            with pytest.raises(OSError, match=f"{status}.*{words}"):
                kind.from_pretrained("them/model", cache_dir=tmp_path)
        with pytest.raises(OSError, match=f"{status}.*{words}.*--model FOLDER.*--model synthetic"):
            Yue2Pipeline.from_pretrained("them/model", cache_dir=tmp_path)
        with pytest.raises(OSError, match="not in the cache"):
            Yue2Pipeline.from_pretrained("them/model", cache_dir=tmp_path, local_files_only=True)


def test_the_command_line_reports_a_refusal_in_one_line(cli, tmp_path):
    with hub.serve_here({}, refusals={"them/gated": (403, {"X-Error-Code": "GatedRepo"})}):
        result = cli("generate", "--style", "pop", "--model", "them/gated", "-o", tmp_path / "song")
    assert_refused(result, "403", "accept its terms", "--model FOLDER")
    assert not (tmp_path / "song").exists()


@pytest.mark.parametrize(("name", "model_type"), [("model", "yue2"), ("vae", "yue2_vae")])
def test_a_native_ports_parts_are_refused_by_name(pipe, name, model_type):
    native = type("NativePart", (torch.nn.Module,), {})()
    native.config = type("Config", (), {"model_type": model_type, "__module__": "transformers.models.yue2"})()
    with pytest.raises(RequestError, match=f"{name} is transformers' own NativePart, from its native port"):
        Yue2Pipeline(**pipe.components | {name: native})
    type(native.config).__module__ = "transformers_modules.official"
    with pytest.raises(RequestError, match=f"{name} is a NativePart from other code"):
        Yue2Pipeline(**pipe.components | {name: native})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"revision": "v2"}, "revision='v2' cannot be used"),
        ({"vae_revision": "v2"}, "vae_revision='v2' cannot be used"),
        ({"use_safetensors": False}, "use_safetensors=False cannot be used"),
        ({"dtype": "float16"}, "dtype='float16' cannot be used: the model is already loaded"),
        ({"torch_dtype": "float16"}, "did you mean 'dtype'"),
    ],
)
def test_an_argument_without_effect_is_refused(pipe, checkpoint, options, words):
    parts = pipe.components | {"use_safetensors": True, "trust_remote_code": True}
    assert Yue2Pipeline.from_pretrained(checkpoint(), **parts).model is pipe.model
    with pytest.raises(RequestError, match=words):
        Yue2Pipeline.from_pretrained(checkpoint(), **parts | options)


def test_a_backend_reaches_both_models(pipe, checkpoint):
    with pytest.raises(ValueError, match="backend must be one of"):
        Yue2Pipeline.from_pretrained("nowhere", backend="quick")
    loaded = Yue2Pipeline.from_pretrained(checkpoint(), tokenizer=pipe.tokenizer, dtype="float32", backend="plain")
    execution = loaded(STYLE, LYRICS, seed=1, **QUICK).songs[0].execution
    assert {execution[stage] for stage in ("abc", "semantic", "acoustic", "vae")} == {"plain"}


@pytest.mark.parametrize(
    ("card", "asked", "dtype"),
    [(T4, None, torch.float16), (T4, "bfloat16", torch.bfloat16), (H100, None, torch.bfloat16)],
)
def test_the_default_dtype_suits_the_card(checkpoint, tokenizer, card, asked, dtype):
    loaded = Yue2Pipeline.from_pretrained(checkpoint(), tokenizer=tokenizer)
    with simulate(card):
        sing = Yue2TextToAudioPipeline(
            loaded.model, Yue2Pipeline, tokenizer, vae=loaded.vae, dtype=asked or "auto", device="cuda:0"
        )
        assert (sing.model.dtype, sing.pipe.vae.dtype, sing.pipe.vae.device.type) == (dtype, torch.float32, "cuda")


def test_the_generation_config_beside_the_pointer_counts_unless_other_weights_are_named(checkpoint, tmp_path):
    weights = checkpoint() / "YuE2-3B"
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "yue2", "weights_repo": str(weights)}))
    (tmp_path / "generation_config.json").write_text('{"do_sample": true, "top_k": 7}')
    assert Yue2ForCausalLM.from_pretrained(tmp_path).generation_config.top_k == 7
    other = Yue2ForCausalLM.from_pretrained(tmp_path, weights_repo=checkpoint("tiny-variant") / "YuE2-3B")
    assert other.generation_config.top_k == 100


def test_a_generation_config_from_notepad_is_read_and_a_broken_one_is_refused(release):
    path = release / "YuE2-3B/generation_config.json"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text('{"do_sample": true, "top_k": 7, "seed": 3}', encoding)
        config = Yue2ForCausalLM.from_pretrained(path.parent).generation_config
        assert (config.top_k, config.seed) == (7, 3)
    for text, words in {'{"top_k": 7,}': "is not valid JSON", '{"max_new_tokens": "many"}': "has a wrong"}.items():
        path.write_text(text)
        with pytest.raises(ValueError, match=f"generation_config.json {words}"):
            Yue2ForCausalLM.from_pretrained(path.parent)


@pytest.fixture
def rounding_config(monkeypatch):
    """A quantization method that needs no library: it rounds the head to eighths."""

    class RoundingConfig(QuantizationConfigMixin):
        def __init__(self, **_):
            self.quant_method = "rounding"

    class RoundingQuantizer(HfQuantizer):
        requires_calibration, is_trainable, is_serializable = False, False, lambda self: False

        def _process_model_after_weight_loading(self, model, **_):
            model.lm_head.weight.data = (model.lm_head.weight.data * 8).round() / 8

    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "rounding", RoundingConfig)
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "rounding", RoundingQuantizer)
    return RoundingConfig()


def test_a_quantization_config_reaches_the_transformer(rounding_config, checkpoint, pipe):
    parts = {"tokenizer": pipe.tokenizer, "vae": pipe.vae, "dtype": "float32"}
    wrapped = PipelineQuantizationConfig(quant_mapping={"model": rounding_config})
    for source, config in ((checkpoint(), rounding_config), (checkpoint(), wrapped), ("synthetic", rounding_config)):
        model = Yue2Pipeline.from_pretrained(source, quantization_config=config, **parts).model
        assert torch.equal(model.lm_head.weight, (pipe.model.lm_head.weight * 8).round() / 8)
    for config, words in ((PipelineQuantizationConfig(quant_mapping={"vae": rounding_config}), "'vae'"), (8, "int")):
        with pytest.raises(RequestError, match=words):
            Yue2Pipeline.from_pretrained(checkpoint(), quantization_config=config, **parts)


def test_register_makes_the_auto_classes_use_the_package(release, tokenizer, monkeypatch):
    for mapping in (CONFIG_MAPPING, MODEL_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, TOKENIZER_MAPPING):
        monkeypatch.setattr(mapping, "_extra_content", dict(mapping._extra_content))
    monkeypatch.setattr(Yue2Tokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    yue2_hf.register()
    yue2_hf.register()
    for trust in (None, True):
        assert type(AutoModel.from_pretrained(release / "YuE2-3B", trust_remote_code=trust)) is Yue2ForCausalLM
    assert type(AutoModel.from_pretrained(release / "YuE2-Vae")) is Yue2Vae
    assert AutoTokenizer.from_pretrained(release / "YuE2-3B") is tokenizer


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


@pytest.mark.parametrize("folder", ["YuE2-3B", "YuE2-Vae"])
@pytest.mark.parametrize(("start", "end"), [(0.5, 1), (0.3, 0.5), (0.9, 1)])
def test_weights_of_the_right_size_with_zeros_are_refused(release, tokenizer, folder, start, end):
    path = release / folder / "model.safetensors"
    size = path.stat().st_size
    with path.open("rb+") as file:
        file.seek(int(size * start))
        file.write(bytes(int(size * end) - int(size * start)))
    with pytest.raises(ValueError, match=f"{folder}.* is damaged: it has zeros where"):
        Yue2Pipeline.from_pretrained(release, tokenizer=tokenizer)


def test_rows_of_zeros_for_unused_tokens_are_no_damage(model, tmp_path):
    for weight in (model.lm_head.weight, model.model.embed_tokens.weight):
        weight.data[151643:151853] = weight.data[184621:] = 0
    model.save_pretrained(tmp_path)
    assert torch.equal(Yue2ForCausalLM.from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's list of mapped files")
@pytest.mark.parametrize(
    "save",
    [
        lambda pipe, folder: pipe.save_pretrained(folder, overwrite=True),
        lambda pipe, folder: export(pipe.components, folder, overwrite=True),
        lambda pipe, folder: [pipe.model.save_pretrained(folder), pipe.vae.save_pretrained(folder / "vae")],
    ],
    ids=["pipeline", "export", "models"],
)
def test_on_windows_weights_are_unmapped_before_they_are_saved_over(save, load, tmp_path, monkeypatch):
    def mapped(path):
        return str(path) in Path("/proc/self/maps").read_text()

    def rename(path, target, real=Path.rename):
        assert not mapped(path), "Windows would refuse this"
        return real(path, target)

    folder, original = tmp_path / "saved", load()
    monkeypatch.setattr(type(original.tokenizer), "save_pretrained", lambda self, path: Path(path).mkdir(exist_ok=True))
    save(original, folder)
    pipe = Yue2Pipeline.from_pretrained(folder, tokenizer=original.tokenizer)
    pipe.plan(STYLE, LYRICS, abc_sampling={"max_tokens": 2})  # The engine keeps views of the weights.
    assert mapped(folder)
    monkeypatch.setattr(loading, "MAPPED_FILES_ARE_LOCKED", True)
    monkeypatch.setattr(Path, "rename", rename)
    save(pipe, folder)
    assert not mapped(tmp_path)
    for one in (pipe, Yue2Pipeline.from_pretrained(folder, tokenizer=original.tokenizer)):
        assert all(map(torch.equal, one.model.parameters(), original.model.parameters()))


def test_a_swap_that_fails_leaves_the_old_pipeline_whole(pipe, tmp_path, monkeypatch):
    def rename(path, target, real=Path.rename):
        if path == tmp_path / "model":
            raise PermissionError("in use by another program")
        return real(path, target)

    pipe.save_pretrained(tmp_path)
    before = {path: path.stat().st_ino for path in tmp_path.rglob("*")}
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(PermissionError):
        pipe.save_pretrained(tmp_path, overwrite=True)
    assert {path: path.stat().st_ino for path in before} == before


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


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": "wide"}, "sizes in this config|hidden_size"),
        ({"intermediate_size": -1}, "sizes in this config|intermediate_size"),
        ({"weights_repo": 5}, "weights_repo|a Hub id"),
    ],
)
def test_a_wrong_setting_in_a_config_is_a_request_error(checkpoint, tmp_path, change, words):
    source = checkpoint() / "YuE2-3B"
    (tmp_path / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_bytes()) | change))
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    with pytest.raises(RequestError, match=words):
        Yue2ForCausalLM.from_pretrained(tmp_path)


def test_other_formats_than_safetensors_are_refused(pipe, checkpoint, tmp_path):
    with pytest.raises(RequestError, match="only safetensors are read"):
        Yue2ForCausalLM.from_pretrained(checkpoint() / "YuE2-3B", use_safetensors=False)
    with pytest.raises(RequestError, match="only safetensors are written"):
        pipe.save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(RequestError, match="max_shard_size"):
        pipe.save_pretrained(tmp_path, max_shard_size="large")
    assert not list(tmp_path.iterdir())
