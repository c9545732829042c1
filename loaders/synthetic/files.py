"""Writes a synthetic checkpoint in the release's layout: `python -m yue2_hf.loaders.synthetic.files OUT`."""

import argparse
import base64
import hashlib
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from ...common.errors import RequestError
from ...common.files import json_bytes
from ...protocol_yue2 import CONTEXT, EOD, MUSIC, MUSIC_END, SCORE
from .models import SIZES, byte_vocabulary
from .recipes import Config, Recipe, blocks, model_tensors, vae_tensors

GENERATION_CONFIG = {
    "bos_token_id": EOD,
    "eos_token_id": MUSIC_END,
    "pad_token_id": EOD,
    "do_sample": True,
    "temperature": 1.0,
    "top_p": 0.95,
    "top_k": 100,
    "max_new_tokens": 9000,
    "use_cache": True,
}
SONG_GENERATION_CONFIG = {
    "abc": SCORE.defaults.as_dict(),
    "semantic": MUSIC.defaults.as_dict(),
    "ode_steps": 32,
    "ode_method": "midpoint",
    "context": CONTEXT,
    "version": "yue2-native-v1",
}


def transformers_fields(dtype: str, tied: bool, architecture: str) -> Config:
    """The keys that open both released config files."""
    return {
        "return_dict": True,
        "output_hidden_states": False,
        "torchscript": False,
        "dtype": dtype,
        "tie_word_embeddings": tied,
        "is_encoder_decoder": False,
        "is_decoder": False,
        "add_cross_attention": False,
        "architectures": [architecture],
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": None,
        "decoder_start_token_id": None,
        "transformers_version": "4.57.6",
    }


def model_config(overrides: Mapping[str, object]) -> Config:
    """The released config.json of YuE2-3B, with some values replaced."""
    config = {
        **transformers_fields("bfloat16", False, "YuE2ForCausalLM"),
        "auto_map": {
            "AutoConfig": "modeling_yue2.YuE2Config",
            "AutoModelForCausalLM": "modeling_yue2.YuE2ForCausalLM",
        },
        "model_type": "yue2",
        "hidden_size": 2048,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "intermediate_size": 6144,
        "vocab_size": 184704,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "max_position_embeddings": 24576,
        "latent_type": "vae",
        "latent_dim": 64,
        "max_latent_frames": 24576,
        "timestep_shift": 1.0,
        "output_attentions": False,
    }
    if unknown := sorted(set(overrides) - set(config)):
        raise RequestError(f"not in the model config: {', '.join(unknown)}")
    return {**config, **overrides}


def vae_config(channels: int) -> Config:
    """The released config.json of YuE2-Vae, whose base width is 64 channels."""
    multipliers, strides = [1, 2, 4, 8, 16, 32], [2, 2, 4, 4, 5, 6]
    return {
        **transformers_fields("float32", True, "YuE2VAE"),
        "auto_map": {
            "AutoConfig": "modeling_vae.YuE2VAEConfig",
            "AutoModel": "modeling_vae.YuE2VAE",
        },
        "model_type": "yue2_vae",
        "encoder_config": {
            "c_mults": multipliers,
            "channels": channels,
            "in_channels": 2,
            "latent_dim": 128,
            "strides": strides,
            "use_snake": True,
        },
        "decoder_config": {
            "c_mults": multipliers,
            "channels": channels,
            "final_tanh": False,
            "latent_dim": 64,
            "out_channels": 2,
            "snake_type": "vanilla",
            "strides": strides,
            "use_filter": False,
            "use_snake": True,
        },
        "sample_rate": 48000,
        "latent_dim": 64,
        "downsampling_ratio": 1920,
        "audio_channels": 2,
        "release_variant": "standard",
        "decode_core_frames": 1024,
        "decode_halo_frames": 16,
        "output_attentions": False,
    }


def file_chunks(tensors: Mapping[str, Recipe], dtype: torch.dtype, seed: int) -> Iterator[bytes]:
    """Yield a safetensors file piece by piece, so that no size needs much memory."""
    code = {torch.bfloat16: "BF16", torch.float32: "F32"}[dtype]
    # Of the two released files, only the VAE's carries metadata.
    header: Config = {"__metadata__": {"format": "pt"}} if code == "F32" else {}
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


def write_folder(folder: Path, config: Config, tensors: Mapping[str, Recipe], seed: int) -> None:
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
    write_folder(model_dir, model, model_tensors(model), seed)
    (model_dir / "generation_config.json").write_bytes(json_bytes(GENERATION_CONFIG))
    (model_dir / "yue2_generation_config.json").write_bytes(json_bytes(SONG_GENERATION_CONFIG))
    if tiktoken is not None:
        shutil.copyfile(tiktoken, model_dir / "qwen.tiktoken")
    else:
        lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(byte_vocabulary()))
        (model_dir / "qwen.tiktoken").write_bytes(b"".join(lines))
    write_folder(vae_dir, vae, vae_tensors(vae), seed)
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
