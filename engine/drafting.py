"""Lossless drafting of the score: guess the next tokens from its own repeats, and check them in one pass.

Position i is drawn with the i-th row of noise and the history that the draft implies, and a draft is accepted only as
far as those draws agree with it. So the score is the undrafted one, on kernels whose sums ignore the number of rows.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..protocol_yue2 import MAX_PENALTY_WINDOW, SCORE
from .backends import DRAFT_TOKENS, Backend
from .batch_state import BatchState, Hooks
from .protocols import Model
from .sequence import TokenSequence

LONGEST_MATCH = 12


class Guesser:
    """Proposes what followed the latest of the longest earlier matches of the score's end."""

    def __init__(self) -> None:
        self.followers: dict[tuple[int, ...], int] = {}
        self.indexed = 1

    def guess(self, tokens: Sequence[int]) -> list[int]:
        for end in range(self.indexed, len(tokens)):
            for length in range(1, min(LONGEST_MATCH, end) + 1):
                self.followers[tuple(tokens[end - length : end])] = end
        self.indexed = max(self.indexed, len(tokens))
        for length in range(min(LONGEST_MATCH, len(tokens)), 0, -1):
            if (start := self.followers.get(tuple(tokens[-length:]))) is not None:
                # A match that runs into the end is a loop, and goes round again.
                return (list(tokens[start : start + DRAFT_TOKENS]) * DRAFT_TOKENS)[:DRAFT_TOKENS]
        return []

    def take_draws(self, tokens: Sequence[int], draws: list[int]) -> list[int]:
        """What the pass drew after `tokens`. The benchmark overrides this to force a real score."""
        return draws


class Runner(Protocol):
    """What a drafter needs of the `ModelRunner` that owns it."""

    model: Model
    backend: Backend
    device: torch.device
    state: BatchState
    tokens: Tensor
    logits: Tensor

    def run_captured(self, key: Hashable, step: Callable[[], None]) -> None: ...
    def run_fused(self, tokens: Tensor, slots: Tensor, positions: Tensor, logits: Tensor) -> None: ...
    def draw(self, state: BatchState, logits: Tensor, tokens: Tensor, hooks: Hooks) -> None: ...


class Drafter:
    """Serves a runner while its only sequence is a score. Its buffers stay, as graphs hold their addresses."""

    def __init__(self, runner: Runner) -> None:
        rows, device = runner.backend.draft_tokens + 1, runner.device
        self.state = BatchState.for_model(runner.model, rows)
        self.logits = runner.logits.new_zeros(rows, runner.logits.shape[1])
        # For each row of the pass: its token, cache row and position, its count, and its recent tokens.
        self.inputs = torch.zeros(4 + MAX_PENALTY_WINDOW, rows, dtype=torch.long, device=device)
        self.draws = torch.zeros(rows, dtype=torch.long, device=device)
        self.sequence: TokenSequence | None = None
        self.guesser = Guesser()

    def step(self, runner: Runner, sequence: TokenSequence, guesser: type[Guesser]) -> None:
        """Run one pass, which gives the sequence one token more than were guessed right."""
        if sequence is not self.sequence:
            self.sequence, self.guesser = sequence, guesser()
            self.state.fill_with(sequence)
        (row,) = runner.state.slots[sequence].rows
        draft = (self.guesser.guess(sequence.tokens) + [0] * DRAFT_TOKENS)[: runner.backend.draft_tokens]
        count, history = len(sequence.tokens), sequence.recent_tokens + draft
        columns = [
            [token, row, len(sequence.prompt) - 1 + count + at, count + at, *history[at : at + MAX_PENALTY_WINDOW]]
            for at, token in enumerate([(sequence.tokens or sequence.prompt)[-1], *draft])
        ]
        self.inputs.copy_(torch.tensor(columns, device="cpu").T)
        # A CPU gains nothing by drawing positions that may not be reached.
        if sequence.processors or not runner.backend.uses_graphs:
            self._draw_in_turn(runner, sequence, draft)
        else:
            self._draw_together(runner, sequence, draft)
        runner.state.release_finished()

    def hand_back(self, runner: Runner) -> None:
        """Bring the runner's own row up to date, so that ordinary steps can go on with the sequence."""
        sequence, self.sequence = self.sequence, None
        if sequence is not None and sequence in runner.state.slots:
            runner.state.sync(sequence)
            runner.tokens[runner.state.slots[sequence].rows[0]].fill_(sequence.tokens[-1])

    def _draw_in_turn(self, runner: Runner, sequence: TokenSequence, draft: list[int]) -> None:
        """Draw one position after another, so that the sequence's processors are called exactly as without drafting."""
        (row,) = runner.state.slots[sequence].rows
        runner.run_captured("draft", lambda: self._forward(runner))
        for at, logits in enumerate(self.logits):
            runner.logits[row] = logits
            runner.state.prepare_draw()
            runner.draw(runner.state, runner.logits[: row + 1], runner.tokens[: row + 1], Hooks())
            runner.state.collect()
            if sequence.outcome or draft[at : at + 1] != sequence.tokens[-1:]:
                break

    def _draw_together(self, runner: Runner, sequence: TokenSequence, draft: list[int]) -> None:
        """Draw all positions on the device, and keep those that the draft predicted."""
        generator, states = runner.state.slots[sequence].generator, []
        for noise in self.state.rows.noise:
            if sequence.sampling.temperature > 0:
                noise.exponential_(generator=generator)
            states.append(generator.get_state())
        if sequence.constraint is None:
            runner.run_captured(("draft", self.state.sampler_key), lambda: self._forward_and_draw(runner))
        else:
            runner.run_captured("draft", lambda: self._forward(runner))
            # Rows past a guess that is not allowed keep their old masks. No draw agrees with it, so they are not read.
            self.state.write_masks(0, sequence.constraint.list_choices(sequence.tokens, draft))
            runner.run_captured(("draft's draws", self.state.sampler_key), lambda: self._draw(runner))

        for at, token in enumerate(self.guesser.take_draws(sequence.tokens, self.draws.tolist())):
            generator.set_state(states[at])  # The noise of positions that were not reached is drawn again.
            if token == -1:
                sequence.fail()
            elif token == SCORE.end:
                sequence.outcome = "ended"
            else:
                sequence.tokens.append(token)
                if len(sequence.tokens) == sequence.sampling.max_tokens:
                    sequence.outcome = "truncated"
            if sequence.outcome or draft[at : at + 1] != [token]:
                break

    def _forward(self, runner: Runner) -> None:
        tokens, slots, positions = self.inputs[:3]
        runner.run_fused(tokens[:, None], slots, positions, self.logits)

    def _forward_and_draw(self, runner: Runner) -> None:
        self._forward(runner)
        self._draw(runner)

    def _draw(self, runner: Runner) -> None:
        """Fill `draws` with each position's token, or with -1 where none can be drawn."""
        rows = self.state.rows
        rows.count.copy_(self.inputs[3, :, None])
        rows.recent.copy_(self.inputs[4:].T)
        runner.draw(self.state, self.logits, self.draws[:, None], Hooks())
        self.draws.masked_fill_(rows.drawable[:, 0] == 0, -1)
