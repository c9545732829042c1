"""The flags that choose weights and a device, which several commands share."""

from argparse import ArgumentParser, Namespace
from typing import Any

from ..loaders.sources import DEFAULT_MODEL, DEFAULT_VAE, SYNTHETIC

DTYPES = ("bfloat16", "float32", "float16")


def add_device(parser: Any) -> None:
    parser.add_argument("--device", default="auto", help="cuda, cuda:1, mps or cpu (default: the best there is)")


def add_vae_options(parser: Any) -> None:
    parser.add_argument("--vae", help=f"a Hub id, a folder or '{SYNTHETIC}' (default: {DEFAULT_VAE})")
    parser.add_argument("--vae-revision", metavar="REV", help="a branch, tag or commit of the VAE")
    parser.add_argument("--offline", action="store_true", help="use only files that are already downloaded")
    add_device(parser)


def add_model_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("weights")
    group.add_argument(
        "--model", help=f"a Hub id, a folder, or '{SYNTHETIC}' for made-up weights (default: {DEFAULT_MODEL})"
    )
    group.add_argument("--revision", metavar="REV", help="a branch, tag or commit of the model")
    add_vae_options(group)
    group.add_argument("--dtype", choices=DTYPES, help="of the transformer (default: bfloat16)")
    group.add_argument("--plain", action="store_true", help="run every stage on its untuned path")


def pick_device(name: str) -> Any:
    import torch

    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.zeros(1, device=name.lower()).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {name!r}: {str(error).splitlines()[0][:120]}") from error


def load_pipeline(args: Namespace, requests: Any = ()) -> Any:
    """The pipeline that the flags ask for. `requests` that cannot fit are refused before the weights load."""
    device = pick_device(args.device)
    from ..loaders.pretrained import load_tokenizer
    from ..pipeline_yue2 import Yue2Pipeline
    from ..protocol_yue2 import CONTEXT
    from ..workflows.stages import token_budget

    source = args.model or DEFAULT_MODEL
    tokenizer = load_tokenizer(source, args.revision, local_files_only=args.offline)
    for request in requests:
        token_budget(tokenizer, request, CONTEXT)
    pipe = Yue2Pipeline.from_pretrained(
        source,
        tokenizer=tokenizer,
        vae=args.vae,
        revision=args.revision,
        vae_revision=args.vae_revision,
        dtype=args.dtype or "bfloat16",
        device_map=device,
        local_files_only=args.offline,
    )
    pipe.tuned = not args.plain
    pipe.set_progress_bar_config(disable=None)  # Only on a terminal.
    return pipe
