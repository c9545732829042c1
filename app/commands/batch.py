"""Make a song for each row of a file, on one device or on a Ray cluster."""

from argparse import ArgumentParser, Namespace
from itertools import chain
from pathlib import Path

from tqdm import tqdm

from ...common.errors import RequestError, collect_warnings, logger
from ..batch.output import SUMMARY, open_output
from ..batch.rows import read_rows
from ..options import Settings, add_model_options, read_flags
from ..recording_flags import add_recording_flags, make_recording_reader


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "requests", type=Path, metavar="REQUESTS", help="JSON lines, a JSON array or CSV; each row has an id"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="gets a folder for each song")
    parser.add_argument("--overwrite", action="store_true", help="remake songs whose row or weights have changed")
    parser.add_argument("--steps", type=int, metavar="N", help="flow steps of every song (default: 32)")
    parser.add_argument("--verbatim", action="store_true", help="do just what the official code does, for every row")
    parser.add_argument("--slots", type=int, metavar="N", help="rows decoded together (default: by the free memory)")
    add_model_options(parser)
    add_recording_flags(parser)
    group = parser.add_argument_group("several GPUs or machines")
    group.add_argument("--ray", nargs="?", const="", metavar="ADDRESS", help="run on Ray (default: on this machine)")
    group.add_argument("--workers", type=int, metavar="N", help="with --ray (default: one for each GPU)")


def run(args: Namespace) -> None:
    with collect_warnings():  # They come again below. A pipe can be read only once, so its rows are not counted.
        total = sum(1 for _ in read_rows(args.requests)) if args.requests.is_file() else None
    rows = read_rows(args.requests)
    if (first := next(rows, None)) is None:
        raise RequestError(f"{args.requests} has no requests")
    from ..batch.run import BatchRun
    from ..batch.worker import BatchSettings

    batch = read_flags(BatchSettings, args, pipeline=read_flags(Settings, args))
    with (
        open_output(args.output, args.overwrite) as output,
        tqdm(total=total, desc="Songs", unit="song", disable=None) as bar,
    ):
        try:
            BatchRun(batch, output, bar, make_recording_reader(args)).finish(chain([first], rows), total)
        except BaseException as error:
            if output.counts["made"]:
                error.add_note(f"The finished songs are in {args.output}: run the same command to go on")
            raise
        output.write_summary()
    made, kept, failed = output.counts.values()
    logger.info(f"{made} made, {kept} already done, {failed} failed.")
    print(args.output)
    if failed:
        raise RequestError(f"{failed} of {made + kept + failed} rows failed; see {args.output / SUMMARY}")
