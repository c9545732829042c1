"""Time the tuned and the plain path side by side, on full-size synthetic weights made in memory."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from .options import DTYPES, add_device, pick_device
from .workloads import WORKLOADS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workload",
        choices=sorted(WORKLOADS),
        help="216 s or 2 s of audio (default: song on a GPU, else clip)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the command")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    add_device(parser)


def table(report: dict[str, Any]) -> str:
    tuned, plain = report["tuned"], report["plain"]
    columns = {"tuned": tuned, "tuned cold": tuned["cold"], "plain": plain, "plain cold": plain["cold"]}
    columns |= {"H100 floor": report["floor"]} if "floor" in report else {}
    keys = ("abc_s", "semantic_s", "acoustic_s", "vae_s", "total_s", "peak_gib", "times_floor", "first_audio_s")
    lines = [
        f"{report['workload']} on {report['device']}, {report['dtype']}, {report['size']} synthetic weights",
        f"{'':14}" + "".join(f"{name:>12}" for name in columns),
    ]
    for key in filter(tuned.__contains__, keys):
        cells = (f"{run[key]:12.2f}" if key in run else " " * 12 for run in columns.values())
        lines.append(f"{key:14}{''.join(cells)}".rstrip())
    paths = ", ".join(f"{stage} {path}" for stage, path in tuned["execution"].items())
    return "\n".join([*lines, f"tuned is {report['speedup']:.2f} times as fast ({paths})"])


def run(args: Namespace) -> None:
    device = pick_device(args.device)
    from .timing import compare

    report = compare(args.workload or ("song" if device.type == "cuda" else "clip"), args.size, args.dtype, device)
    print(json.dumps(report, indent=2) if args.json else table(report))
