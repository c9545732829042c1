import json
import random
import re

import gguf
import hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import LYRICS, QUICK, QUICK_FLAGS, STYLE, assert_same_song

from yue2_hf import Song, Yue2Pipeline
from yue2_hf.loaders.single_file import load_single_file, single_file_tokenizer

TOKENIZER = "text_encoders.yue2_tokenizer_json"
QKV = "model.diffusion_model.model.layers.1.self_attn.qkv_proj.weight"


def as_tensor(text):
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


def fuse(release):
    """The release's tensors in ComfyUI's layout."""
    old = load_file(release / "YuE2-3B/model.safetensors")
    new = {f"vae.{key}": value for key, value in load_file(release / "YuE2-Vae/model.safetensors").items()}
    paths = [("text_encoders.model", "", "post_attention"), ("model.diffusion_model.model", "nar_", "nar_pre_mlp")]
    for prefix, nar, second_norm in paths:
        for index in range(json.loads((release / "YuE2-3B/config.json").read_bytes())["num_hidden_layers"]):
            same = ["input_layernorm", "mlp.down_proj", "self_attn.o_proj", "self_attn.q_norm", "self_attn.k_norm"]
            sources = {name: [nar + name] for name in same} | {
                "post_attention_layernorm": [f"{second_norm}_layernorm"],
                "self_attn.qkv_proj": [f"{nar}self_attn.{letter}_proj" for letter in "qkv"],
                "mlp.gate_up_proj": [f"{nar}mlp.gate_proj", f"{nar}mlp.up_proj"],
            }
            for name, parts in sources.items():
                rows = [old.pop(f"model.layers.{index}.{part}.weight") for part in parts]
                new[f"{prefix}.layers.{index}.{name}.weight"] = torch.cat(rows)
        new[f"{prefix}.norm.weight"] = old["model.norm.weight"].clone()
    del old["model.norm.weight"]
    new["text_encoders.model.embed_tokens.weight"] = old.pop("model.embed_tokens.weight")
    new["text_encoders.model.lm_head.weight"] = old.pop("lm_head.weight")
    return new | {f"model.diffusion_model.{key}": value for key, value in old.items()}


@pytest.fixture(scope="module")
def write(checkpoint, tokenizer, tmp_path_factory):
    """Writes the single file with some tensors replaced, or with None removed."""
    # As a generic converter would leave it: markers are matched inside text, and nothing is normalized.
    embedded = json.loads(tokenizer.backend_tokenizer.to_str()) | {"normalizer": None}
    embedded["added_tokens"] = [token | {"special": False} for token in embedded["added_tokens"]]
    tensors = fuse(checkpoint()) | {TOKENIZER: as_tensor(json.dumps(embedded))}
    path = tmp_path_factory.mktemp("single") / "yue2.safetensors"

    def written(changes=None):
        path.unlink(missing_ok=True)
        save_file({key: value for key, value in (tensors | (changes or {})).items() if value is not None}, path)
        return path

    written.tensors = tensors
    return written


@pytest.mark.parametrize("dtype", [None, "float32"])
def test_the_single_file_equals_the_release(write, load, tokenizer, dtype, tmp_path):
    options = {"device_map": "cpu", "attn_implementation": "eager"} if dtype else {}
    single = Yue2Pipeline(**load_single_file(write(), dtype, tokenizer=tokenizer, **options))
    release = load(dtype=dtype or "bfloat16", **options)
    assert single.model.config._attn_implementation == ("eager" if dtype else "sdpa") and not single.model.training
    assert_same_song(*(one(STYLE, LYRICS, seed=1, **QUICK).songs[0] for one in (single, release)), atol=0)
    single.model.save_pretrained(tmp_path)
    saved = type(single.model).from_pretrained(tmp_path)
    for ours, theirs in ((single.model, release.model), (saved, release.model), (single.vae, release.vae)):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


def test_fused_tensors_are_split_without_a_copy(write, tokenizer):
    attention = load_single_file(write(), tokenizer=tokenizer)["model"].model.layers[1].nar_self_attn
    query, key = attention.q_proj.weight, attention.k_proj.weight
    assert key.data_ptr() == query.data_ptr() + query.nbytes


def test_the_vae_is_float32_or_the_callers(write, checkpoint, tokenizer):
    own = {key: value.bfloat16() for key, value in write.tensors.items() if key.startswith("vae.")}
    assert load_single_file(write(own), "float16", tokenizer=tokenizer)["vae"].dtype == torch.float32
    path = write(dict.fromkeys(own))
    with pytest.raises(ValueError, match="has no VAE"):
        load_single_file(path)
    vae = load_single_file(path, vae=checkpoint() / "YuE2-Vae", tokenizer=tokenizer)["vae"]
    assert vae.config.name_or_path.endswith("YuE2-Vae")


def test_the_embedded_tokenizer_gives_our_ids(write, tokenizer):
    embedded, draw = single_file_tokenizer(write()), random.Random(0)
    pieces = ["<abc>", "</abc>", "<|endoftext|>", "e\u0301", "石桥", " ", "\r\n", "2024", "I'LL", "🎵", "kettle"]
    for _ in range(100):
        text = "".join(draw.choices(pieces, k=12))
        assert embedded.song_prompts(STYLE, text) == tokenizer.song_prompts(STYLE, text)


def test_another_vocabulary_is_refused(write, tokenizer):
    swapped = tokenizer.get_vocab()
    swapped["a"], swapped["b"] = swapped["b"], swapped["a"]
    for text in (json.dumps({"model": {"vocab": swapped}}), '{"model": {"vocab": {"a": 0}}}', '{"model', "[]"):
        with pytest.raises(ValueError, match="not YuE2's vocabulary"):
            single_file_tokenizer(write({TOKENIZER: as_tensor(text)}))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        (QKV, None, f"lacks 1 of .* {QKV}"),
        (QKV, torch.zeros(255, 64), f"{QKV} in .* has shape"),
        (QKV, torch.zeros(256, 64, dtype=torch.int8), f"{QKV} in .* is quantized"),
        (QKV.replace("weight", "comfy_quant"), torch.zeros(1), "comfy_quant in .* not a JSON object"),
        (QKV, torch.zeros(256, 64), f"damaged: it has zeros where {QKV}"),
        (QKV.replace("weight", "bias"), torch.zeros(256), "no place for, such as .*qkv_proj.bias"),
        ("vae.extra", torch.zeros(1), "no place for, such as vae.extra"),
        ("text_encoders.model.embed_tokens.weight", torch.zeros(3), "embed_tokens.weight in .* impossible shape"),
        ("model.diffusion_model.model.norm.weight", torch.zeros(64), "share one final norm"),
        (TOKENIZER, None, f"lacks {TOKENIZER}"),
    ],
)
def test_a_faulty_tensor_is_named(write, key, value, words):
    with pytest.raises(ValueError, match=words):
        load_single_file(write({key: value}))


@pytest.mark.parametrize("read", [load_single_file, single_file_tokenizer])
def test_other_files_are_refused(write, checkpoint, tmp_path, read):
    save_file({"model.diffusion_model.input_blocks.0.weight": torch.zeros(1)}, tmp_path / "image.safetensors")
    (tmp_path / "cut.safetensors").write_bytes(write().read_bytes()[:1_000_000])
    (tmp_path / "old.ckpt").touch()
    for path, words in (
        (tmp_path / "image.safetensors", "such as model.diffusion_model.input_blocks"),
        (tmp_path / "cut.safetensors", "cut off"),
        (tmp_path / "old.ckpt", "not a .safetensors file"),
        (tmp_path / "absent.safetensors", "there is no file"),
        (checkpoint() / "YuE2-3B/model.safetensors", "give the file's folder"),
    ):
        with pytest.raises((ValueError, FileNotFoundError), match=re.escape(words)):
            read(path)


def hadamard(size):
    """Entry by entry: the sign changes for each base-4 digit at which the row and the column add up to 3."""
    index = torch.arange(size)
    changes = sum((index[:, None] // 4**place % 4 + index // 4**place % 4 == 3).int() for place in range(4))
    return (-1.0) ** changes.double() / size**0.5


def int8_changes(tensors):
    """The same modules as in ComfyUI's INT8 file, with each group size that fits. The head is not rotated."""
    changes = {key: value.half() for key, value in tensors.items() if key.startswith("vae.")}
    for key, weight in tensors.items():
        if re.search(r"(_proj|embed_tokens|lm_head|llm2vae|mlp\.\d)\.weight", key):
            group = next(size for size in (256, 64, 16) if weight.shape[1] % size == 0)
            settings = {"format": "int8_tensorwise"}
            if "lm_head" not in key:
                settings |= {"convrot": True} | ({} if group == 256 else {"convrot_groupsize": group})
                weight = (weight.float().view(-1, group) @ hadamard(group).float()).view(weight.shape)
            scale = weight.float().abs().amax(1, keepdim=True) / 127
            changes[key], changes[f"{key}_scale"] = (weight / scale).round().to(torch.int8), scale
            changes[key.replace("weight", "comfy_quant")] = as_tensor(json.dumps(settings))
    return changes


@pytest.fixture(scope="module")
def int8(write):
    return int8_changes(write.tensors)


def assert_near(model, release, error):
    """Each tensor's relative error is within that of its quantization. A wrong rotation or order gives about 1.4."""
    expected = release.state_dict()
    assert set(model.state_dict()) == set(expected)
    for name, value in model.state_dict().items():
        assert (value.float() - expected[name]).norm() <= error * expected[name].norm(), name


def test_the_int8_file_is_restored(write, int8, pipe, cli, tmp_path):
    parts = load_single_file(write(int8), tokenizer=pipe.tokenizer)
    assert (parts["model"].dtype, parts["vae"].dtype) == (torch.bfloat16, torch.float32)
    assert_near(parts["model"], pipe.model, 0.01)
    assert_near(parts["vae"], pipe.vae, 0.001)
    flags = ["--style", STYLE, "--dtype", "float32", *QUICK_FLAGS, "-o", tmp_path / "song"]
    assert cli("generate", "--model", write(int8), *flags)[0] == 0
    assert Song.load(tmp_path / "song").audio.any()


@pytest.mark.parametrize(
    ("ending", "value", "words"),
    [
        ("comfy_quant", '{"format": "nvfp4"}', "quantized as 'nvfp4'"),
        ("comfy_quant", '{"format": "int8_tensorwise", "convrot": true}', "256; .* divides its 64 columns"),
        ("comfy_quant", '{"format": "int8_tensorwise", "convrot": true, "convrot_groupsize": 32}', "a power of 4"),
        ("comfy_quant", None, "in an unknown way"),
        ("weight_scale", None, "lacks .*qkv_proj.weight_scale"),
        ("weight_scale", torch.ones(1, 64), "weight_scale in .* has shape"),
        ("weight_scale", torch.zeros(256, 1), "is damaged"),
        ("weight", torch.ones(256, 64), "F32, though its settings say INT8"),
    ],
)
def test_a_faulty_int8_module_is_named(write, int8, ending, value, words):
    with pytest.raises(ValueError, match=words):
        load_single_file(
            write(int8 | {QKV.replace("weight", ending): as_tensor(value) if isinstance(value, str) else value})
        )


def write_gguf(path, tensors, config=None, architecture="yue2", kind="BF16"):
    """As yue2.cpp's converter does: the release's names, the vectors in float32, and no table of positions."""
    writer, kind = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[kind]
    if config is not None:
        writer.add_string("yue2.config_json", config)
    for name, tensor in tensors.items():
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        elif name != "latent_pos_embed.pe":
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def released(checkpoint):
    return load_file(checkpoint() / "YuE2-3B/model.safetensors"), (checkpoint() / "YuE2-3B/config.json").read_text()


def test_a_bfloat16_gguf_makes_the_releases_song(released, checkpoint, pipe, cli, tmp_path, monkeypatch):
    path = write_gguf(tmp_path / "YuE2-3B-BF16.GGUF", *released)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    flags = ["--style", STYLE, "--lyrics", LYRICS, "--seed", 1, "--dtype", "float32", *QUICK_FLAGS]
    with hub.serve_here({f"m-a-p/{name}": {"main": checkpoint() / name} for name in ("YuE2-3B", "YuE2-Vae")}) as served:
        assert cli("generate", "--model", path, "--offline", *flags, "-o", tmp_path / "song")[0] == 1 and not served[1]
        assert cli("generate", "--model", path, *flags, "-o", tmp_path / "song")[0] == 0
    assert not any(re.search(r"YuE2-3B.*safetensors", asked) for asked in served[1])
    assert_same_song(Song.load(tmp_path / "song"), pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0])


def test_a_quantized_gguf_is_restored(released, pipe, tmp_path):
    path = write_gguf(tmp_path / "q8.gguf", *released, kind="Q8_0")
    loaded = Yue2Pipeline.from_single_file(path, vae=pipe.vae, tokenizer=pipe.tokenizer)
    assert loaded.model.dtype == torch.bfloat16
    assert_near(loaded.model, pipe.model, 0.01)
    data = path.read_bytes()
    for damaged, words in (
        (data[: len(data) // 2], "cut off"),
        (data[:100], "cut off"),
        (b"", "cut off"),
        (b"version https://git-lfs.github.com/spec/v1", "not a GGUF file"),
        (data[: len(data) // 2].ljust(len(data), b"\0"), "it has zeros where"),
    ):
        (tmp_path / "damaged.gguf").unlink(missing_ok=True)
        (tmp_path / "damaged.gguf").write_bytes(damaged)
        with pytest.raises(ValueError, match=words):
            load_single_file(tmp_path / "damaged.gguf")


@pytest.mark.parametrize(
    ("architecture", "name", "config", "words"),
    [
        ("yue2", "token_embd.weight", None, "HOT-Step's GGUF"),
        ("audiocpp", "weight", None, "audio.cpp's GGUF"),
        ("yue2-vae", "weight", None, "GGUF of the VAE"),
        ("qwen3", "token_embd.weight", None, "architecture 'qwen3'"),
        ("yue2", "weight", '{"hidden', "not valid JSON"),
        ("yue2", "weight", '{"num_hidden_layers": 1000000000}', "too few tensors"),
        ("yue2", "model.norm.weight", '{"num_hidden_layers": 1}', "lacks .* such as model.embed_tokens"),
    ],
)
def test_other_ggufs_are_refused_by_name(tmp_path, architecture, name, config, words):
    with pytest.raises(ValueError, match=words):
        load_single_file(write_gguf(tmp_path / "other.gguf", {name: torch.ones(32)}, config, architecture))
