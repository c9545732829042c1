"""Trains a LoRA on songs, a step at a time, in a way that can be stopped and taken up again."""

import hashlib
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ..common.checks import check_integer, check_keys, check_number
from ..common.errors import RequestError
from ..common.extras import require
from ..loaders.lora.peft_layers import write_peft_folder
from ..modeling_yue2 import Yue2ForCausalLM
from ..protocol_yue2 import check_seed
from ..song.song import Song
from .records import weights_record
from .training import make_training_examples

PROJECTIONS = r"model\.layers\.\d+\.{}(self_attn|mlp)\.\w+_proj"
PREFIXES = {"both": "(nar_)?", "tokens": "", "acoustic": "nar_"}
ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
MAX_RANK = 1024


@dataclass(frozen=True)
class Recipe:
    """With the songs and the model, all that decides what a step does."""

    path: str
    rank: int
    learning_rate: float
    seed: int

    def __post_init__(self) -> None:
        check_keys("--path", [self.path], PREFIXES)
        check_integer("--rank", self.rank, 1, MAX_RANK)
        check_number("--learning-rate", self.learning_rate, 0, 1, above=True)
        check_seed(self.seed)


@dataclass(frozen=True)
class TrainingSet:
    examples: list[dict[str, Tensor]]
    songs: int
    cots: list[str]
    digest: str

    @classmethod
    def load(cls, sources: Iterable[Path], path: str) -> "TrainingSet":
        """Copies of one take count once, whatever they are called, and the order of `sources` does not matter."""
        takes, cots = {}, set()
        for source in sources:
            song = Song.load(source)
            try:
                examples = make_training_examples(song, path)
            except RequestError as error:
                raise RequestError(f"{source}: {error}") from error
            data = b"".join(tensor.numpy().tobytes() for example in examples for tensor in example.values())
            takes[hashlib.sha256(data).hexdigest()] = examples
            cots.add(song.sung_request.cot)
        order = sorted(takes)
        digest = hashlib.sha256("".join(order).encode()).hexdigest()
        return cls([example for take in order for example in takes[take]], len(takes), sorted(cots), digest)


class LoraTrainer:
    """Adds LoRA layers to `model`, and trains them.

    Each step draws from the seed and its own number alone, so the weights and the optimizer are all of the state.
    """

    def __init__(self, model: Yue2ForCausalLM, data: TrainingSet, recipe: Recipe) -> None:
        peft = require("peft", "lora")
        self.data, self.recipe, self.base = data, recipe, weights_record(model)["model"]
        targets = PROJECTIONS.format(PREFIXES[recipe.path])
        self.settings = {"r": recipe.rank, "lora_alpha": recipe.rank, "target_modules": targets}
        # The method has a new name in later versions of transformers.
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        with torch.random.fork_rng(devices=[]):  # PEFT draws the first weights on the CPU.
            torch.default_generator.manual_seed(recipe.seed)
            self.model = peft.get_peft_model(model, peft.LoraConfig(**self.settings)).train()
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(self.weights.values(), recipe.learning_rate)
        self.done = 0

    def _draw_batch(self) -> dict[str, Tensor]:
        epoch, place = divmod(self.done, count := len(self.data.examples))
        order = random.Random(f"{self.recipe.seed} epoch {epoch}").sample(range(count), count)
        batch = self.data.examples[order[place]]
        if "latents" in batch:
            seed = random.Random(f"{self.recipe.seed} step {self.done}").getrandbits(32)
            generator = torch.Generator().manual_seed(seed)
            noise = torch.randn(batch["latents"].shape, generator=generator)
            batch = batch | {"noise": noise, "time": torch.rand(1, generator=generator)}
        return {name: tensor.to(self.model.device) for name, tensor in batch.items()}

    def step(self) -> float:
        """Learn from one example, and return its loss."""
        loss = self.model(**self._draw_batch()).loss
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0).isfinite():
            raise FloatingPointError(
                f"the gradient of step {self.done + 1} is not finite; lower --learning-rate, or use --dtype float32"
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.done += 1
        return loss.item()

    def state_dict(self) -> dict[str, Tensor]:
        tensors = {name: weight.detach() for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            tensors |= {f"{name}.{key}": value for key, value in self.optimizer.state.get(weight, {}).items()}
        return tensors | {"done": torch.tensor(self.done)}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        state = {}
        for index, (name, weight) in enumerate(self.weights.items()):
            weight.detach().copy_(tensors[name])
            if f"{name}.step" in tensors:  # A weight that no loss reaches has no state.
                state[index] = {key: tensors[f"{name}.{key}"].clone() for key in ADAM_STATE}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.done = int(tensors["done"])

    def save_adapter(self, folder: Path, metadata: dict[str, str]) -> None:
        """As PEFT would, but without its model card and with the base's name alone, since both would hold a path."""
        tensors = {name.replace(".default.", "."): weight.detach() for name, weight in self.weights.items()}
        notes = {"intended_cot": ", ".join(self.data.cots), "base_fingerprint": self.base["fingerprint"]}
        settings = self.settings | {"base_model_name_or_path": self.base["name"]}
        write_peft_folder(folder, settings, tensors, notes | metadata, overwrite=True)
