"""The settings that a model's generation config gives to the requests of commands, batches, server and studio."""

import logging
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.errors import RequestError
from ..loaders.sources import DEFAULT_MODEL
from ..song.arguments import with_defaults
from ..song.request import Request

if TYPE_CHECKING:
    from transformers import GenerationConfig

logger = logging.getLogger("yue2_hf")


def request_defaults(config: "GenerationConfig") -> dict[str, Any]:
    """The `defaults` for `make_request`. They are checked now, or a bad one would be blamed on every request."""
    from ..engine.generate_options import REQUEST_OPTIONS, changed_options, configured_request

    options = changed_options(config)
    # transformers copies `use_cache` from the model's config, so it is nobody's choice.
    for name in sorted(options.keys() - {*REQUEST_OPTIONS, "use_cache"}):
        logger.warning(f"{name} in the model's generation config has no effect: it is not a setting of a song.")
    try:
        defaults = configured_request(options)
        with_defaults(Request("", ""), {}, defaults)
    except (TypeError, ValueError) as error:
        raise RequestError(f"the model's generation config is wrong: {error}") from error
    return defaults


def with_model_defaults(request: Request, fields: Mapping[str, Any], args: Namespace) -> Request:
    """`request`, made from `fields`, with the settings that the model named in `args` gives. No weights are read."""
    from ..loaders.pretrained import load_generation_config

    source = args.model or DEFAULT_MODEL
    if Path(source).is_file():  # A single file holds weights alone.
        return request
    config = load_generation_config(source, args.revision, local_files_only=args.offline)
    return with_defaults(request, fields, request_defaults(config))
