"""Writes a synthetic checkpoint in the release's layout: `python tests/checkpoints.py OUT`."""

import argparse
import base64
import hashlib
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from yue2_hf import Yue2Config, Yue2VaeConfig
from yue2_hf.common.files import json_bytes
from yue2_hf.loaders.synthetic.models import SIZES, byte_vocabulary, make_recipes
from yue2_hf.loaders.synthetic.recipes import Recipe, blocks

RELEASE = Path(__file__).parent / "release"


def model_config(overrides):
    """The released config.json of YuE2-3B, with some values replaced."""
    return json.loads((RELEASE / "YuE2-3B/config.json").read_bytes()) | overrides


def vae_config(channels):
    """The released config.json of YuE2-Vae, at another base width than its 64 channels."""
    config = json.loads((RELEASE / "YuE2-Vae/config.json").read_bytes())
    return config | {half: config[half] | {"channels": channels} for half in ("encoder_config", "decoder_config")}


def file_chunks(tensors: Mapping[str, Recipe], dtype: torch.dtype, seed: int) -> Iterator[bytes]:
    """Yield a safetensors file piece by piece, so that no size needs much memory."""
    code = {torch.bfloat16: "BF16", torch.float32: "F32"}[dtype]
    # Of the two released files, only the VAE's carries metadata.
    header = {"__metadata__": {"format": "pt"}} if code == "F32" else {}
    end = 0
    for name, recipe in sorted(tensors.items()):
        start, end = end, end + math.prod(recipe.shape) * dtype.itemsize
        header[name] = {"dtype": code, "shape": recipe.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name, recipe in sorted(tensors.items()):
        for values in blocks(name, recipe, seed):
            yield torch.from_numpy(values).to(dtype).view(torch.uint8).numpy().tobytes()


def write_folder(folder: Path, config: dict, tensors: Mapping[str, Recipe], seed: int) -> None:
    """Write config.json, model.safetensors and weights_manifest.json."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_bytes(json_bytes(config))
    digest = hashlib.sha256()
    with (folder / "model.safetensors").open("wb") as file:
        for chunk in file_chunks(tensors, getattr(torch, config["dtype"]), seed):
            digest.update(chunk)
            file.write(chunk)
        record = {"bytes": file.tell(), "sha256": digest.hexdigest()}
    manifest = {"schema": 1, "files": {"model.safetensors": record}}
    (folder / "weights_manifest.json").write_bytes(json_bytes(manifest))


def make_checkpoint(
    out: Path,
    size: str = "tiny",
    seed: int = 0,
    overrides: Mapping[str, object] | None = None,
    vae_channels: int | None = None,
    tiktoken: Path | None = None,
) -> tuple[Path, Path]:
    """Write both folders under `out` and return their paths (model, VAE)."""
    geometry, channels = SIZES[size]
    model = model_config({**geometry, **(overrides or {})})
    vae = vae_config(vae_channels or channels)
    model_dir, vae_dir = out / "YuE2-3B", out / "YuE2-Vae"
    write_folder(model_dir, model, make_recipes(Yue2Config(**model)), seed)
    for name in ("generation_config.json", "yue2_generation_config.json"):
        shutil.copyfile(RELEASE / "YuE2-3B" / name, model_dir / name)
    if tiktoken is not None:
        shutil.copyfile(tiktoken, model_dir / "qwen.tiktoken")
    else:
        lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(byte_vocabulary()))
        (model_dir / "qwen.tiktoken").write_bytes(b"".join(lines))
    write_folder(vae_dir, vae, make_recipes(Yue2VaeConfig(**vae)), seed)
    return model_dir, vae_dir


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a synthetic YuE2 checkpoint. It makes noise.")
    parser.add_argument("out", type=Path, help="folder to create YuE2-3B and YuE2-Vae in")
    parser.add_argument("--size", choices=sorted(SIZES), default="tiny")
    parser.add_argument("--tiktoken", type=Path, help="a qwen.tiktoken to copy in (default: byte-level)")
    args = parser.parse_args()
    if args.out.exists() and any(args.out.iterdir()):
        parser.error(f"{args.out} is not empty")
    if args.tiktoken is not None and not args.tiktoken.is_file():
        parser.error(f"{args.tiktoken} is not a file")
    print(*make_checkpoint(args.out, args.size, tiktoken=args.tiktoken), sep="\n")


if __name__ == "__main__":
    main()
