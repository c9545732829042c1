"""The settings that a model and its adapters give to the requests of commands, batches, server and studio."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import RequestError
from ..song.arguments import with_defaults
from ..song.request import Request
from .lora_flag import check_loras
from .options import Settings

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel


def request_defaults(config: "GenerationConfig") -> dict[str, Any]:
    """The `defaults` for `make_request`. They are checked now, or a bad one would be blamed on every request."""
    from ..engine.generate_options import changed_options, configured_request

    options = changed_options(config)
    try:
        defaults = configured_request(options)
        with_defaults(Request("", ""), {}, defaults)
    except RequestError as error:
        raise RequestError(f"the model's generation config is wrong: {error}") from error
    return defaults


def read_model_defaults(model: "PreTrainedModel") -> dict[str, Any]:
    """The `defaults` for `make_request` of a loaded model, with its adapters'."""
    from ..modeling.checkpoint import list_trained_cots

    return request_defaults(model.generation_config) | {"trained_cots": list_trained_cots(model)}


def with_model_defaults(request: Request, fields: Mapping[str, Any], settings: Settings) -> Request:
    """`request`, made from `fields`, with the defaults of the model in `settings`. Its weights are not read."""
    from ..loaders.pretrained import load_generation_config, load_trained_cots

    source, revision, offline = settings.source, settings.revision, settings.offline
    defaults, trained = {}, check_loras(settings.lora, source, offline)
    if not Path(source).is_file():  # A single file holds weights alone.
        defaults = request_defaults(load_generation_config(source, revision, local_files_only=offline))
        trained |= load_trained_cots(source, revision, local_files_only=offline)
    return with_defaults(request, fields, defaults | {"trained_cots": trained})
