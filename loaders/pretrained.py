"""Finds and loads the pipeline's four parts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

import diffusers
import torch
from diffusers import PipelineQuantizationConfig, SchedulerMixin
from transformers import GenerationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import scheduling_yue2
from ..common.checks import check_keys
from ..common.errors import RequestError, logger
from ..common.files import read_json
from ..common.hub import ACCESS_OPTIONS, HubOptions, Place
from ..engine.backends import default_dtype
from ..engine.offload import execution_device
from ..modeling.checkpoint import name_saved_cots, read_generation_config
from ..modeling_vae import Yue2Vae
from ..modeling_yue2 import Yue2ForCausalLM
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from .sources import DEFAULT_VAE, SYNTHETIC, is_on_hub
from .synthetic.models import synthetic_model, synthetic_tokenizer, synthetic_vae

# Version 2 has the code, and an index that diffusers can follow. The parts are stored as in version 1.
FORMAT_VERSION = 2
INDEX = "model_index.json"
DIFFUSERS_INDEX = {"_class_name": ["remote/entry", "Yue2Pipeline"], "remote": ["entry", "Source"]}
PARTS = ("model", "tokenizer", "scheduler", "vae")
PIPELINE_OPTIONS = ("tokenizer", "scheduler", "vae", "vae_revision", "dtype", "backend", "fast")
MODEL_OPTIONS = ("attn_implementation", "device_map", "max_memory", "offload_folder", "quantization_config")
POINTER_OPTIONS = ("weights_repo", "weights_revision")
# diffusers passes these itself. Loading always spares memory and reads safetensors.
ALWAYS_ON = ("low_cpu_mem_usage", "use_safetensors")

Source = str | os.PathLike[str]
Dtype = torch.dtype | str | None


class Components(TypedDict):
    model: Yue2ForCausalLM
    tokenizer: Yue2Tokenizer
    scheduler: SchedulerMixin
    vae: Yue2Vae


@contextmanager
def explain_load_error(source: str, flag: str) -> Iterator[None]:
    """Add to an error in finding files how to do without them. `flag` is the command line's for `source`."""
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot load {source}: {' '.join(str(error).split())}. To use files you have, give their folder "
            f"({flag} FOLDER); {flag} {SYNTHETIC} runs offline on made-up weights, and makes noise"
        ) from error


def refuse_unused(reason: str, **options: object) -> None:
    """Raise for the first of `options` that was given, since it could not take effect."""
    for name, value in options.items():
        if value is not None:
            raise RequestError(f"{name}={value!r:.60} cannot be used: {reason}")


def check_parts(model: object, vae: object) -> None:
    """Refuse what is not our transformer and our VAE. One class can have several module names, so not by class."""
    for name, part, wanted, ours in (("model", model, "yue2", Yue2ForCausalLM), ("vae", vae, "yue2_vae", Yue2Vae)):
        config = getattr(part, "config", None)
        found = getattr(config, "model_type", type(part).__name__)
        if found != wanted:
            raise RequestError(f"{name} must be a {wanted!r} model, not {found!r}")
        if type(config).__module__.startswith("transformers."):
            raise RequestError(
                f"{name} is transformers' own {type(part).__name__}, from its native port of YuE2, which lacks this "
                f"pipeline's methods; load it with yue2_hf.{ours.__name__}, or with trust_remote_code=True"
            )
        if not hasattr(part, "set_backend"):
            raise RequestError(
                f"{name} is a {type(part).__name__} from other code, the authors' or an older release's; "
                f"load its folder with yue2_hf.{ours.__name__}"
            )


def find_place(source: Source, revision: str | None, access: HubOptions) -> Place:
    name, path = os.fspath(source), Path(source).expanduser()
    if source == SYNTHETIC:
        return Place(SYNTHETIC, {})
    if path.is_file():
        raise RequestError(
            f"{name} is a file; give the folder that holds config.json and model.safetensors, "
            "or load ComfyUI's file or a GGUF with from_single_file()"
        )
    if path.is_dir():
        return Place.of(path.resolve(), access)
    if not isinstance(source, str) or name.count("/") != 1 or name.startswith((".", "/", "~")):
        raise FileNotFoundError("there is no such folder")
    return Place.of(name, access | {"revision": revision})


def is_saved_pipeline(place: Place) -> bool:
    """A clone and an export have an index too, for diffusers, but no format version and no subfolder for the model."""
    if (path := place.find(INDEX)) is None:
        return False
    index = read_json(path)
    if index.get("_class_name") not in ("Yue2Pipeline", DIFFUSERS_INDEX["_class_name"]):
        raise RequestError(f"{place.source} holds a {index.get('_class_name')}, not a Yue2Pipeline")
    if "remote" in index and "_format_version" not in index:
        return False
    if index.get("_format_version") not in range(1, FORMAT_VERSION + 1):
        raise RequestError(f"{place.source} has format version {index.get('_format_version')}: update yue2-hf")
    return True


def find_own_vae(place: Place) -> Place | None:
    """The VAE that an export keeps beside its model."""
    return place.inside("vae") if place.find("vae/config.json") else None


def locate(
    source: Source,
    revision: str | None,
    access: HubOptions,
    weights_repo: Source | None = None,
    weights_revision: str | None = None,
) -> dict[str, Place]:
    """Where each part is. A plain model has no scheduler, and a VAE only if it was exported with one."""
    place = find_place(source, revision, access)
    if weights_repo is not None:
        return locate(weights_repo, weights_revision, access)
    if place.source == SYNTHETIC:
        return dict.fromkeys(("model", "tokenizer", "vae"), place)
    if is_saved_pipeline(place):
        return {part: place.inside(part) for part in PARTS}
    if Path(place.source, "YuE2-3B").is_dir():  # As the official package saves a pipeline.
        places = dict.fromkeys(("model", "tokenizer"), place.inside("YuE2-3B"))
        vae = place.inside("YuE2-Vae") if Path(place.source, "YuE2-Vae").is_dir() else None
    else:
        weights = place.weights(revision=weights_revision)
        # The model follows config.json's pointer by itself, and takes the generation config beside it.
        places = {"model": weights if weights_revision else place, "tokenizer": weights}
        vae = find_own_vae(place) or find_own_vae(weights)
    return places if vae is None else places | {"vae": vae}


def load_tokenizer(source: Source | Place, revision: str | None = None, **access: object) -> Yue2Tokenizer:
    with explain_load_error(source.source if isinstance(source, Place) else os.fspath(source), "--model"):
        place = source if isinstance(source, Place) else locate(source, revision, access)["tokenizer"]
        if place.source == SYNTHETIC:
            return synthetic_tokenizer()
        return Yue2Tokenizer.from_pretrained(place.source, **place.hub)


def load_generation_config(source: Source, revision: str | None = None, **access: object) -> GenerationConfig:
    """The `generation_config` that the model will have, without its weights."""
    with explain_load_error(os.fspath(source), "--model"):
        place, name = locate(source, revision, access)["model"], "generation_config.json"
        path = place.source != SYNTHETIC and (place.find(name) or place.weights().find(name))
    return read_generation_config(path) if path else GenerationConfig()


def load_trained_cots(source: Source, revision: str | None = None, **access: object) -> dict[str, list[str]]:
    """What `list_trained_cots` will say of the model, without its weights."""
    with explain_load_error(os.fspath(source), "--model"):
        place = locate(source, revision, access)["model"]
        path = place.source != SYNTHETIC and place.weights().find("config.json")
    return name_saved_cots(read_json(path).get("trained_cots")) if path else {}


def load_scheduler(place: Place | None) -> SchedulerMixin:
    if place is None:
        return scheduling_yue2.FlowMatchMidpointScheduler()
    config = read_json(path) if (path := place.find("scheduler_config.json")) else {}
    name = str(config.get("_class_name"))
    kind = getattr(scheduling_yue2, name, None) or getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, SchedulerMixin)):
        raise RequestError(f"the scheduler in {place.source} is neither ours nor diffusers'; pass it as scheduler=")
    return kind.from_config(config)  # type: ignore[attr-defined]


def resolve_quantization(config: object) -> object:
    """transformers' quantization config for the transformer, which may come inside diffusers' config for a pipeline."""
    if isinstance(config, PipelineQuantizationConfig):
        if others := set(config.quant_mapping or config.components_to_quantize or ()) - {"model"}:
            raise RequestError(f"quantization_config names {min(others)!r}, but only 'model' can be quantized")
        return config._resolve_quant_config(is_diffusers=False, module_name="model")
    if config is None or isinstance(config, QuantizationConfigMixin | dict):
        return config
    raise RequestError(
        f"quantization_config must be one of transformers' or a PipelineQuantizationConfig, not {type(config).__name__}"
    )


def load_model(place: Place, dtype: Dtype, **options: object) -> Yue2ForCausalLM:
    if place.source != SYNTHETIC:
        return Yue2ForCausalLM.from_pretrained(place.source, dtype=dtype, **place.hub, **options)
    logger.warning("The model's weights are synthetic: the result is noise, not music.")
    dtype = "bfloat16" if dtype is None or dtype == "auto" else dtype
    model = synthetic_model(dtype=getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    if options:
        model = Yue2ForCausalLM.from_pretrained(
            None, config=model.config, state_dict=model.state_dict(), dtype=dtype, **options
        )
        model.name_or_path = model.config.name_or_path = SYNTHETIC
    return model


def pick_dtype(device: torch.device, name: str | None = None) -> torch.dtype:
    """The dtype `name`, or else the device's default one, or float32 if the device cannot compute in that."""
    dtype = default_dtype(device) if name is None else getattr(torch, name)
    with suppress(RuntimeError, TypeError):
        ones = torch.ones(8, 8, dtype=dtype, device=device)
        if float((ones @ ones).softmax(-1).sum()) == 8:
            return dtype
    if name is not None:
        raise RequestError(f"{device} cannot compute in {name}; use --dtype float32")
    logger.info(f"{device} cannot compute in {dtype}, so float32 is used.")
    return torch.float32


def suit_dtype_to_device(model: Yue2ForCausalLM, device: torch.device | None = None) -> None:
    """For a user who named no dtype: leave bfloat16 on a device that only emulates it, such as a T4, or lacks it."""
    device = device or execution_device(model)
    convertible = not getattr(model, "is_quantized", False) and not any(one.is_meta for one in model.parameters())
    if convertible and device.type != "meta" and model.dtype == torch.bfloat16 != (dtype := pick_dtype(device)):
        logger.info(f"bfloat16 does not suit {device}, so the model runs in {dtype}. Pass dtype= to choose.")
        model.to(dtype)


def split_options(where: str, options: dict[str, Any], *own: str) -> tuple[HubOptions, dict[str, Any]]:
    """Check a loader's options, and return those for the Hub and those for the transformer."""
    check_keys(where, options, (*own, *PIPELINE_OPTIONS, *ACCESS_OPTIONS, *MODEL_OPTIONS))
    options = options | {"quantization_config": resolve_quantization(options.get("quantization_config"))}
    access = {name: options[name] for name in ACCESS_OPTIONS if name in options}
    return access, {name: options[name] for name in MODEL_OPTIONS if options.get(name) is not None}


def load_components(source: Source, **options: Any) -> Components:
    """The parts for `Yue2Pipeline.from_pretrained`. The small ones load first, so that their faults show early."""
    own = ("model", "revision", *POINTER_OPTIONS, *ALWAYS_ON, "trust_remote_code")
    access, for_model = split_options("from_pretrained()", options, *own)
    model, tokenizer, scheduler, vae = (options.get(part) for part in PARTS)
    revision, dtype = options.get("revision"), options.get("dtype")
    refuse_unused("it is always on", **{name: False for name in ALWAYS_ON if options.get(name) is False})
    if not is_on_hub(source):
        refuse_unused(f"{source} is not on the Hub", revision=revision)
    if model is not None:
        refuse_unused("the model is already loaded", dtype=dtype, **for_model)
    with explain_load_error(os.fspath(source), "--model"):
        places = locate(source, revision, access, *map(options.get, POINTER_OPTIONS))

    if tokenizer is None:
        tokenizer = load_tokenizer(places["tokenizer"])
    if scheduler is None:
        scheduler = load_scheduler(places.get("scheduler"))
    vae = resolve_vae(places.get("vae", DEFAULT_VAE) if vae is None else vae, options.get("vae_revision"), access)
    if model is None:
        with explain_load_error(os.fspath(source), "--model"):
            model = load_model(places["model"], dtype, **for_model)
    return Components(model=model, tokenizer=tokenizer, scheduler=scheduler, vae=vae)


def resolve_vae(vae: Yue2Vae | Source | Place, revision: str | None, access: HubOptions) -> Yue2Vae:
    """The `vae` argument of the loaders, which is a loaded VAE or says where one is."""
    if not is_on_hub(vae):
        refuse_unused("the VAE is not named by a Hub id", vae_revision=revision)
    if not isinstance(vae, str | os.PathLike | Place):
        return vae
    with explain_load_error(vae.source if isinstance(vae, Place) else os.fspath(vae), "--vae"):
        place = vae if isinstance(vae, Place) else find_place(vae, revision, access)
        if place.source == SYNTHETIC:
            logger.warning("The VAE's weights are synthetic: the result is noise, not music.")
            return synthetic_vae()
        return Yue2Vae.from_pretrained(place.source, **place.hub)
