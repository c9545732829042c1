"""Reads SheetSage2's weights as they were released: one merged file, a merged folder, or an adapter and its encoder."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from ..common.errors import RequestError, blame_input, one_line
from ..common.hub import ACCESS_OPTIONS, LOCATION_OPTIONS, Place
from ..loaders.pretrained import refuse_unused
from ..loaders.sources import DEFAULT_TRANSCRIBER
from ..modeling.checkpoint import (
    Shapes,
    check_file_not_zeroed,
    check_tensors,
    read_config,
    read_shapes,
    tensor_shapes,
    weight_files,
)
from .configuration_sheetsage2 import SheetSage2Config
from .vocabulary import TIME_RATE, Vocabulary

SINGLE_FILE = "audio_encoders/sheetsage2_bf16.safetensors"
HEAD_SIZE = 64  # The only size that no tensor's shape tells.
# Settings that describe the adapter, and would be wrong in the config of the merged model.
ADAPTER_SETTINGS = ("base_model_name_or_path", "base_model_revision", "base_model_sha256", "lora_alpha", "lora_rank")

Tensors = dict[str, Tensor]


def read_tensors(files: list[Path]) -> Tensors:
    tensors: Tensors = {}
    for path in files:
        read_shapes(path)  # It names a file that is cut off.
        check_file_not_zeroed(path)
        tensors |= load_file(path)
    return tensors


def infer_config(shapes: Shapes, source: str) -> SheetSage2Config:
    """The config of a single file, which has none."""

    def count(prefix: str) -> int:
        return len({found[1] for name in shapes if (found := re.match(rf"{re.escape(prefix)}\.(\d+)\.", name))})

    try:
        stages = [f"encoder.subsampling_module.{index}" for index in range(count("encoder.subsampling_module"))]
        tokens, width = shapes["token_embedding.weight"]
        inner, encoder_width = shapes["encoder.layers.0.ffn1.w_1.weight"]
        channels = [shapes[f"{stage}.convnext_layers.0.depthwise_block.1.weight"][0] for stage in stages]
        kernel = shapes["encoder.layers.0.conv_module.conv_block.3.weight"][-1]
        decoder_inner, positions = shapes["decoder.layers.0.fc1.weight"][0], shapes["decoder.embed_positions.weight"][0]
    except KeyError as error:
        is_adapter = any(name.startswith("adapter.") for name in shapes)
        reason = "is an adapter; give the folder that also has its config.json" if is_adapter else "is not SheetSage2"
        raise RequestError(f"{source} has no tensor {error}, so it {reason}") from None
    return SheetSage2Config(
        backbone_config={
            "hidden_size": encoder_width,
            "intermediate_size": inner,
            "num_hidden_layers": count("encoder.layers"),
            "num_attention_heads": encoder_width // HEAD_SIZE,
            "subsampling_channels": channels,
            "subsampling_depths": [count(f"{stage}.convnext_layers") for stage in stages],
            "conv_depthwise_kernel_size": kernel,
        },
        vocab_size=tokens,
        hidden_size=width,
        intermediate_size=decoder_inner,
        decoder_layers=count("decoder.layers"),
        num_attention_heads=width // HEAD_SIZE,
        max_output_seq_len=positions - 2,  # BART leaves two rows unused.
        input_audio_length=(tokens - Vocabulary(0).size) / TIME_RATE,
    )


def locate_encoder(place: Place, config: SheetSage2Config, base_model: str | os.PathLike[str] | None) -> Place | None:
    """Where an adapter's encoder is: as the caller says, else in a folder beside it, else as its config says."""
    if base_model is not None:
        return Place.of(base_model, place.access)
    if (name := getattr(config, "base_model_name_or_path", None)) is None:
        return None
    if place.is_folder and (beside := Path(place.source).resolve().parent / name.rpartition("/")[2]).is_dir():
        return Place.of(beside, {})
    return Place.of(name, place.access | {"revision": getattr(config, "base_model_revision", None)})


def merge_adapter(tensors: Tensors, config: SheetSage2Config, encoder: Place) -> Tensors:
    """The encoder's tensors with the LoRA factors added in float32, and the adapter's other tensors."""
    files, wanted = weight_files(encoder), getattr(config, "base_model_sha256", None)
    if wanted and not encoder.hub.get("revision"):  # On the Hub, the revision already fixes the file.
        with files[0].open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != wanted:
                raise RequestError(f"{files[0]} is not the encoder that this adapter was trained on; download it again")
    merged = {f"encoder.{name}": tensor for name, tensor in read_tensors(files).items()}
    for name, tensor in tensors.items():
        if found := re.fullmatch(r"adapter\.(.*)\.lora_A\.weight", name):
            with blame_input(f"{name} does not fit the encoder in {encoder.source}"):
                change = tensors[name.replace("lora_A", "lora_B")].float() @ tensor.float()
                target = f"encoder.{found[1]}.weight"
                merged[target] = merged[target].float() + config.lora_alpha / len(tensor) * change
        elif not name.startswith("adapter."):
            merged[name] = tensor
    return merged


def read_folder(place: Place, base_model: str | os.PathLike[str] | None) -> tuple[SheetSage2Config, Tensors]:
    config = read_config(SheetSage2Config, place)
    encoder = locate_encoder(place, config, base_model)
    if encoder is not None and not place.is_folder and getattr(config, "weights_format", None) == "adapter":
        encoder.require("config.json")  # It is gated by itself, so ask before anything large is downloaded.
    tensors = read_tensors(weight_files(place))
    # By the names, since a merged file has been seen beside a config that says "adapter".
    if encoder is not None and any(name.startswith("adapter.") for name in tensors):
        tensors = merge_adapter(tensors, config, encoder)
    elif base_model is not None:
        raise RequestError(f"base_model cannot be used: {place.source} has its own encoder")
    for name in ADAPTER_SETTINGS:
        vars(config).pop(name, None)
    config.weights_format = "merged"
    return config, tensors


def read_checkpoint(
    model_class: type[PreTrainedModel], source: str | os.PathLike[str], options: dict[str, Any]
) -> tuple[SheetSage2Config, Tensors]:
    """The config and the merged tensors, checked against each other. Takes the options it uses out of `options`."""
    hub = {name: options.pop(name) for name in (*ACCESS_OPTIONS, *LOCATION_OPTIONS) if name in options}
    place, base_model = Place.of(source, hub), options.pop("base_model", None)
    options.pop("trust_remote_code", None)
    if (path := Path(place.source).expanduser()).exists():
        refuse_unused(f"{source} is not on the Hub", revision=hub.get("revision"))
        place = place._replace(source=str(path))
    elif not isinstance(source, str) or source.endswith(".safetensors") or not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise FileNotFoundError(f"cannot load the transcriber: there is no file or folder {path}")
    try:
        if path.is_file() or place.source == DEFAULT_TRANSCRIBER or (path / SINGLE_FILE).is_file():
            if base_model is not None:
                raise RequestError(f"base_model cannot be used: {place.source} has its own encoder")
            tensors = read_tensors([path if path.is_file() else place.require(SINGLE_FILE)])
            config = infer_config({name: tuple(tensor.shape) for name, tensor in tensors.items()}, place.source)
        else:
            config, tensors = read_folder(place, base_model)
    except OSError as error:
        other = "" if place.source == DEFAULT_TRANSCRIBER else f"The default, {DEFAULT_TRANSCRIBER}, needs no sign-in. "
        raise OSError(
            f"cannot load the transcriber {place.source}: {one_line(error)}. {other}"
            "To use weights that you have, give their file or folder as the transcriber"
        ) from error
    head = tensors.pop("output_projection.weight", None)
    stored = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    needed = tensor_shapes(model_class, config)
    check_tensors(place.source, stored, needed, allow_others=True)
    # Further heads belong to a fine-tune, whose tokens alone would give a wrong score.
    if foreign := sorted(stored.keys() - needed.keys()):
        raise RequestError(f"{place.source} holds tensors that SheetSage2 has no place for, such as {foreign[0]}")
    if head is not None and not torch.equal(head, tensors["token_embedding.weight"]):
        raise RequestError(f"the head in {place.source} is not its token table, as SheetSage2's is; download it again")
    return config, tensors
