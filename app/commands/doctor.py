"""Show the device, its memory and which fast paths work; --report tries them all, and --verify checks the weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ...common.backends import AUTO, NUMBA
from ...common.errors import RequestError
from ...common.files import check_file_target, write_bytes
from ..bench.report import report_page, run_trials
from ..machine import machine_facts
from ..options import add_model_options, pick_device, safe_dtype

if TYPE_CHECKING:
    import torch

REPORT_SIZE = "full"
# A report makes its own weights and tries every path, so these would mean nothing to it.
NOT_FOR_REPORTS = (
    "verify",
    "model",
    "revision",
    "vae",
    "vae_revision",
    "tile_frames",
    "plain",
    "fast",
    "lora",
    "offload",
    "int8",
)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--verify",
        action="store_true",
        help="check the weights' hashes and outputs (downloads them; needs 16 GiB of memory)",
    )
    parser.add_argument(
        "--report",
        type=Path,
        metavar="FILE",
        help="time every path against the plain one at full size, and write a page for a bug report (no download)",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the report if it exists")
    add_model_options(parser)


def working_paths(device: "torch.device", dtype: "torch.dtype", backend: str) -> dict[str, str]:
    """The fast paths are run, on small synthetic weights, and compared with the plain ones."""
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


def write_report(args: Namespace) -> None:
    given = [name for name in NOT_FOR_REPORTS if getattr(args, name)]
    if given or args.backend != AUTO:
        flag = (given or ["backend"])[0].replace("_", "-")
        raise RequestError(f"--report tries every path on synthetic weights, so --{flag} cannot go with it")
    check_file_target(args.report, args.overwrite)
    device = pick_device(args.device)
    dtype = safe_dtype(args.dtype, device)
    facts = machine_facts(device) | {"dtype": dtype}
    trials = run_trials(str(device), dtype, REPORT_SIZE)
    write_bytes(args.report, report_page(facts, trials).encode(), args.overwrite)
    print(args.report)
    if failed := [trial.path for trial in trials if trial.failure]:
        raise RequestError(f"{' and '.join(failed)} failed; {args.report} says how")


def run(args: Namespace) -> None:
    if args.report is not None:
        write_report(args)
        return
    if args.overwrite:
        raise RequestError("--overwrite goes with --report")
    import torch

    device = pick_device(args.device)
    dtype = getattr(torch, safe_dtype(args.dtype, device))
    for name, value in (machine_facts(device) | working_paths(device, dtype, args.backend)).items():
        print(f"{name:14} {value}", flush=True)
    if not args.verify:
        return
    from .verify import verify

    failures = 0
    for name, fault in verify(args, device):
        print(f"{'FAILED' if fault else 'ok':14} {name}{f': {fault}' if fault else ''}", flush=True)
        failures += bool(fault)
    if failures:
        raise RequestError(f"{failures} checks failed: these are not the released weights, or they are damaged")
