"""Writes the synthetic transcriber in the released layouts, and the two recordings of its goldens."""

import hashlib
import json
import math

import numpy as np
import soundfile
import torch
from safetensors.torch import save_file
from support import GOLDEN

from yue2_hf.transcriber.synthetic import draw_noise, make_config, make_tensors

MODEL, SCORES, TABLES = (
    json.loads((GOLDEN / f"transcriber/{name}.json").read_bytes()) for name in ("model", "scores", "tables")
)
RATE, RANK = 24_000, 8
ENCODER, ENCODER_REVISION = "m-a-p/MERT-v2-FullSong", "d8ba1c745e733b3908ce6ad16ebeb17ac7600a42"
SINGLE = "sheetsage2_bf16.safetensors"


def make_recording(seconds):
    """Two fading tones that change every quarter of a second, over noise."""
    random, time = np.random.RandomState(0), np.arange(RATE // 4) / RATE
    parts = []
    for _ in range(math.ceil(4 * seconds)):
        low, high, hiss = random.random_sample(3)
        tones = sum(np.sin(2 * np.pi * hertz * time) for hertz in (80 + 600 * low, 500 + 5000 * high))
        parts.append(0.3 * tones * (1 - 3 * time) + (0.01 + 0.1 * hiss**2) * random.uniform(-1, 1, len(time)))
    return np.round(np.concatenate(parts)[: round(seconds * RATE)] * 32768).astype(np.int16)


def write_folder(folder, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "modeling_sheetsage2.py").write_text("raise SystemExit('the checkpoint ran its own code')")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def write_transcriber(out):
    """The adapter SheetSage2 beside its encoder MERT-v2-FullSong, ComfyUI's file, short.wav and long.wav."""
    config = make_config()
    merged = make_tensors(config)
    encoder = {name.removeprefix("encoder."): value for name, value in merged.items() if name.startswith("encoder.")}
    adapter = {name: value for name, value in merged.items() if not name.startswith("encoder.")}
    for name in [name.removesuffix(".weight") for name in encoder if name.endswith("_proj.weight")]:
        down = adapter[f"adapter.{name}.lora_A.weight"] = draw_noise(f"{name}.A", (RANK, 192), 0.1)
        up = adapter[f"adapter.{name}.lora_B.weight"] = draw_noise(f"{name}.B", (192, RANK), 0.1)
        encoder[f"{name}.weight"] = encoder[f"{name}.weight"] - 2 * up @ down
    sizes = config.to_diff_dict()
    write_folder(out / "MERT-v2-FullSong", sizes["backbone_config"], encoder)
    released = {
        "auto_map": {"AutoModel": "modeling_sheetsage2.SheetSage2Model"},
        "base_model_name_or_path": ENCODER,
        "base_model_revision": ENCODER_REVISION,
        "base_model_sha256": hashlib.sha256((out / "MERT-v2-FullSong/model.safetensors").read_bytes()).hexdigest(),
        "lora_alpha": 2.0 * RANK,
        "lora_rank": RANK,
        "tokenizer_fingerprint": "de7f8333a39f96a2",
        "weights_format": "adapter",
    }
    write_folder(out / "SheetSage2", sizes | released, adapter)
    merged["output_projection.weight"] = merged["token_embedding.weight"].clone()
    narrow = {
        name: value if "feature_extractor" in name else value.to(torch.bfloat16) for name, value in merged.items()
    }
    save_file(narrow, out / SINGLE, {"format": "pt"})
    for case in MODEL["cases"]:
        soundfile.write(out / case["recording"], make_recording(case["duration"]), RATE)
    return out
