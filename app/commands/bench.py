"""Time a song on full-size synthetic weights made in memory."""

import json
from argparse import ArgumentParser, Namespace
from itertools import compress
from pathlib import Path
from typing import Any

from ...common.checks import check_integer
from ...common.errors import RequestError
from ...common.files import read_text
from ...loaders.sources import DEFAULT_MODEL
from ..bench.workloads import WORKLOADS
from ..options import DTYPES, add_device, pick_device

SIDES = ("tuned", "plain", "fast")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workload", choices=sorted(WORKLOADS), help="216 s or 2 s (default: song on a GPU, else clip)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the command")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--plain", action="store_true", help="also time the plain backend, which is slow")
    parser.add_argument("--fast", action="store_true", help="also time fast mode")
    parser.add_argument("--songs", type=int, metavar="N", help="also time a queue of N songs of mixed lengths")
    parser.add_argument("--score", type=Path, metavar="FILE", help="also time drafting, with this score forced")
    parser.add_argument("--model", help="with --score: whose vocabulary to use (default: the release's)")
    add_device(parser)


def format_table(report: dict[str, Any]) -> str:
    tuned = report["tuned"]
    columns: dict[str, dict[str, float]] = {}
    for side in filter(report.__contains__, SIDES):
        columns |= {side: report[side], f"{side} cold": report[side]["cold"]}
    columns |= {"H100 floor": report["floor"]} if "floor" in report else {}
    lines = [
        f"{report['workload']} on {report['device']}, {report['dtype']}, {report['size']} synthetic weights",
        f"{'':14}" + "".join(f"{name:>12}" for name in columns),
    ]
    for key in (key for key, value in tuned.items() if isinstance(value, float)):
        cells = (f"{run[key]:12.2f}" if key in run else " " * 12 for run in columns.values())
        lines.append(f"{key:14}{''.join(cells)}".rstrip())
    if "drafting" in report:
        lines.append("drafting: {tokens} tokens, {tokens_per_pass:.2f} a pass".format(**report["drafting"]))
        if "drafted_s" in report["drafting"]:
            lines[-1] += "; {drafted_s:.2f} s, against {undrafted_s:.2f} s".format(**report["drafting"])
    lines.append("tuned ran on: " + ", ".join(f"{stage} {backend}" for stage, backend in tuned["execution"].items()))
    if "speedup" in report:
        lines.append(f"tuned is {report['speedup']:.2f} times as fast as plain")
    return "\n".join(lines)


def run(args: Namespace) -> None:
    device = pick_device(args.device)
    if args.songs is not None:
        check_integer("--songs", args.songs, 1, 1000)
    if args.model and not args.score:
        raise RequestError("--model goes with --score; the weights are always synthetic")
    text = args.score and read_text(args.score)
    from ...loaders.pretrained import load_tokenizer
    from ..bench.timing import run_benchmark

    score = load_tokenizer(args.model or DEFAULT_MODEL).text_ids(text) if text else []
    workload = args.workload or ("song" if device.type == "cuda" else "clip")
    sides = list(compress(SIDES, (True, args.plain, args.fast)))
    report = run_benchmark(workload, args.size, args.dtype, device, sides, args.songs, score)
    print(json.dumps(report, indent=2) if args.json else format_table(report))
