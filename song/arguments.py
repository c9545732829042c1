"""Turns the pipeline's arguments, each one value or a list, into requests."""

import secrets
from collections.abc import Callable
from typing import Any

from ..common.checks import check_integer, check_keys
from ..common.errors import warn
from ..protocol_yue2 import MUSIC
from .request import NO_LYRICS, STEERING_FIELDS, Request
from .steering import request_warnings, steered, with_scores_as_text

MAX_SONGS = 10_000
ARGUMENTS = (
    *("prompt", "lyrics", "cot", "abc", "seed", "guidance_scale", "num_inference_steps"),
    *("abc_sampling", "semantic_sampling", "seamless", "title"),
    *STEERING_FIELDS,
)
RENAMED = {"prompt": "style", "guidance_scale": "cfg_scale"}


def random_seed() -> int:
    """32 bits, since torch's CPU generator ignores the rest."""
    return secrets.randbits(32)


def make_request(fields: dict[str, Any], draw_seed: Callable[[], int] = random_seed) -> Request:
    """A request from `Request`'s fields as users give them: None means the default, and a score may be a path."""
    given = with_scores_as_text({name: value for name, value in fields.items() if value is not None})
    if "seed" not in given:
        given["seed"] = draw_seed()
    implied = "instrumental" not in given
    request = Request(**{"style": None, "lyrics": NO_LYRICS, "instrumental": "lyrics" not in given, **given})
    if "lyrics" not in given and not request.instrumental:
        raise ValueError("a song that is not instrumental needs lyrics")
    if request.instrumental and not implied and request.cot == "off":
        raise ValueError("instrumental works through the score, and cot='off' writes none")
    request = steered(request, implied)
    for warning in request_warnings(request):
        warn(f"{warning[0].upper()}{warning[1:]}.")
    if request.semantic_sampling.min_tokens > MUSIC.defaults.min_tokens:
        warn(
            "Raising semantic_sampling min_tokens is reported to add a silent tail, not music: "
            "a song's length is set by its score."
        )
    return request


def requests_from(arguments: dict[str, Any], takes: Any, draw_seed: Callable[[], int]) -> list[Request]:
    """`takes` requests for each prompt, with consecutive seeds."""
    check_keys("the pipeline's arguments", arguments, ARGUMENTS)
    sizes = {name: len(value) for name, value in arguments.items() if isinstance(value, list | tuple)}
    if len(set(sizes.values())) > 1 or 0 in sizes.values():
        raise ValueError(f"the lists of a batch must be equally long and not empty, not {sizes}")
    rows = max(sizes.values(), default=1)
    takes = check_integer("num_waveforms_per_prompt", takes, 1, MAX_SONGS)
    check_integer("the number of songs in one call", rows * takes, 1, MAX_SONGS)
    requests = []
    for row in range(rows):
        fields = {RENAMED.get(name, name): one[row] if name in sizes else one for name, one in arguments.items()}
        requests += make_request(fields, draw_seed).takes(takes)
    return requests
