"""The settings that a model's generation config gives to the requests of commands, batches, server and studio."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import RequestError
from ..song.arguments import with_defaults
from ..song.request import Request
from .options import Settings

if TYPE_CHECKING:
    from transformers import GenerationConfig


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


def with_model_defaults(request: Request, fields: Mapping[str, Any], settings: Settings) -> Request:
    """`request`, made from `fields`, with the defaults of the model in `settings`. No weights are read."""
    from ..loaders.pretrained import load_generation_config

    if Path(settings.source).is_file():  # A single file holds weights alone.
        return request
    config = load_generation_config(settings.source, settings.revision, local_files_only=settings.offline)
    return with_defaults(request, fields, request_defaults(config))
