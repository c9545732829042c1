"""Takes the sequences of one `generate()` call through a token phase."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..common.errors import RequestError
from ..protocol_yue2 import Phase
from .callbacks import BatchCallbacks
from .generate_options import GenerateOptions
from .protocols import Model
from .sequence import TokenSequence
from .token_engine import TokenEngine, batch_rows

# Gets the index of a sequence, the name of the phase and the ids that are new.
TokenCallback = Callable[[int, str, list[int]], object]


@dataclass
class PhaseRunner:
    """`execution` says, for each phase that has run, on which backend."""

    model: Model
    options: GenerateOptions
    batch: BatchCallbacks
    on_tokens: TokenCallback | None
    cancelled: Callable[[], bool] | None
    return_errors: bool
    execution: dict[str, str] = field(default_factory=dict)

    def run(self, phase: Phase, sequences: list[TokenSequence]) -> None:
        """Draw the tokens of those sequences that are in `phase`."""
        due = {}
        for index, sequence in enumerate(sequences):
            if sequence.phase == phase and sequence.outcome is None:
                try:
                    sequence.fit(self.model.config.max_position_embeddings)
                except RequestError as error:
                    if not self.return_errors:
                        raise
                    sequence.fail(error)
                else:
                    due[index], sequence.deadline = sequence, self.options.deadline
        groups = [due]
        if self.batch.in_use:
            # transformers' callbacks see one tensor of scores a step, and cot="off" is sampled apart from the rest.
            groups = [{at: one for at, one in due.items() if one.cot_off == cot_off} for cot_off in (False, True)]
        for group in filter(None, groups):
            self._run_group(phase, group)
            self.batch.add_markers(group)
            for sequence in () if self.return_errors else group.values():
                sequence.report()

    def _run_group(self, phase: Phase, group: dict[int, TokenSequence]) -> None:
        rows = sum(len(sequence.prompts) for sequence in group.values())
        if len(group) > 1 and not self.batch.in_use:
            rows = batch_rows(self.model, max(sequence.positions for sequence in group.values()), rows)
        reported = {index: len(sequence.tokens) for index, sequence in group.items()}
        hooks = self.batch.follow(group, lambda: self._report(group, reported))
        with TokenEngine.from_options(self.model, rows, hooks, self.options) as engine:
            self.execution[phase.name] = engine.backend
            for sequence in group.values():
                engine.add(sequence)
            while engine.busy:
                for sequence in engine.step():
                    if sequence.error is not None and not self.return_errors:
                        raise sequence.error

    def _report(self, group: dict[int, TokenSequence], reported: dict[int, int]) -> None:
        """Pass on the new tokens, and stop if the caller cancels. `reported` counts those of unfinished sequences."""
        for index, count in list(reported.items()):
            if (sequence := group[index]).started is None:
                break  # Sequences start in order, and a long queue should not slow each step down.
            new, reported[index] = sequence.tokens[count:], len(sequence.tokens)
            if new and self.on_tokens is not None:
                try:
                    self.on_tokens(index, sequence.phase.name, new)
                except Exception as error:
                    sequence.fail(error)
            if sequence.outcome is not None:
                del reported[index]
        if self.cancelled is not None and self.cancelled():
            for index in reported:
                group[index].stop()
