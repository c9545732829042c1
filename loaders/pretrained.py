"""Finds, loads and saves the pipeline's four parts."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..common.checks import check_keys
from ..common.files import check_writable, json_bytes, occupied, read_json
from ..engine.int8 import int8_paths
from ..engine.loading import ACCESS_OPTIONS, find_file
from ..engine.selfcheck import execution_device
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..scheduling_yue2 import FlowMatchAdamsBashforthScheduler, FlowMatchMidpointScheduler
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from .sources import DEFAULT_MODEL, DEFAULT_VAE, SYNTHETIC
from .synthetic import synthetic_model, synthetic_tokenizer, synthetic_vae

logger = logging.getLogger("yue2_hf")

FORMAT_VERSION = 1
INDEX = "model_index.json"
PARTS = ("model", "tokenizer", "scheduler", "vae")
SCHEDULERS = {kind.__name__: kind for kind in (FlowMatchMidpointScheduler, FlowMatchAdamsBashforthScheduler)}
MODEL_OPTIONS = ("attn_implementation", "max_memory", "offload_folder", "weights_repo", "weights_revision")
# Habits from other pipelines that change nothing here: only safetensors are read, and no code is run.
IGNORED_OPTIONS = ("low_cpu_mem_usage", "trust_remote_code", "use_safetensors")


class Place(NamedTuple):
    source: str
    hub: dict[str, Any]

    def inside(self, subfolder: str) -> "Place":
        if Path(self.source).is_dir():
            return Place(str(Path(self.source, subfolder)), self.hub)
        return Place(self.source, self.hub | {"subfolder": subfolder})


def _reason(error: BaseException) -> str:
    """The Hub's libraries word every failure as a lost connection; the status further down says more."""
    cause: BaseException | None = error
    while cause is not None:
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            meaning = {401: "not found, or a token is needed", 403: "access refused", 404: "not found"}
            return f"the Hub answered {status} ({meaning.get(status, 'an error')})"
        cause = cause.__cause__ or cause.__context__
    text = " ".join(str(error).split())
    return "it is not in the cache, and the Hub is offline or out of reach" if "connect" in text else text


@contextmanager
def explained(source: str, flag: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot load {source}: {_reason(error)}. To use files you have, give their folder ({flag} FOLDER); "
            f"{flag} {SYNTHETIC} runs offline on made-up weights, and makes noise"
        ) from error


def place_of(source: str | os.PathLike[str], revision: str | None, access: dict[str, Any]) -> Place:
    name, path = os.fspath(source), Path(source).expanduser()
    if source == SYNTHETIC:
        return Place(SYNTHETIC, {})
    if path.is_file():
        raise ValueError(f"{name} is a file; give the folder that holds config.json and model.safetensors")
    if path.is_dir():
        return Place(str(path.resolve()), access)
    if not isinstance(source, str) or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such folder")
    return Place(name, access | ({"revision": revision} if revision else {}))


def locate(source: str | os.PathLike[str], revision: str | None, access: dict[str, Any]) -> dict[str, Place]:
    """Where each part is. A plain model has no scheduler, and a VAE only if it was exported with one."""
    place = place_of(source, revision, access)
    if place.source == SYNTHETIC:
        return dict.fromkeys(("model", "tokenizer", "vae"), place)
    if index := find_file(place.source, INDEX, place.hub):
        saved = read_json(index)
        if saved.get("_class_name") != "Yue2Pipeline":
            raise ValueError(f"{place.source} holds a {saved.get('_class_name')}, not a Yue2Pipeline")
        if saved.get("_format_version") not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"{place.source} has format version {saved.get('_format_version')}: update yue2-hf")
        return {part: place.inside(part) for part in PARTS}
    if Path(place.source, "YuE2-3B").is_dir():  # As the official package saves a pipeline.
        vae = {"vae": place.inside("YuE2-Vae")} if Path(place.source, "YuE2-Vae").is_dir() else {}
        return dict.fromkeys(("model", "tokenizer"), place.inside("YuE2-3B")) | vae
    own_vae = {"vae": place.inside("vae")} if find_file(place.source, "vae/config.json", place.hub) else {}
    return dict.fromkeys(("model", "tokenizer"), place) | own_vae


def load_tokenizer(source: str | os.PathLike[str], revision: str | None = None, **options: Any) -> Any:
    access = {name: options.pop(name) for name in ACCESS_OPTIONS if name in options}
    with explained(os.fspath(source), "--model"):
        place = locate(source, revision, access)["tokenizer"]
        if place.source == SYNTHETIC:
            return synthetic_tokenizer()
        return Yue2Tokenizer.from_pretrained(place.source, **place.hub, **options)


def load_vae(source: str | os.PathLike[str] | Place, revision: str | None = None, **access: Any) -> Any:
    with explained(source.source if isinstance(source, Place) else os.fspath(source), "--vae"):
        place = source if isinstance(source, Place) else place_of(source, revision, access)
        if place.source == SYNTHETIC:
            logger.warning("The VAE's weights are synthetic: the result is noise, not music.")
            return synthetic_vae()
        return Yue2Vae.from_pretrained(place.source, **place.hub)


def load_scheduler(place: Place | None) -> Any:
    if place is None:
        return FlowMatchMidpointScheduler()
    path = find_file(place.source, "scheduler_config.json", place.hub)
    config = {} if path is None else read_json(path)
    if config.get("_class_name") not in SCHEDULERS:
        raise ValueError(f"the scheduler in {place.source} is not one of ours; pass it as scheduler=")
    return SCHEDULERS[config["_class_name"]].from_config(config)


def load_model(place: Place, dtype: Any, **options: Any) -> Any:
    if place.source != SYNTHETIC:
        return Yue2ForCausalLM.from_pretrained(place.source, dtype=dtype, **place.hub, **options)
    logger.warning("The model's weights are synthetic: the result is noise, not music.")
    dtype = torch.bfloat16 if dtype in (None, "auto") else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    device = options.get("device_map") if options.get("device_map") not in (None, "auto") else "cpu"
    return synthetic_model(dtype=dtype, attn_implementation=options.get("attn_implementation")).to(device)


def load_components(
    source: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    vae_revision: str | None = None,
    dtype: Any = None,
    torch_dtype: Any = None,
    device_map: Any = None,
    **options: Any,
) -> dict[str, Any]:
    """The small parts come first, so that their faults show before the long download."""
    known = (*PARTS, *ACCESS_OPTIONS, *MODEL_OPTIONS, *IGNORED_OPTIONS, "dtype", "device_map", "revision")
    check_keys("from_pretrained()", options, (*known, "vae_revision"))
    access = {name: options[name] for name in ACCESS_OPTIONS if name in options}
    for_model = {name: options[name] for name in MODEL_OPTIONS if options.get(name) is not None}
    model, tokenizer, scheduler, vae = (options.get(part) for part in PARTS)
    with explained(os.fspath(source), "--model"):
        places = locate(source, revision, access)
    if tokenizer is None:
        tokenizer = load_tokenizer(source, revision, **access, **for_model)
    if scheduler is None:
        scheduler = load_scheduler(places.get("scheduler"))
    if vae is None or isinstance(vae, str | os.PathLike):
        vae = load_vae(vae or places.get("vae", DEFAULT_VAE), vae_revision, **access)
    if model is None:
        with explained(os.fspath(source), "--model"):
            model = load_model(places["model"], dtype or torch_dtype, device_map=device_map, **for_model)
    if device_map is not None:
        vae.to(execution_device(model))
    return {"model": model, "tokenizer": tokenizer, "scheduler": scheduler, "vae": vae}


def save_components(parts: dict[str, Any], folder: Path, overwrite: bool, options: dict[str, Any]) -> None:
    """Written aside and then moved in, which also makes it safe to save over the files that are loaded."""
    check_keys("save_pretrained()", options, ("max_shard_size", "safe_serialization"))
    if int8_paths(parts["model"]):
        raise ValueError("8-bit weights cannot be saved: save the pipeline first, and call enable_int8() after loading")
    check_writable(folder)
    if any(os.path.lexists(folder / name) for name in (*PARTS, INDEX)):
        if not (folder / INDEX).is_file():
            raise FileExistsError(f"{folder} holds other files and is not a saved pipeline; choose another path")
        if not overwrite:
            raise occupied(folder)
    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix=".yue2-saving-", dir=folder))
    try:
        sharding = {name: value for name, value in options.items() if name == "max_shard_size"}
        for name in PARTS:
            parts[name].save_pretrained(staging / name, **sharding if name in ("model", "vae") else {})
        index = {"_class_name": "Yue2Pipeline", "_format_version": FORMAT_VERSION}
        classes = {name: ["yue2_hf", type(parts[name]).__name__] for name in PARTS}
        (staging / INDEX).write_bytes(json_bytes(index | classes))
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    for name in (*PARTS, INDEX):
        if os.path.lexists(folder / name):
            (folder / name).rename(staging / f"old-{name}")
        (staging / name).rename(folder / name)
    shutil.rmtree(staging, ignore_errors=True)
