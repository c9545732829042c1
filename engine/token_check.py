"""The first-use check of a token backend: its logits against the model's layers, its draws against the processors.

A compiler makes other binaries for other numbers of rows, and a kernel takes other branches for a long song. So on a
GPU the check runs each size of batch and each phase, with one long row in each.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..protocol_yue2 import EOD, MUSIC, SCORE, Phase
from .backends import DRAFT_TOKENS, can_slice
from .batch_state import BatchState, Hooks
from .drafting import Guesser
from .model_runner import ModelRunner
from .offload import execution_device
from .protocols import Model
from .selfcheck import Float32Products, require_close
from .sequence import TokenSequence

LONG_PROMPT, SHORT_PROMPT = 1100, 5
# The first step runs the kernels directly, and the second replays their graph.
STEPS = 2
# One more than a tensor core's block of rows.
MANY_ROWS = 17
HEAD_BLOCK = 16384
# The layers that the logits are compared with keep their keys and values whole.
INT8_CACHE_ERROR = 0.03


def count_checked_rows(device: torch.device, rows: int) -> int:
    """The largest batch that the check runs for an engine of `rows` rows."""
    return MANY_ROWS if device.type != "cpu" and rows > 2 else 2


def first_layers(model: Model, count: int) -> Model:
    """A model that shares the weights of the first layers. Later ones run the same kernels, and add only rounding."""
    shallow: PreTrainedModel = copy.copy(model)
    body: PreTrainedModel = copy.copy(model.model)
    shallow._modules, body._modules = dict(model._modules), dict(body._modules)
    shallow.model, body.layers = body, body.layers[:count]
    shallow.config = body.config = copy.copy(model.config)
    shallow.config.num_hidden_layers = len(body.layers)
    body.__dict__.pop("forward", None)  # accelerate's hook is bound to the whole model.
    return shallow


def sample_sequence(phase: Phase, length: int, seed: int, guided: bool = False) -> TokenSequence:
    generator = torch.Generator("cpu").manual_seed(seed)
    # With offload, a step can be fed only a token of its own phase.
    ids = torch.randint(phase.tokens.start, phase.tokens.stop, (length,), generator=generator, device="cpu").tolist()
    sequence = TokenSequence(phase, [EOD, *ids], replace(phase.defaults, min_tokens=STEPS, max_tokens=STEPS), seed)
    return replace(sequence, negative_prompt=[EOD, ids[0]], guidance=1.5) if guided else sequence


class EveryThirdToken:
    """A constraint whose choices change at every step."""

    def list_choices(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> list[Sequence[int]]:
        return [SCORE.tokens[(len(tokens) + at) % 3 :: 3] for at in range(len(draft) + 1)]


def check_token_backend(model: Model, backend: str, rows: int = MANY_ROWS) -> None:
    """Raise if `backend` gives other results than the plain backend, in batches of up to `rows` rows."""
    runner = ModelRunner(first_layers(model, 2), rows, backend)
    on_gpu = execution_device(model).type != "cpu"
    length = min(LONG_PROMPT, model.config.max_position_embeddings // 2) if on_gpu else SHORT_PROMPT
    check_batch(runner, [sample_sequence(MUSIC, length, 0, guided=True)])
    if on_gpu:
        check_batch(runner, [sample_sequence(MUSIC, length, 1)])
    if on_gpu or runner.backend.sums_ignore_rows:
        score = replace(sample_sequence(SCORE, length, 2), constraint=EveryThirdToken())
        logits = check_batch(runner, [score])
        if runner.backend.sums_ignore_rows:
            check_drafting(runner, score, logits)
    for size in (size for size in (8, MANY_ROWS) if size <= rows):
        short = [sample_sequence((MUSIC, SCORE)[row % 2], SHORT_PROMPT, row) for row in range(size - 1)]
        check_batch(runner, [*short, sample_sequence(MUSIC, length, size)])


def check_batch(runner: ModelRunner, sequences: list[TokenSequence]) -> Tensor:
    """Run the sequences together, and return their logits, [rows, steps, vocabulary]."""
    rows = sum(len(sequence.prompts) for sequence in sequences)
    twins = [replace(sequence, tokens=[]) for sequence in sequences]
    reference = BatchState.for_model(runner.model, rows)
    for sequence, twin in zip(sequences, twins, strict=True):
        runner.add(sequence)
        reference.add(twin)
    steps = []
    while runner.state.slots:
        runner.step(Hooks(), most_steps=1)
        steps.append(runner.logits[:rows].clone())
        reference.prepare_draw()
        reference.draw(steps[-1], torch.zeros_like(runner.tokens[:rows]), Hooks())
        reference.collect()
    if [sequence.tokens for sequence in sequences] != [twin.tokens for twin in twins]:
        raise ArithmeticError("it draws other tokens than the logits processors")

    logits = torch.stack(steps, dim=1)
    fed = [
        (sequence.phase, prompt + sequence.tokens[: len(steps) - 1])
        for sequence in sequences
        for prompt in sequence.prompts
    ]
    for phase, length in {(phase, len(ids)) for phase, ids in fed}:
        alike = [row for row, (its_phase, ids) in enumerate(fed) if (its_phase, len(ids)) == (phase, length)]
        check_logits(runner, logits[alike], [fed[row][1] for row in alike], phase)
    return logits


def check_drafting(runner: ModelRunner, undrafted: TokenSequence, logits: Tensor) -> None:
    """A drafted pass must give the very bits of the steps that it replaces."""
    draft = (undrafted.tokens + list(range(DRAFT_TOKENS)))[: runner.backend.draft_tokens]

    class KnownDraft(Guesser):
        def guess(self, tokens: object) -> list[int]:
            return draft

    runner.add(sequence := replace(undrafted, tokens=[], outcome=None, error=None))
    runner.step(Hooks(), guesser=KnownDraft)
    assert runner.drafter is not None
    drafted, columns = runner.drafter.logits[None], slice(SCORE.columns.start, SCORE.columns.stop)
    if undrafted.error is None and (
        sequence.tokens != undrafted.tokens or not torch.equal(drafted[:, :STEPS, columns], logits[:, :, columns])
    ):
        raise ArithmeticError("drafting changes its logits")
    check_logits(runner, drafted, [sequence.prompt + draft], SCORE)


def check_logits(runner: ModelRunner, logits: Tensor, prompts: list[list[int]], phase: Phase) -> None:
    """`logits`, [rows, steps, vocabulary], belong to the last positions of `prompts`, which have one length."""
    model, intended = runner.model, 0 if runner.cache.scales is None else INT8_CACHE_ERROR
    body, head, columns = model.model, model.lm_head, slice(phase.columns.start, phase.columns.stop)

    def run_plain(dtype: torch.dtype) -> Tensor:
        hidden = body.embed_tokens(torch.tensor(prompts, device=logits.device)).to(dtype)
        hidden = body(inputs_embeds=hidden, use_cache=False).last_hidden_state[:, -logits.shape[1] :]
        if not can_slice(head):
            return head(hidden)[..., columns].to(logits.device)
        # A block at a time, since the whole head in float32 would take more memory than a small card has.
        return torch.cat([F.linear(hidden, block.to(hidden)) for block in head.weight[columns].split(HEAD_BLOCK)], -1)

    def run_in_float32() -> Tensor:
        with Float32Products():
            return run_plain(torch.float32)

    require_close(logits[..., columns], run_plain(model.dtype), model.dtype, run_in_float32, intended)
