"""Train a LoRA on saved song folders: python examples/train_lora.py SONG [SONG ...] -o my-lora"""

import argparse
from pathlib import Path

import peft
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from yue2_hf import RequestError, Song, Yue2Pipeline, make_training_examples

PROJECTIONS = r"model\.layers\.\d+\.{}(self_attn|mlp)\.\w+_proj"
PATHS = {"both": "(nar_)?", "tokens": "", "acoustic": "nar_"}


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
    if min(args.rank, args.steps, args.learning_rate) <= 0:
        parser.error("--rank, --steps and --learning-rate must be above 0")
    if args.output.is_file() or any(args.output.glob("*")):
        parser.error(f"{args.output} already exists; choose another path")
    try:
        examples = [one for folder in args.songs for one in make_training_examples(Song.load(folder), args.path)]
        args.output.mkdir(parents=True, exist_ok=True)  # Before training, in case it cannot be made.
        model = Yue2Pipeline.from_pretrained(args.model, dtype=args.dtype).model
    except (OSError, RequestError) as error:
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
