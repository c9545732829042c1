"""Show the device, its memory and which backends work; --report tries them all, and --verify checks the weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ...common.backends import AUTO
from ...common.errors import RequestError
from ...common.files import check_file_target, write_bytes
from ..bench.report import format_report, run_trials
from ..options import WEIGHT_FLAGS, Settings, add_model_options, pick_device, read_flags

REPORT_SIZE = "full"


def add_arguments(parser: ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--verify", action="store_true", help="download and check the weights (needs 16 GiB of memory)")
    mode.add_argument("--report", type=Path, metavar="FILE", help="time every backend, for a bug report")
    parser.add_argument("--overwrite", action="store_true", help="replace the report if it exists")
    add_model_options(parser)


def write_report(path: Path, overwrite: bool, facts: dict[str, str], device: str, dtype: str) -> None:
    trials = run_trials(device, dtype, REPORT_SIZE)
    write_bytes(path, format_report(facts | {"dtype": dtype}, trials).encode(), overwrite)
    print(path)
    if failed := [trial.backend for trial in trials if trial.failure]:
        raise RequestError(f"{' and '.join(failed)} failed; {path} says how")


def run(args: Namespace) -> None:
    settings = read_flags(Settings, args)
    if args.report is not None:
        settings.allow_only("--report tries every backend on synthetic weights")
        check_file_target(args.report, args.overwrite)
    elif args.overwrite:
        raise RequestError("--overwrite goes with --report")
    settings.allow_only("doctor makes no song, and only --verify reads weights", "backend", *WEIGHT_FLAGS * args.verify)
    from ...loaders.pretrained import pick_dtype
    from ..machine import describe_machine, probe_backends
    from .verify import verify

    device = pick_device(settings.device)
    dtype, facts = pick_dtype(device, settings.dtype), describe_machine(device)
    if args.report is not None:
        write_report(args.report, args.overwrite, facts, str(device), str(dtype).removeprefix("torch."))
        return
    for name, value in (facts | probe_backends(device, dtype, settings.backend or AUTO)).items():
        print(f"{name:14} {value}", flush=True)
    failures = 0
    for name, fault in verify(settings, device) if args.verify else ():
        print(f"{'FAILED' if fault else 'ok':14} {name}{f': {fault}' if fault else ''}", flush=True)
        failures += bool(fault)
    if failures:
        raise RequestError(f"{failures} checks failed: these are not the released weights, or they are damaged")
