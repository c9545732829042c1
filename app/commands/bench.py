"""Time the tuned and the plain path side by side, on full-size synthetic weights made in memory."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ...common.checks import check_integer
from ...common.files import read_text
from ...loaders.sources import DEFAULT_MODEL
from ..bench.workloads import WORKLOADS
from ..options import DTYPES, add_device, pick_device


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workload",
        choices=sorted(WORKLOADS),
        help="216 s or 2 s of audio (default: song on a GPU, else clip)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--size", choices=("full", "tiny"), default="full", help="tiny only tries the command")
    parser.add_argument("--dtype", choices=DTYPES, default="bfloat16")
    parser.add_argument("--fast", action="store_true", help="also time fast mode")
    parser.add_argument("--songs", type=int, metavar="N", help="also time a queue of N songs of mixed lengths")
    parser.add_argument("--score", type=Path, metavar="FILE", help="also time drafting, with this score forced")
    parser.add_argument("--model", help="with --score: whose vocabulary to use (default: the release's)")
    add_device(parser)


def table(report: dict[str, Any]) -> str:
    tuned, plain = report["tuned"], report["plain"]
    columns = {"tuned": tuned, "tuned cold": tuned["cold"], "plain": plain, "plain cold": plain["cold"]}
    columns |= {"fast": report["fast"]} if "fast" in report else {}
    columns |= {"H100 floor": report["floor"]} if "floor" in report else {}
    keys = (
        "abc_s",
        "semantic_s",
        "acoustic_s",
        "vae_s",
        "total_s",
        "peak_gib",
        "times_floor",
        "first_audio_s",
        "songs_per_hour",
    )
    lines = [
        f"{report['workload']} on {report['device']}, {report['dtype']}, {report['size']} synthetic weights",
        f"{'':14}" + "".join(f"{name:>12}" for name in columns),
    ]
    for key in filter(tuned.__contains__, keys):
        cells = (f"{run[key]:12.2f}" if key in run else " " * 12 for run in columns.values())
        lines.append(f"{key:14}{''.join(cells)}".rstrip())
    if "drafting" in report:
        lines.append("drafting: {tokens} tokens, {tokens_per_pass:.2f} a pass".format(**report["drafting"]))
        if "drafted_s" in report["drafting"]:
            lines[-1] += "; {drafted_s:.2f} s, against {undrafted_s:.2f} s".format(**report["drafting"])
    paths = ", ".join(f"{stage} {path}" for stage, path in tuned["execution"].items())
    return "\n".join([*lines, f"tuned is {report['speedup']:.2f} times as fast ({paths})"])


def run(args: Namespace) -> None:
    device = pick_device(args.device)
    if args.songs is not None:
        check_integer("--songs", args.songs, 1, 1000)
    text = args.score and read_text(args.score)
    from ...loaders.pretrained import load_tokenizer
    from ..bench.timing import compare

    score = load_tokenizer(args.model or DEFAULT_MODEL).text_ids(text) if text else None
    workload = args.workload or ("song" if device.type == "cuda" else "clip")
    report = compare(workload, args.size, args.dtype, device, args.fast, args.songs, score)
    print(json.dumps(report, indent=2) if args.json else table(report))
