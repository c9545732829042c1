"""Show the device, its memory and which backends work; --report tries them all, and --verify checks the weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.backends import AUTO, NUMBA
from ...common.errors import RequestError
from ...common.files import check_file_target, write_bytes
from ..bench.report import format_report, run_trials
from ..machine import describe_machine
from ..options import WEIGHT_FLAGS, Settings, add_model_options, pick_device, read_flags

if TYPE_CHECKING:
    import torch

REPORT_SIZE = "full"


def add_arguments(parser: ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--verify", action="store_true", help="download and check the weights (needs 16 GiB of memory)")
    mode.add_argument("--report", type=Path, metavar="FILE", help="time every backend, for a bug report")
    parser.add_argument("--overwrite", action="store_true", help="replace the report if it exists")
    add_model_options(parser)


def probe_backends(device: "torch.device", dtype: "torch.dtype", backend: str) -> dict[str, str]:
    """The fast backends are run, on small synthetic weights, and compared with the plain ones."""
    import torch

    from ...engine.cpu.matmul import widens
    from ...engine.cpu.support import WIDTH_STEP
    from ...engine.token_engine import TokenEngine
    from ...loaders.synthetic.models import synthetic_model, synthetic_vae
    from ...protocol_yue2 import EOD

    # The CPU's kernels do not take the usual small model's widths.
    widths = {"head_dim": WIDTH_STEP, "intermediate_size": WIDTH_STEP} if device.type == "cpu" else {}
    model, vae = synthetic_model("tiny", dtype, device, **widths), synthetic_vae(device=device)
    model.set_backend(backend)
    vae.set_backend(backend)
    with torch.no_grad():
        acoustic = model.acoustic_prefix([EOD], 1).backend
    products = "widened in blocks" if widens(device, dtype) else "torch's own"
    return {
        "products": f"{dtype}, {'compiled by Numba' if acoustic == NUMBA else products}",
        "token loop": TokenEngine(model, 1).backend,
        "acoustic path": acoustic,
        "VAE": vae.decode_backend(),
    }


def write_report(path: Path, overwrite: bool, settings: Settings) -> None:
    settings.allow_only("--report tries every backend on synthetic weights")
    check_file_target(path, overwrite)
    from ...loaders.pretrained import pick_dtype

    device = pick_device(settings.device)
    dtype = str(pick_dtype(device, settings.dtype)).removeprefix("torch.")
    facts = describe_machine(device) | {"dtype": dtype}
    trials = run_trials(str(device), dtype, REPORT_SIZE)
    write_bytes(path, format_report(facts, trials).encode(), overwrite)
    print(path)
    if failed := [trial.backend for trial in trials if trial.failure]:
        raise RequestError(f"{' and '.join(failed)} failed; {path} says how")


def run(args: Namespace) -> None:
    settings = read_flags(Settings, args)
    if args.report is not None:
        write_report(args.report, args.overwrite, settings)
        return
    if args.overwrite:
        raise RequestError("--overwrite goes with --report")
    settings.allow_only("doctor makes no song, and only --verify reads weights", "backend", *WEIGHT_FLAGS * args.verify)
    from ...loaders.pretrained import pick_dtype

    device = pick_device(settings.device)
    dtype = pick_dtype(device, settings.dtype)
    for name, value in (describe_machine(device) | probe_backends(device, dtype, settings.backend or AUTO)).items():
        print(f"{name:14} {value}", flush=True)
    if not args.verify:
        return
    from .verify import verify

    failures = 0
    for name, fault in verify(settings, device):
        print(f"{'FAILED' if fault else 'ok':14} {name}{f': {fault}' if fault else ''}", flush=True)
        failures += bool(fault)
    if failures:
        raise RequestError(f"{failures} checks failed: these are not the released weights, or they are damaged")
