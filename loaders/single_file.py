"""Loads a pipeline from the one file that another program keeps the model in: ComfyUI's, or yue2.cpp's GGUF."""

from pathlib import Path
from typing import Any

import torch

from ..common.errors import RequestError
from ..common.hub import Place
from ..modeling.checkpoint import remember_place
from ..modeling_yue2 import Yue2ForCausalLM
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from .comfy_file import ComfyFile
from .gguf_file import GgufFile
from .pretrained import (
    Components,
    Dtype,
    Source,
    explain_load_error,
    load_model,
    load_scheduler,
    load_tokenizer,
    locate,
    refuse_unused,
    resolve_vae,
    split_options,
)
from .sources import DEFAULT_MODEL, DEFAULT_VAE, is_on_hub

READERS: dict[str, type[ComfyFile | GgufFile]] = {".safetensors": ComfyFile, ".sft": ComfyFile, ".gguf": GgufFile}


def open_single_file(source: Source) -> ComfyFile | GgufFile:
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix.lower() not in READERS:
        raise RequestError(f"{path} is not a .safetensors file or a .gguf file, and no other kind is read")
    return READERS[path.suffix.lower()](path)


def single_file_tokenizer(source: Source, **access: object) -> Yue2Tokenizer:
    """ComfyUI's file has the vocabulary. For a GGUF it is the release's, which `access` says how to download."""
    file = open_single_file(source)
    return file.tokenizer() if isinstance(file, ComfyFile) else load_tokenizer(Place.of(DEFAULT_MODEL, access))


def single_file_model(file: ComfyFile | GgufFile, dtype: Dtype, **options: object) -> Yue2ForCausalLM:
    wanted = file.dtype if dtype in (None, "auto") else getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(wanted, torch.dtype):
        raise RequestError(f"dtype must be one of torch's, such as 'bfloat16', not {dtype!r:.60}")
    tensors = file.model_tensors(wanted)
    model = Yue2ForCausalLM.from_pretrained(None, config=file.config, state_dict=tensors, dtype=wanted, **options)
    remember_place(model, Place(str(file.path.resolve()), {}))
    return model


def load_model_alone(
    source: str, dtype: Dtype, revision: str | None = None, offline: bool = False, **options: object
) -> Yue2ForCausalLM:
    """The transformer of anything that --model names, without a VAE or a vocabulary."""
    if not is_on_hub(source):
        refuse_unused(f"{source} is not on the Hub", revision=revision)
    if Path(source).expanduser().is_file():
        file = open_single_file(source)
        file.check_model()
        return single_file_model(file, dtype, **options)
    with explain_load_error(source, "--model"):
        return load_model(locate(source, revision, {"local_files_only": offline})["model"], dtype, **options)


def load_single_file(path: Source, dtype: Dtype = None, **options: Any) -> Components:
    """The parts for `Yue2Pipeline.from_single_file`. A `vae` and a `tokenizer` replace the file's or the release's."""
    access, for_model = split_options("from_single_file()", options)
    vae, vae_revision, tokenizer = options.get("vae"), options.get("vae_revision"), options.get("tokenizer")
    file = open_single_file(path)
    file.check_model()
    if vae is None and isinstance(file, ComfyFile):
        refuse_unused("the VAE is the file's own", vae_revision=vae_revision)
        vae = file.vae()
    else:
        vae = resolve_vae(DEFAULT_VAE if vae is None else vae, vae_revision, access)
    if tokenizer is None:
        tokenizer = single_file_tokenizer(path, **access)
    model = single_file_model(file, dtype, **for_model)
    scheduler = options.get("scheduler") or load_scheduler(None)
    return Components(model=model, tokenizer=tokenizer, scheduler=scheduler, vae=vae)
