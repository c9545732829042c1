"""Train a LoRA on saved song folders: python examples/train_lora.py SONG [SONG ...] -o my-lora"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from yue2_hf import Song, Yue2Pipeline
from yue2_hf.common.extras import require
from yue2_hf.common.files import check_writable
from yue2_hf.protocol_yue2 import acoustic_prefix, chunk_ranges

PROJECTIONS = r"model\.layers\.\d+\.{}(self_attn|mlp)\.\w+_proj"
PATHS = {"both": "(nar_)?", "tokens": "", "acoustic": "nar_"}


def examples_of(folder: Path, path: str) -> list[dict[str, torch.Tensor]]:
    """Batches of one. A song too long for the acoustic stage is cut as that stage cuts it."""
    song = Song.load(folder)
    if song.latents is None:
        raise ValueError(f"{folder} has no latents; finish it with yue2-hf generate --resume")
    prompt, examples = song.prompt_ids, []
    chunks = chunk_ranges(len(song.codes), len(prompt))
    whole = acoustic_prefix(prompt, song.codes)
    if path != "acoustic":
        labels = torch.tensor([whole])
        labels[:, : len(prompt)] = -100
        if "semantic" in song.truncated:
            labels[:, -1] = -100  # The song was cut off, so this is no place to learn to end.
        examples.append({"input_ids": torch.tensor([whole]), "labels": labels})
    if path != "tokens":
        for frames in (slice(chunk.start, chunk.stop) for chunk in chunks):
            ids = torch.tensor([acoustic_prefix(prompt, song.codes[frames])])
            examples.append({"input_ids": ids, "latents": torch.tensor(song.latents[frames])[None]})
    # One pass gives both losses when they read the same ids.
    return [examples[0] | examples[1]] if path == "both" and len(chunks) == 1 else examples


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("songs", type=Path, nargs="+", help="song folders with codes and latents")
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new folder for the PEFT adapter")
    parser.add_argument("--model", default="m-a-p/YuE2-3B")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--path", choices=PATHS, default="both", help="which half of the model learns")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(words)
    try:
        if min(args.rank, args.steps, args.learning_rate) <= 0:
            raise ValueError("--rank, --steps and --learning-rate must be above 0")
        if args.output.exists():
            raise ValueError(f"{args.output} already exists; choose another path")
        check_writable(args.output)
        peft = require("peft", "lora")
        examples = [example for folder in args.songs for example in examples_of(folder, args.path)]
        model = Yue2Pipeline.from_pretrained(args.model, dtype=args.dtype).model
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))

    accelerator = Accelerator()
    set_seed(args.seed, device_specific=True)
    # The method has a new name in later versions of transformers.
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
    targets = PROJECTIONS.format(PATHS[args.path])
    model = peft.get_peft_model(model, peft.LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=targets))
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], args.learning_rate)
    loader = torch.utils.data.DataLoader(examples, shuffle=True, collate_fn=lambda batch: batch[0])
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)

    batches = (batch for _ in range(args.steps) for batch in loader)
    for step, batch in zip(range(1, args.steps + 1), batches, strict=False):
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step}: loss {loss.item():.4f}")
    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(args.output, save_embedding_layers=False)


if __name__ == "__main__":
    main()
