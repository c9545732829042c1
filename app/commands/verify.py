"""Checks weights against the release's hashes, and against outputs recorded from the official code."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import torch

from ...common.errors import RequestError
from ...common.hub import Place
from ...engine.token_engine import free_memory
from ...loaders.pretrained import explain_load_error, find_place, load_model, locate
from ...loaders.sources import DEFAULT_MODEL, DEFAULT_VAE, SYNTHETIC
from ...modeling_yue2 import Yue2ForCausalLM
from ...protocol_yue2 import MUSIC, SCORE, acoustic_prefix
from ..options import Settings

# What is checked, and what is wrong with it, if anything.
Check = tuple[str, str | None]
# The files that we load. The release's code and licence texts have no say in a song.
USED_FILES = ("config.json", "qwen.tiktoken", "model.safetensors")
FLOAT32_BYTES = 15 * 2**30


def read_record(name: str) -> Any:
    return json.loads((resources.files("yue2_hf.app") / "release" / name).read_bytes())


def check_files(place: Place, releases: list[dict[str, Any]]) -> Iterator[Check]:
    """Each file must be that of one of `releases`; one that has no record of the file cannot object."""
    matching = releases
    for name in reversed(USED_FILES):
        if not (records := [release["files"][name] for release in matching if name in release["files"]]):
            continue
        label, path = f"{place.source}: {name}", place.find(name)
        if path is None:
            yield label, "missing"
        elif (size := path.stat().st_size) not in [record["bytes"] for record in records]:
            yield label, f"{size:,} bytes, not {records[0]['bytes']:,}"
        else:
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            same = [release for release in matching if release["files"].get(name, {}).get("sha256") == digest]
            matching = same or matching
            yield label, None if same else f"its sha256 {digest[:12]}... is not the release's"


def _check_near(name: str, found: torch.Tensor, expected: float | Sequence[float], atol: float) -> Check:
    error = float((found.cpu() - torch.tensor(expected)).abs().max())
    return name, None if error <= atol else f"off by {error:.3g}, where {atol} is allowed"


@torch.no_grad()
def check_outputs(model: Yue2ForCausalLM, expected: dict[str, Any]) -> Iterator[Check]:
    prompt, last, flow = expected["music_prompt"], expected["last_logits"], expected["velocity"]
    ids = torch.tensor([prompt], device=model.device)
    logits = model(ids, logits_to_keep=1).logits[0, -1]
    top_ids, top_values = zip(*last["top3"], strict=True)
    best = logits.topk(3).indices.tolist()
    yield "the three likeliest tokens", None if best == list(top_ids) else f"{best}, not {list(top_ids)}"
    yield _check_near("their logits", logits[list(top_ids)], top_values, last["top3_atol"])
    for name, tokens in (("text", SCORE.tokens), ("codec", MUSIC.tokens)):
        mean = logits[tokens.start : tokens.stop].mean()
        yield _check_near(f"the mean {name} logit", mean, last[f"{name}_mean"], last["mean_atol"])

    frames = len(flow["codes"])
    state = 0.5 * torch.sin(0.21 * torch.arange(1, frames + 1)[:, None] + 0.13 * torch.arange(64))
    prefix = model.acoustic_prefix(acoustic_prefix(prompt, flow["codes"]), frames)
    for case in flow["cases"]:
        found = model.velocity(state.to(model.device), case["raw_time"], prefix)
        name = f"velocity at {case['raw_time']}"
        moments, extremes = torch.stack([found.mean(), found.std()]), torch.stack(found.aminmax())
        yield _check_near(f"{name}, mean and deviation", moments, [case["mean"], case["std"]], flow["mean_std_atol"])
        yield _check_near(f"{name}, extremes", extremes, [case["min"], case["max"]], flow["min_max_atol"])
        yield _check_near(f"{name}, first values", found[0, :4], case["first4"], flow["first4_atol"])

    greedy = expected["greedy"]
    options = {"semantic_sampling": greedy["semantic_sampling"], "guidance_scale": 1.0}
    output = model.generate(ids, **options, return_dict_in_generate=True)
    assert not isinstance(output, torch.Tensor) and output.codes is not None
    codes = output.codes[0]
    parting = next((at for at, pair in enumerate(zip(codes, greedy["codes"], strict=True)) if len(set(pair)) > 1), None)
    yield f"{len(codes)} greedy codec tokens", None if parting is None else f"they differ from token {parting} on"


def verify(settings: Settings, device: torch.device) -> Iterator[Check]:
    source, access = settings.source, {"local_files_only": settings.offline}
    if SYNTHETIC in (source, settings.vae):
        raise RequestError("--verify checks the released weights, which synthetic ones are not")
    releases = read_record("files.json")
    with explain_load_error(source, "--model"):
        places = locate(source, settings.revision, access)
        yield from (checks := list(check_files(places["model"], [releases.pop(DEFAULT_MODEL)])))
    with explain_load_error(settings.vae or DEFAULT_VAE, "--vae"):
        own = None if settings.vae else places.get("vae")
        yield from check_files(
            own or find_place(settings.vae or DEFAULT_VAE, settings.vae_revision, access), [*releases.values()]
        )
    if not any(fault for _, fault in checks):
        # The outputs were recorded in float32, which a small card cannot hold.
        device = device if free_memory(device) > FLOAT32_BYTES else torch.device("cpu")
        model = load_model(places["model"], torch.float32, device_map=device)
        yield from check_outputs(model, read_record("real_weights.json"))
