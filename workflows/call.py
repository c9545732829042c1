"""The bookkeeping of one call of the pipeline: its songs' errors, its progress bars, callbacks and interrupt."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from ..engine import offload
from ..engine.selfcheck import raise_if_faulted
from ..engine.sequence import SongSequence, left_padded
from ..protocol_yue2 import SCORE
from ..song.song import Song
from .events import Done, Event, Failed, Progress, StageDone
from .flow import FlowStep, Step
from .progress import ProgressBars
from .prompts import token_budget
from .song_engine import SongEngine
from .song_task import SongTask
from .stages import Drawn, Stages, as_stored

if TYPE_CHECKING:
    from ..generation_yue2 import Yue2GenerateOutput
    from ..pipeline_yue2 import Yue2Pipeline

logger = logging.getLogger("yue2_hf")

StepCallback = Callable[["Yue2Pipeline", int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]
TokenCallback = Callable[["Yue2Pipeline", int, str, list[int]], object]

# Every call in progress, on any pipeline; and the one whose code, such as a callback, this thread is running.
_calls: set["Call"] = set()
_current_call: ContextVar["Call | None"] = ContextVar("current_call", default=None)


def current_call(pipe: "Yue2Pipeline") -> "Call | None":
    call = _current_call.get()
    return call if call is not None and call.pipe is pipe else None


def calls_in_reach(pipe: "Yue2Pipeline") -> list["Call"]:
    """From inside a call, that call alone. From outside, every call that the pipeline is running."""
    own = current_call(pipe)
    return [call for call in list(_calls) if call.pipe is pipe] if own is None else [own]


class SongCancelledError(Exception):
    """Leaves the stage of a song whose call was interrupted."""


class Call:
    """A context manager. A song's error is kept on its task, and is raised only when every song has failed."""

    def __init__(
        self,
        pipe: "Yue2Pipeline",
        tasks: Sequence[SongTask],
        callback_on_tokens: TokenCallback | None = None,
        callback_on_step_end: StepCallback | None = None,
    ) -> None:
        self.pipe, self.tasks = pipe, tasks
        self.callback_on_tokens, self.callback_on_step_end = callback_on_tokens, callback_on_step_end
        self.interrupted = False
        self._stages = {task: task.stages or Stages(pipe) for task in tasks}
        self._indices = {task: index for index, task in enumerate(tasks)}
        self._drawing: list[SongTask] = []  # The task of each prompt that generate() was last given.
        self._exits = ExitStack()
        self._failures = 0
        self._bars: ProgressBars | None = None
        for task in tasks:
            if task.draws_tokens:
                with self.working_on(task):
                    token_budget(pipe.tokenizer, task.song.request, pipe.model.config.max_position_embeddings)

    def __enter__(self) -> Self:
        self._exits.enter_context(self._in_progress())
        self._exits.enter_context(self._as_current())
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    @contextmanager
    def _in_progress(self) -> Iterator[None]:
        self.pipe._interrupt = False
        _calls.add(self)
        try:
            with ProgressBars(self.pipe, self.tasks) as self._bars:
                yield
        finally:
            _calls.discard(self)
            offload.release(self.pipe.model)

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        token = _current_call.set(self)
        try:
            yield
        finally:
            _current_call.reset(token)

    def interrupt(self) -> None:
        self.interrupted = True
        for task in self.tasks:
            task.cancel()

    def due(self, stage: str) -> Iterator[tuple[SongTask, Stages]]:
        """The songs whose next stage is `stage`. An interrupt ends the iteration."""
        return ((task, self._stages[task]) for task in self.tasks if task.stage == stage and not task.finished)

    @contextmanager
    def working_on(self, task: SongTask) -> Iterator[None]:
        """An error in the block ends only this song."""
        try:
            yield
        except SongCancelledError:
            pass
        except Exception as error:
            raise_if_faulted(offload.execution_device(self.pipe.model), error)
            self._failures += 1
            if self._failures == len(self.tasks):
                raise
            task.fail(error)
            logger.warning(f"Song {self._indices[task]} of the batch failed: {error}")
            self._show(Failed(task, task.song, error))

    def finish_stage(self, task: SongTask, song: Song) -> None:
        stage = task.remaining[0]
        task.finish_stage(song)
        self._show(StageDone(task, stage, song))
        if not task.remaining:
            self._show(Done(task, song))

    def after_step(self, task: SongTask, step: Step) -> None:
        """Run the user's callback after a step of the flow, show the progress, and leave if interrupted."""
        if isinstance(step, FlowStep) and self.callback_on_step_end is not None:
            changed = self.callback_on_step_end(self.pipe, step.done - 1, step.timestep, {"latents": step.latents})
            step.latents = (changed or {}).get("latents", step.latents)
        self._show(Progress(task, task.remaining[0], step.done, step.total))
        if task.cancelled:
            raise SongCancelledError

    def _show(self, event: Event) -> None:
        if self._bars is not None:
            self._bars.show(event)

    def generate_inputs(self, stage: str) -> dict[str, Any] | None:
        """`generate()`'s arguments for the songs that are due for this token stage; None if none has to draw."""
        sequences: dict[SongTask, SongSequence] = {}
        for task, stages in self.due(stage):
            with self.working_on(task):
                sequence = stages.plan(task.song) if stage == SCORE.name else stages.music(task.song)
                if isinstance(sequence, Song):
                    self.finish_stage(task, sequence)
                else:
                    sampling = sequence.abc_sampling if stage == SCORE.name else sequence.semantic_sampling
                    sequences[task], task.total = sequence, sampling.max_tokens
        self._drawing = list(sequences)
        if not sequences:
            return None
        prompts, device = list(sequences.values()), offload.execution_device(self.pipe.model)
        inputs: dict[str, Any] = {
            name: [getattr(prompt, name) for prompt in prompts]
            for name in ("seed", "abc_sampling", "semantic_sampling")
        }
        inputs["input_ids"], inputs["attention_mask"] = left_padded([prompt.ids for prompt in prompts], device)
        inputs |= {"num_return_sequences": 1, "output_scores": False}  # Each take is a prompt of its own here.
        # A score is never guided, whatever the model's generation_config says.
        inputs["guidance_scale"] = 1.0 if stage == SCORE.name else [prompt.guidance for prompt in prompts]
        if stage != SCORE.name:
            negatives = left_padded([prompt.negative_ids or [] for prompt in prompts], device)
            inputs["negative_prompt_ids"], inputs["negative_prompt_attention_mask"] = negatives
        if any(prompt.processors for prompt in prompts):
            inputs["logits_processor"] = [list(prompt.processors) for prompt in prompts]
        return inputs

    def on_tokens(self, prompt: int, stage: str, ids: list[int]) -> None:
        """For `generate()` to call with a prompt's new tokens."""
        task = self._drawing[prompt]
        if task.finished:
            return
        task.done += len(ids)
        self._show(Progress(task, stage, task.done, task.total))
        if self.callback_on_tokens is not None:
            with self.working_on(task):
                self.callback_on_tokens(self.pipe, self._indices[task], stage, as_stored(stage, ids))

    def take_tokens(self, stage: str, output: "Yue2GenerateOutput") -> None:
        """Put what `generate()` drew into the songs."""
        for prompt, task in enumerate(self._drawing):
            if task.error is not None or output["stopped"][prompt]:
                continue
            with self.working_on(task):
                if (error := output["errors"][prompt]) is not None:
                    raise error
                tokens = output["abc_ids" if stage == SCORE.name else "codes"][prompt]
                reached_cap = stage in output["truncated"][prompt]
                drawn = Drawn(tokens, reached_cap, output["execution"][stage], output["timings"][prompt][stage])
                take = self._stages[task].take_score if stage == SCORE.name else self._stages[task].take_codes
                self.finish_stage(task, take(task.song, drawn))

    def engine_events(self) -> Generator[Event, None, None]:
        """Make the songs in a `SongEngine`, which can pause between steps. Closing the iterator stops the work."""
        with self._in_progress(), SongEngine.for_tasks(self.pipe, self.tasks) as engine:
            for task in self.tasks:
                engine.add(task)
            while engine.busy:
                with self._as_current():
                    events = engine.step()
                for event in events:
                    self._show(event)
                    if isinstance(event, Failed):
                        raise event.error
                    yield event
