import hashlib
import json
import random
import re
from fractions import Fraction

import hub
import peft
import pytest
import torch
from safetensors.torch import save_file
from support import LYRICS, QUICK, QUICK_FLAGS, STYLE, assert_refused, assert_same_song

from yue2_hf.app.lora_flag import apply_loras, check_loras, parse_lora
from yue2_hf.loaders.lora import mixin as lora
from yue2_hf.loaders.lora.layouts import read_adapter

GGUF = {f"self_attn.{name[0]}_proj": f"attn_{name}" for name in ("q", "k", "v", "output")}
GGUF |= {f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
GROUPS = {"self_attn.qkv_proj": [*GGUF][:3], "mlp.gate_up_proj": [*GGUF][4:6], "mlp.down_proj": ["mlp.down_proj"]}
LAYOUTS = ["peft", "rslora", "mother", "mother.pt", "folder", "fl", "toolkit", "comfy", "slider", "t8", "hot"]
LAYOUTS += ["musubi", "musubi-split", "list.pt", "list-io.pt"]
Q = "model.layers.0.self_attn.q_proj"


def weights(model):
    return {name: value.detach().clone() for name, value in model.named_parameters()}


def make(layout, base, folder):
    """Writes an adapter. Returns its source, and what it adds to each parameter, in float64."""
    generator, tensors, added, metadata, config = torch.Generator().manual_seed(len(layout)), {}, {}, {}, None

    def draw(*shape):
        return torch.randn(shape, generator=generator) * 0.05

    def pair(module, scale, *keys):
        rows, columns = base[f"{module}.weight"].shape
        down, up = draw(4, columns), draw(rows, 4)
        added[f"{module}.weight"] = scale * up.double() @ down.double()
        tensors.update(zip(keys, (down, up), strict=False))
        return down, up

    for nar, part in ((nar, part) for nar in ("", "nar_") for part in GGUF):
        module = f"model.layers.1.{nar}{part}"
        if layout in ("peft", "rslora"):
            name, config = ".default" * (layout == "peft"), {"lora_alpha": 6, "use_rslora": layout == "rslora"}
            pair(module, 1.5 if name else 3, *(f"base_model.model.{module}.lora_{x}{name}.weight" for x in "AB"))
        elif layout in ("mother", "mother.pt", "folder"):
            config = {"alpha": 2, "rank": 4} if layout == "folder" else None
            pair(module, 0.5 if config else 1, *(f"layers.1.{nar}{part}.lora_{x}" for x in "AB"))
        elif layout == "fl" and nar:
            metadata, config = {"branch": "NAR", "alpha": "8"}, {"alpha": 1}
            pair(module, 2, *(f"model.layers.1.{part}.lora_{x}.weight" for x in ("down", "up")))
        elif layout == "slider":
            stem, metadata = "adapters." + module.replace(".", "-"), {"alpha": "100"}
            pair(module, 0.75, f"{stem}.lora_down.weight", f"{stem}.lora_up.weight")
            tensors[f"{stem}.alpha"] = torch.tensor(3)
        elif layout == "t8" and not nar:
            pair(module, 1, f"{module}.A", f"{module}.B")
        elif layout == "hot":
            pair(module, 1, *(f"yue2.blk.1.{nar}{GGUF[part]}.lora_{x}.weight" for x in "AB"))
    for nar, prefix in (("", "text_encoders"), ("nar_", "diffusion_model")):
        for fused, parts in GROUPS.items() if layout in ("toolkit", "comfy") else ():
            stem, modules = f"{prefix}.model.layers.1.{fused}", [f"model.layers.1.{nar}{part}" for part in parts]
            downs, ups = zip(*(pair(module, 0.5) for module in modules), strict=True)
            if layout == "comfy":
                tensors[f"{stem}.lora_down.weight"] = torch.cat(downs)
                tensors[f"{stem}.lora_up.weight"] = torch.block_diag(*ups)
                tensors[f"{stem}.alpha"] = torch.tensor(2.0 * len(parts))
            else:
                tensors |= {f"{stem}.lora_A.weight": downs[0], f"{stem}.lora_B.weight": torch.cat(ups)}
                added |= {f"{m}.weight": up.double() @ downs[0].double() for m, up in zip(modules, ups, strict=True)}
    for nar, fused in ((nar, fused) for nar in ("", "nar_") for fused in GROUPS if layout.startswith("musubi")):
        stem = f"lora_unet_{nar or 'ar_'}blocks_1_{fused.replace('.', '_')}"
        downs, ups = zip(*(pair(f"model.layers.1.{nar}{part}", 0.5) for part in GROUPS[fused]), strict=True)
        if layout == "musubi-split" and len(downs) > 1:
            tensors |= {f"{stem}.lora_down.{at}.weight": down for at, down in enumerate(downs)}
            tensors |= {f"{stem}.lora_up.{at}.weight": up for at, up in enumerate(ups)}
            tensors[f"{stem}.alpha"] = torch.tensor(2.0)
        else:
            tensors |= {f"{stem}.lora_down.weight": torch.cat(downs), f"{stem}.lora_up.weight": torch.block_diag(*ups)}
            tensors[f"{stem}.alpha"] = torch.tensor(2.0 * len(downs))
        tensors["lora_unet_nar_time_embedder_mlp_0.diff_b"] = added["time_embedder.mlp.0.bias"] = draw(64)
    if layout.startswith("list"):
        nar = "nar_" if "io" in layout else ""
        pairs = [pair(f"model.layers.{layer}.{nar}{part}", 1) for layer in range(3) for part in GGUF]
        tensors = {"lora": [matrix for both in pairs for matrix in both], "rank": 4}
        if nar:
            tensors["io"] = {"llm2vae": {"bias": draw(64)}}
            added["llm2vae.bias"] = tensors["io"]["llm2vae"]["bias"].double() - base["llm2vae.bias"]
    if layout == "comfy":
        layer = "model.layers.0"
        for key, name in {
            "diffusion_model.vae2llm.diff": "vae2llm.weight",
            "diffusion_model.llm2vae.diff_b": "llm2vae.bias",
            f"diffusion_model.{layer}.post_attention_layernorm.diff": f"{layer}.nar_pre_mlp_layernorm.weight",
            f"text_encoders.{layer}.self_attn.q_norm.diff": f"{layer}.self_attn.q_norm.weight",
        }.items():
            tensors[key] = added[name] = draw(*base[name].shape)
    if layout.startswith("mother"):
        for name in ("vae2llm.weight", "vae2llm.bias", "llm2vae.weight", "llm2vae.bias"):
            tensors[name] = draw(*base[name].shape)
            added[name] = tensors[name].double() - base[name]
    if layout == "hot":
        ends = {"time_embd.0": "time_embedder.mlp.0", "time_embd.1": "time_embedder.mlp.2"}
        for key, module in (ends | {"vae2llm": "vae2llm", "llm2vae": "llm2vae"}).items():
            pair(module, 1, f"yue2.{key}.lora_A.weight", f"yue2.{key}.lora_B.weight")
    (folder := folder / layout).mkdir()
    if layout.endswith(".pt"):
        torch.save(tensors, folder / "a.pt")
        return folder / "a.pt", added
    save_file(tensors, folder / "lora.safetensors", metadata)
    if config:
        (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-16")
    return folder if config else folder / "lora.safetensors", added


def merged(base, *uses):
    """Only the parameters that change."""
    result = {name: base[name].double() for added, *_ in uses for name in added}
    for added, token, acoustic in uses:
        for name, delta in added.items():
            result[name] = result[name] + delta * (acoustic if re.search("nar_|vae|time", name) else token)
    return {name: value.float() for name, value in result.items()}


@torch.no_grad()
def outputs(model):
    state = torch.linspace(-1, 1, 3 * 64).view(3, 64).to(model.dtype)
    velocity = model.velocity(state, 0.3, model.acoustic_prefix([5, 6, 7], 3, tuned=False))
    return torch.cat([model(torch.tensor([[5, 6, 7]])).logits[0, -1, :500], velocity.flatten()])


def holding(load, values):
    other = load()
    other.model.load_state_dict(values, strict=False)
    return other


def assert_identical(model, base):
    assert list(dict(model.named_parameters())) == list(base)
    assert all(torch.equal(value, base[name]) for name, value in model.named_parameters())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_equals_weights_merged_by_hand(layout, pipe, load, tmp_path, cli):
    base, before = weights(pipe.model), outputs(pipe.model)
    source, added = make(layout, base, tmp_path)
    wanted = merged(base, (added, 0.5, 1.25))
    pipe.load_lora_weights(source, "one.v2")
    full = outputs(pipe.model)
    assert (full - before).abs().max() > 1e-3
    pipe.set_adapters("one.v2", {"token": 0.5, "acoustic": 1.25})
    beside = outputs(pipe.model)
    reference = holding(load, wanted).model
    torch.testing.assert_close(beside, outputs(reference), atol=1e-4, rtol=0)
    reference.load_state_dict({name: base[name] for name in wanted}, strict=False)
    pipe.fuse_lora()
    fused = {name: value for name, value in pipe.model.named_parameters() if not torch.equal(value, base[name])}
    torch.testing.assert_close(fused, wanted, atol=1e-6, rtol=0)
    pipe.unfuse_lora()
    assert torch.equal(outputs(pipe.model), beside)
    pipe.unload_lora_weights()
    assert_identical(pipe.model, base)
    assert torch.equal(outputs(pipe.model), before) and not pipe.model.adapters_in_use

    assert cli("lora", "convert", source, tmp_path / "out", "--model", "TINY")[0] == 0
    theirs = peft.PeftModel.from_pretrained(reference, tmp_path / "out").base_model.model
    pipe.load_lora_weights(tmp_path / "out")
    for model in (theirs, pipe.model):
        torch.testing.assert_close(outputs(model), full, atol=1e-4, rtol=0)


def test_what_peft_saves_loads(pipe, load, tmp_path):
    patterns = {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {"q_proj": 9}, "modules_to_save": ["llm2vae"]}
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj", "vae2llm"], use_rslora=True, **patterns)
    trained = peft.get_peft_model(load().model, config)
    for weight in (weight for weight in trained.parameters() if weight.requires_grad):
        weight.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    trained.save_pretrained(tmp_path, save_embedding_layers=False)
    random_state = torch.get_rng_state()
    pipe.load_lora_weights(tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state) and pipe.model.lm_head.weight.requires_grad
    torch.testing.assert_close(outputs(pipe.model), outputs(trained.base_model.model), atol=1e-5, rtol=0)


def test_two_adapters_make_the_song_of_their_merged_weights(pipe, load, tmp_path):
    base = weights(pipe.model)
    (first, one), (second, two) = make("mother", base, tmp_path), make("comfy", base, tmp_path)
    reference = holding(load, merged(base, (one, 0.5, 0.5), (two, 1, 0.25)))
    wanted = reference(STYLE, LYRICS, seed=1, **QUICK).songs[0]
    pipe.load_lora_weights(first, "a")
    pipe.load_lora_weights(second, "b")
    assert pipe.get_active_adapters() == ["a", "b"]
    pipe.set_adapters([])
    assert torch.equal(outputs(pipe.model), outputs(load().model)) and pipe.get_list_adapters() == {"model": ["a", "b"]}
    pipe.set_adapters(["a", "b"], [0.5, {"acoustic": 0.25}])
    assert_same_song(pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0], wanted)
    with pytest.raises(ValueError, match="fuse_lora"):
        pipe.model.save_pretrained(tmp_path / "saved")

    apply_loras(other := load(), [f"{first}:0.5", f"{second}:1,0.25"])
    other.fuse_lora()
    other.unload_lora_weights()
    other.model.check_saveable()
    assert_same_song(other(STYLE, LYRICS, seed=1, **QUICK).songs[0], wanted)
    record = json.loads(json.dumps(other.model.adapters_in_use))[1]
    assert (record["source"], record["strengths"], record["fused"]) == (
        str(second),
        {"token": 1, "acoustic": 0.25},
        True,
    )
    with pytest.raises(ValueError, match="reload"):
        other.unfuse_lora()


def test_adapters_can_be_disabled_enabled_and_deleted(pipe, load, tmp_path, caplog):
    base, without = weights(pipe.model), outputs(pipe.model)
    (first, _), (second, two) = make("mother", base, tmp_path), make("comfy", base, tmp_path)
    with pytest.raises(ValueError, match="no adapter is loaded"):
        pipe.disable_lora()
    pipe.load_lora_weights(first, "a")
    pipe.load_lora_weights(second, "b")
    pipe.set_adapters(["a", "b"], [1, 0.5])
    both = outputs(pipe.model)
    pipe.disable_lora()
    assert_identical(pipe.model, base)
    assert pipe.get_active_adapters() == ["a", "b"] and not pipe.model.adapters_in_use
    pipe.set_adapters(["a", "b"], [1, 0.5])
    assert torch.equal(outputs(pipe.model), without) and "enable_lora()" in caplog.text
    with pytest.raises(ValueError, match="enable_lora"):
        pipe.fuse_lora()
    pipe.enable_lora()
    assert torch.equal(outputs(pipe.model), both)

    pipe.delete_adapters("a")
    assert pipe.get_list_adapters() == {"model": ["b"]}
    reference = holding(load, merged(base, (two, 0.5, 0.5))).model
    torch.testing.assert_close(outputs(pipe.model), outputs(reference), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="no adapter is named 'a'"):
        pipe.delete_adapters(["a", "b"])
    pipe.fuse_lora()
    for refused in (pipe.disable_lora, lambda: pipe.delete_adapters("b")):
        with pytest.raises(ValueError, match="unfuse_lora"):
            refused()
    pipe.unfuse_lora()
    pipe.delete_adapters(["b"])
    assert_identical(pipe.model, base)


def test_a_list_without_names_must_cover_every_layer(pipe, tmp_path):
    matrices = torch.load(make("list.pt", weights(pipe.model), tmp_path)[0])["lora"]
    for count, words in ((28, "lists 2 layers without names, and the model has 3"), (40, "14 matrices for each")):
        torch.save({"lora": matrices[:count]}, tmp_path / "short.pt")
        with pytest.raises(ValueError, match=words):
            pipe.load_lora_weights(tmp_path / "short.pt")


@pytest.mark.parametrize(("ending", "method"), [("lokr_w1", "LoKr"), ("lokr_w2_a", "LoKr"), ("hada_w1_a", "LoHa")])
def test_other_methods_are_refused_by_name(tmp_path, ending, method):
    stem = "yue2.blk.0.attn_output"
    save_file({f"{stem}.alpha": torch.tensor(1), f"{stem}.{ending}": torch.ones(4, 4)}, tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=f"belongs to a {method} adapter"):
        read_adapter(tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("metadata", "config", "words"),
    [
        ({"acoustic_adapter": "pretrained/zither_nar.safetensors"}, {}, "acoustic adapter pretrained/zither_nar"),
        ({"trigger": "zthr"}, {}, "to put in the style: zthr"),
        ({"modelspec.architecture": "YuE2-3B/lora"}, {"base_model_name_or_path": "D:\\models\\yue2_3b"}, None),
    ],
)
def test_what_an_adapter_says_of_itself_is_logged(pipe, cli, tmp_path, caplog, metadata, config, words):
    save_file({"llm2vae.diff_b": torch.ones(64)}, tmp_path / "lora.safetensors", metadata)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    pipe.load_lora_weights(tmp_path)
    assert words in caplog.text if words else "WARNING" not in caplog.text
    if words:
        assert cli("lora", "convert", tmp_path, tmp_path / "out", "--model", "TINY")[0] == 0
        assert read_adapter(tmp_path / "out").notes == read_adapter(tmp_path).notes


def test_bfloat16_comes_back_exactly_even_after_a_failure(load, tmp_path, monkeypatch):
    pipe = load(dtype="bfloat16")
    base = weights(pipe.model)
    pipe.load_lora_weights(make("mother", base, tmp_path)[0])
    before, real, calls = outputs(pipe.model), lora.apply_changes, iter(range(1000))
    monkeypatch.setattr(lora, "apply_changes", lambda *given: 1 / 0 if next(calls) == 6 else real(*given))
    with pytest.raises(ZeroDivisionError):
        pipe.fuse_lora()
    assert torch.equal(outputs(pipe.model), before)
    pipe.fuse_lora(lora_scale=0.3)
    with pytest.raises(ValueError, match="unfuse_lora"):
        pipe.set_adapters([])
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    assert_identical(pipe.model, base)


def test_a_key_that_cannot_be_applied_is_named(pipe, tmp_path):
    base = weights(pipe.model)
    rows, columns = base[f"{Q}.weight"].shape
    good = {f"{Q}.A": torch.ones(2, columns), f"{Q}.B": torch.ones(rows, 2)}
    for key, value in {
        "unet.down.lora_A.weight": torch.ones(2, 2),
        f"{Q}.lora_magnitude_vector": torch.ones(rows),
        f"{Q}.lora_up.weight": torch.ones(rows, 2),
        f"{Q}.B": torch.ones(rows + 1, 2),
        f"{Q}.A": torch.full((2, columns), torch.nan),
        f"{Q}.alpha": torch.ones(2),
        f"{Q}.diff_b": torch.ones(rows),
        "model.layers.1.mlp.up_proj.A": torch.ones(2, columns),
        "model.layers.99.input_layernorm.diff": torch.ones(columns),
        "diffusion_model.model.norm.diff": torch.ones(columns),
    }.items():
        save_file(good | {key: value}, tmp_path / "bad.safetensors")
        with pytest.raises(ValueError, match=re.escape(key)):
            pipe.load_lora_weights(tmp_path / "bad.safetensors")
    assert_identical(pipe.model, base)
    assert pipe.get_list_adapters() == {}


def test_a_damaged_key_is_refused_by_name_or_still_means_its_layer(tmp_path):
    chance, path = random.Random(0), tmp_path / "a.safetensors"
    for _ in range(100):
        at = chance.randrange(len(Q))
        stem = Q[:at] + chance.choice(["", ".", "-", "_", "x", "\n"]) + Q[at + 1 :]
        save_file({f"{stem}.A": torch.ones(1, 2), f"{stem}.B": torch.ones(2, 1)}, path)
        try:
            assert [change.module for change in read_adapter(path).changes] == [Q]
        except ValueError as error:
            assert repr(f"{stem}.A") in str(error)


def test_bad_files_fail_before_a_model_is_needed(tmp_path):
    torch.save({"x": Fraction(1, 2)}, tmp_path / "code.pt")
    (tmp_path / "cut.safetensors").write_bytes(b"version https://git-lfs")
    for name, words in {"code.pt": "running its code", "cut.safetensors": "cut off", "none": "no LoRA file"}.items():
        with pytest.raises((ValueError, OSError), match=words):
            check_loras([f"{tmp_path / name}:0.5"], "synthetic")


def test_8_bit_layers_are_refused(pipe, tmp_path):
    source, _ = make("t8", weights(pipe.model), tmp_path)
    pipe.load_lora_weights(source)
    pipe.fuse_lora()
    pipe.model.model.layers[1].mlp.up_proj = type("Yue2Int8Linear", (torch.nn.Module,), {})()
    with pytest.raises(ValueError, match="before quantizing"):
        pipe.unfuse_lora()
    pipe.unload_lora_weights()
    with pytest.raises(ValueError, match="before quantizing"):
        pipe.load_lora_weights(source)


def test_the_hub_and_trigger_words(pipe, tmp_path, caplog):
    notes = {"trigger_words": '["shanty", "salt"]', "intended_cot": "off"}
    save_file({"llm2vae.diff_b": torch.ones(64)}, tmp_path / "sea.safetensors", notes)
    before = pipe.model.llm2vae.bias.detach().clone()
    with hub.serve_here({"us/sea": {"v1": tmp_path}}):
        for source in ("us/sea", "us/sea/sea.safetensors"):
            pipe.load_lora_weights(source, revision="v1", cache_dir=tmp_path / ".cache")
    torch.testing.assert_close(pipe.model.llm2vae.bias, before + 2)
    assert "shanty, salt" in caplog.text and pipe.model.adapters_in_use[0]["cots"] == ["off"]


def test_convert_asks_for_the_model_and_overwrites_nothing(cli, tmp_path):
    save_file({"llm2vae.diff_b": torch.ones(64)}, source := tmp_path / "a.safetensors")
    command = ["lora", "convert", source, tmp_path / "out"]
    assert_refused(cli(*command), "--model")
    assert cli(*command, "--model", "TINY")[0] == 0
    assert_refused(cli(*command, "--model", "TINY"), "--overwrite")


def test_a_song_from_the_command_line_records_its_adapter(cli, model, tmp_path):
    source, _ = make("t8", weights(model), tmp_path)
    flags = ["--model", "TINY", "--lora", f"{source}:0.5", *QUICK_FLAGS, "-o", tmp_path / "song"]
    code, _, err = cli("generate", "--style", STYLE, "--lyrics", LYRICS, *flags)
    assert code == 0, err
    assert any(hashlib.sha256(source.read_bytes()).hexdigest() in one.read_text() for one in tmp_path.rglob("*.json"))


def test_the_flag():
    for source in ("a.pt", r"C:\loras\a.pt", "C:a.pt", "us/repo"):
        for ending, (token, acoustic) in {"": (1, 1), ":-.5": (-0.5, -0.5), ":0,1": (0, 1), ":1,0.5": (1, 0.5)}.items():
            assert parse_lora(source + ending) == (source, {"token": token, "acoustic": acoustic})
    for ending in ("", "loud", "1,1,1", "nan", "0,8"):
        with pytest.raises(ValueError, match=r"--lora|strength"):
            parse_lora(f"a.pt:{ending}")
