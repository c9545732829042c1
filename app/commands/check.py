"""Report a request's token budget and warnings, or tidy its lyrics, without loading the model."""

from argparse import ArgumentParser, Namespace

from ...common.errors import RequestError, warn
from ...loaders.sources import DEFAULT_MODEL
from ...lyrics.tidying import check_lyrics
from ...protocol_yue2 import CONTEXT, FRAMES_PER_SECOND
from ...song.arguments import make_request
from ..model_defaults import with_model_defaults
from ..options import Settings, read_flags
from ..recording_flags import make_recording_reader
from .request_flags import add_request_flags, read_fields


def add_arguments(parser: ArgumentParser) -> None:
    add_request_flags(parser, tidy_help="print only the lyrics, cleaned up")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="whose vocabulary to count with; only that is fetched")
    parser.add_argument("--revision", metavar="REV", help="a branch, tag or commit of the model")
    parser.add_argument("--offline", action="store_true", help="use only files that are already downloaded")


def check_only_lyrics(lyrics: str, are_tidied: bool) -> None:
    """Without a style there is no prompt to count."""
    if are_tidied:
        print(lyrics, end="")
        return
    messages = check_lyrics(lyrics)
    for message in messages:
        warn(f"{message[0].upper()}{message[1:]}.")
    print("Add --tidy to print the lyrics tidied." if messages else "The lyrics need no tidying.")


def run(args: Namespace) -> None:
    fields = read_fields(args)
    if set(fields) == {"lyrics"}:
        check_only_lyrics(fields["lyrics"], args.tidy)
        return
    if "style" not in fields:
        raise RequestError("a song needs a request file or --style")
    reader = make_recording_reader(args)
    request = make_request(fields := reader.read_fields(fields))
    reader.refuse_if_unused()
    if args.tidy:
        print(fields["lyrics"], end="")
        return

    from ...loaders.pretrained import load_tokenizer
    from ...workflows.prompts import length_warnings, token_budget

    request = with_model_defaults(request, fields, read_flags(Settings, args))
    budget = token_budget(load_tokenizer(args.model, args.revision, local_files_only=args.offline), request, CONTEXT)
    for message in length_warnings(request, request.abc, budget.prompt, CONTEXT):
        warn(message)
    print(f"prompt  {budget.prompt} tokens of {CONTEXT}; {CONTEXT - budget.prompt} remain")
    if request.needs_score:
        print(f"score   up to {budget.score} tokens")
    print(f"music   up to {budget.music} tokens, or {budget.music / FRAMES_PER_SECOND:.0f} s")
