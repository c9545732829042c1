import json
import random
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import LYRICS, QUICK, STYLE, assert_same_song

from yue2_hf import Yue2Pipeline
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
        (QKV.replace("weight", "comfy_quant"), torch.zeros(1), "INT8 file .* rotation"),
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
