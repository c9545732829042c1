"""Train a LoRA on songs that you have made."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...common.checks import check_integer
from ...common.errors import RequestError, blame_input, logger
from ...common.extras import require
from ...common.files import atomic_file, check_overwrite, check_writable, hold_lock, parse_json
from ...loaders.sources import DEFAULT_MODEL, SYNTHETIC
from ..options import DTYPES, Settings, add_device, pick_device, read_flags, resolve_device

if TYPE_CHECKING:
    from ...workflows.lora_training import LoraTrainer

# A safetensors file. With that suffix, it would be taken for the adapter.
CHECKPOINT, LOCK = "training.checkpoint", ".yue2-train.lock"
FORMAT_VERSION = 1
MAX_STEPS = 10**8

Run = dict[str, Any]  # What a resumed run must share with the first, under the names that an error gives them.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("songs", type=Path, nargs="+", metavar="SONG", help="song folders, or audio files that have their takes")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="a new folder for the PEFT adapter")
    add("--resume", action="store_true", help="go on from the checkpoint in the output")
    add("--overwrite", action="store_true", help="start anew, and replace the adapter in the output")
    add("--path", choices=("both", "tokens", "acoustic"), default="both", help="which half of the model learns")
    add("--rank", type=int, default=16, metavar="N", help="(default: 16)")
    add("--steps", type=int, default=500, metavar="N", help="of one song each (default: 500)")
    add("--learning-rate", type=float, default=1e-4, metavar="RATE", help="(default: 1e-4)")
    add("--seed", type=int, default=0, help="(default: 0)")
    add("--checkpoint-every", type=int, default=25, metavar="N", help="steps (default: 25)")
    add("--model", type=expanduser, help=f"a Hub id, a folder, a file or '{SYNTHETIC}' (default: {DEFAULT_MODEL})")
    add("--revision", metavar="REV", help="a branch, tag or commit of the model")
    add("--offline", action="store_true", help="use only files that are already downloaded")
    add("--dtype", choices=DTYPES, default="bfloat16", help="of the frozen weights (default: bfloat16)")
    add_device(parser)


def read_run(path: Path) -> Run:
    """The record in a checkpoint, or in an adapter that this command has finished."""
    from safetensors import safe_open

    with blame_input(f"{path} is damaged; --overwrite starts anew"), safe_open(path, framework="pt") as file:
        text = (file.metadata() or {}).get("training")
    if text is None:
        raise RequestError(f"{path} is not from yue2-hf train, so there is nothing to resume")
    record = parse_json(text, path)
    if not isinstance(record, dict) or record.get("format_version") != FORMAT_VERSION:
        raise RequestError(f"{path} needs a newer yue2-hf")
    return record


def check_same_run(folder: Path, earlier: Run, run: Run) -> None:
    for name, value in run.items():
        if earlier.get(name) != value:
            setting = f"--{name.replace('_', '-')} {earlier.get(name)}"
            what = f"other {name}" if name in ("songs", "weights") else setting
            raise RequestError(f"{folder} was trained with {what}; resume it with the same, or choose another output")


def find_earlier_run(folder: Path, resume: bool, overwrite: bool) -> Path | None:
    """The checkpoint or the finished adapter to resume. Raises if training would replace something unasked."""
    from ...loaders.lora.files import CONFIG, WEIGHTS

    names = {entry.name for entry in folder.iterdir() if not entry.name.startswith(".")}
    saved = next((folder / name for name in (CHECKPOINT, WEIGHTS) if name in names), None)
    if saved is not None and resume:
        return saved
    if CHECKPOINT in names and not overwrite:
        raise FileExistsError(f"{folder} holds an unfinished run; add --resume or --overwrite")
    if names:
        check_overwrite(folder, overwrite, None if names & {CHECKPOINT, CONFIG} else "an adapter's folder")
    return None


def take_steps(trainer: "LoraTrainer", steps: int, every: int, checkpoint: Path, run: Run) -> None:
    from safetensors.torch import save_file

    try:
        while trainer.done < steps:
            if trainer.done % every == 0:
                with atomic_file(checkpoint, overwrite=True) as temporary:
                    save_file(trainer.state_dict(), temporary, {"training": json.dumps(run)})
            loss = trainer.step()
            logger.info(f"step {trainer.done}: loss {loss:.4f}")
    except BaseException as error:
        if checkpoint.exists() and not isinstance(error, FloatingPointError):
            error.add_note(f"The last checkpoint is in {checkpoint.parent}: add --resume to go on")
        raise


def train(args: Namespace) -> None:
    from safetensors.torch import load_file

    from ...loaders.pretrained import pick_dtype
    from ...loaders.single_file import load_model_alone
    from ...workflows.lora_training import LoraTrainer, Recipe, TrainingSet

    folder, recipe, checkpoint = args.output, read_flags(Recipe, args), args.output / CHECKPOINT
    saved = find_earlier_run(folder, args.resume, args.overwrite)
    data = TrainingSet.load(args.songs, recipe.path)
    logger.info(f"Songs: {data.songs}, without copies of a take.")
    run = {"format_version": FORMAT_VERSION, **asdict(recipe), "dtype": args.dtype, "songs": data.digest}
    earlier = None if saved is None else read_run(saved)
    if earlier is not None:
        check_same_run(folder, earlier, run if saved == checkpoint else run | {"steps": args.steps})

    settings = resolve_device(read_flags(Settings, args))
    device = pick_device(settings.device)
    dtype = pick_dtype(device, settings.dtype)
    model = load_model_alone(settings.source, dtype, settings.revision, settings.offline, device_map=device)
    trainer = LoraTrainer(model, data, recipe)
    run["weights"] = trainer.base["fingerprint"]
    if earlier is not None:
        check_same_run(folder, earlier, run)
        if saved != checkpoint:
            return  # It is finished.
        with blame_input(f"{checkpoint} is damaged; --overwrite starts anew"):
            trainer.load_state_dict(load_file(checkpoint))
        if trainer.done > args.steps:
            raise RequestError(f"{folder} has had {trainer.done} steps, which is more than --steps {args.steps}")
    for leftover in folder.glob(f".{'[0-9a-f]' * 12}.partial"):  # Of a write that was killed.
        leftover.unlink()
    take_steps(trainer, args.steps, args.checkpoint_every, checkpoint, run)
    trainer.save_adapter(folder, {"training": json.dumps(run | {"steps": args.steps})})
    checkpoint.unlink()


def run(args: Namespace) -> None:
    check_integer("--steps", args.steps, 1, MAX_STEPS)
    check_integer("--checkpoint-every", args.checkpoint_every, 1, MAX_STEPS)
    if args.resume and args.overwrite:
        raise RequestError("--resume goes on and --overwrite starts anew: give one of them")
    require("peft", "lora")
    check_writable(args.output)
    with hold_lock(args.output / LOCK, f"another run is training into {args.output}"):
        train(args)
    print(args.output)
