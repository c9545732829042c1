"""One song on its way through the stages, with every rule about it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

import numpy as np
from torch import Tensor

from ..common.errors import RequestError, collect_warnings, warn, without_tensors
from ..engine.offload import execution_device
from ..engine.selfcheck import raise_if_faulted
from ..engine.sequence import Processor, TokenSequence, warn_of_truncation
from ..protocol_yue2 import CODEC_OFFSET, FRAMES_PER_SECOND, MUSIC, SCORE, Sampling, room_for, take_seed
from ..score.grammar import EARLIEST_END
from ..score.score import Score
from ..song.song import STAGES, Song
from .decoding import decode_song
from .events import Cancelled, Done, Event, Failed, Progress, StageDone, Tokens, Warned
from .flow import FixedLatents, Flow, Step, Steps, song_noise
from .prompts import fit_context, length_warnings, music_prompt, read_plan, score_prompt, size_music, token_budget
from .protocols import Pipeline
from .records import with_stage
from .steering import ScoreSteering, finish_score, grammar_for, music_sampling, score_sampling

Status = Literal["waiting", "running", "done", "failed", "cancelled"]
TOKEN_STAGES = STAGES[:2]
# By how many tokens a sequence is lengthened at a time. The cache is then no larger than the song needs.
MORE_TOKENS = 2048


def lengthen(sequence: TokenSequence, room: int) -> TokenSequence | None:
    """A sequence that goes on from `sequence`, to at most `room` tokens; None if it has that many."""
    if (drawn := len(sequence.tokens)) >= room:
        return None
    sampling = replace(sequence.sampling, max_tokens=min(drawn + MORE_TOKENS, room))
    # With the same seed, it would be drawn with the random numbers of the song's first tokens.
    seed = take_seed(sequence.seed, drawn)
    return replace(sequence, sampling=sampling, seed=seed, tokens=[*sequence.tokens], outcome=None, started=None)


class SongTask:
    """A song and the stages that it still needs. Any thread may read it and call `cancel`.

    A scheduler only decides when to work. In a token stage it calls `start_tokens`, has the sequence drawn, and calls
    `finish_tokens`; in the others it calls `step`. An error ends this task alone, and `take_events` says what happened.
    An edit or a stream is a task that overrides some of the stages.

    Args:
        pipe: The pipeline whose parts do the work.
        song: The task starts after the latest stage that this has.
        last: The stage to stop after.
        noise: The flow's start, instead of the seed's.
        processors: The user's logits processors, for both token stages.
    """

    runs_alone = False  # While this is set, a `SongEngine` runs no other task beside this one.
    sizes_itself = True  # The model decides how long the song is. An edit has the length that it was asked for.

    def __init__(
        self,
        pipe: Pipeline,
        song: Song,
        last: str = STAGES[-1],
        noise: Tensor | None = None,
        processors: Sequence[Processor] = (),
    ) -> None:
        first = max((index + 1 for index, stage in enumerate(STAGES) if song.has(stage)), default=0)
        self.pipe, self.noise, self.processors = pipe, noise, tuple(processors)
        self.song = song  # It always holds the stages that have finished.
        self.context: int = pipe.model.config.max_position_embeddings
        self.remaining = list(STAGES[first : STAGES.index(last) + 1])
        self.status: Status = "waiting"
        self.started_at: float | None = None  # When a `SongEngine` began it, as `time.time()`.
        self.cancelled = False
        self.error: Exception | None = None
        self.done = self.total = 0  # Progress in the current stage: tokens, steps or frames.
        self.sequence: TokenSequence | None = None  # The token stage in progress.
        self.steps: Steps[Song | None] | None = None  # The flow or the VAE in progress, or a window of a stream.
        self.steering: ScoreSteering | None = None
        self._events: list[Event] = []
        self._next_sequence: TokenSequence | None = None  # With which the token stage goes on, or starts again.
        self._earlier_seconds = 0.0  # What the stage's earlier sequences took.

    # What a scheduler reads and calls.

    @property
    def stage(self) -> str | None:
        """The stage that is running or comes next; None when all are done."""
        return next(iter(self.remaining[:1]), None)

    @property
    def finished(self) -> bool:
        """Whether nothing more will be done for this song."""
        return not self.remaining or self.cancelled or self.error is not None

    @property
    def draws_tokens(self) -> bool:
        return self.stage in TOKEN_STAGES

    @property
    def can_step(self) -> bool:
        return not self.finished and (self.steps is not None or not self.draws_tokens)

    @property
    def why_unfinished(self) -> Exception | None:
        """Why the song lacks a stage that was asked for; None if it has them all."""
        if self.error is None and self.remaining:
            return InterruptedError(f"the song was interrupted before its {self.stage} stage was done")
        return self.error

    def check(self) -> None:
        """Raise if the song cannot fit in the model's context."""
        if self.draws_tokens:
            token_budget(self.pipe.tokenizer, self.song.request, self.context)

    def cancel(self) -> None:
        """A waiting task gives up its place at once, and a running one at its next step."""
        self.cancelled = True

    @contextmanager
    def working(self) -> Iterator[None]:
        """The block's warnings become this song's events, and its error ends this song."""
        with collect_warnings() as warnings:
            first = len(self._events)
            try:
                yield
            except Exception as error:
                raise_if_faulted(execution_device(self.pipe.model), error)
                self.error = without_tensors(error)
        self._events[first:first] = map(Warned, warnings)

    def start_tokens(self) -> TokenSequence | None:
        """The sequence to draw for the stage that is due; None if the stage needed none, or has failed."""
        with self.working():
            started = self._next_sequence or (self.plan() if self.stage == SCORE.name else self.music())
            if isinstance(started, Song):
                self._finish_stage(started)
            else:
                started.fit(self.context)
                self.sequence, self.done, self.total = started, len(started.tokens), started.sampling.max_tokens
        return self.sequence

    def follow_tokens(self) -> None:
        """Report the sequence's new tokens, or stop it if the song is cancelled."""
        if (sequence := self.sequence) is None:
            return
        if self.finished:
            sequence.stop()
        elif new := sequence.tokens[self.done :]:
            offset, self.done = CODEC_OFFSET if sequence.phase == MUSIC else 0, len(sequence.tokens)
            self._events.append(Tokens(sequence.phase.name, [token - offset for token in new]))
            self._events.append(Progress(sequence.phase.name, self.done, self.total))

    def finish_tokens(self) -> None:
        """Put the finished sequence into the song, unless the stage needs another."""
        self.follow_tokens()
        sequence, self.sequence = self.sequence, None
        if sequence is None or self.finished:
            return
        with self.working():
            if sequence.error is not None:
                raise sequence.error
            if sequence.outcome not in ("ended", "truncated"):
                raise RequestError(
                    f"max_time or a stopping criterion ended the {self.stage} stage after {len(sequence.tokens)} tokens"
                )
            sequence.seconds += self._earlier_seconds
            self._next_sequence, self._earlier_seconds = self.next_sequence(sequence), sequence.seconds
            if self._next_sequence is None:
                self._finish_stage(self.with_plan(sequence) if sequence.phase == SCORE else self.with_codes(sequence))

    def step(self) -> Step | None:
        """Take a step of the flow, or decode a tile. Returns None if that ended the work in progress."""
        with self.working():
            if self.steps is None:
                self.steps = self.synthesize() if self.stage == "acoustic" else self.decode()
            try:
                step = next(self.steps)
            except StopIteration as stop:
                self.steps = None
                if stop.value is not None:
                    self._finish_stage(stop.value)
            else:
                if not self.draws_tokens:
                    self.done, self.total = step.done, step.total
                    self._events.append(Progress(self.remaining[0], step.done, step.total))
                return step
        return None

    def take_events(self) -> list[Event]:
        """What has happened since the last call. If the task has finished, this frees its memory and ends it."""
        if self.finished and self.status in ("waiting", "running"):
            self.follow_tokens()
            if self.steps is not None:
                self.steps.close()
            if self.error is not None:
                self.status = "failed"
                self._events.append(Failed(self.song, self.error))
            else:
                self.status = "cancelled" if self.remaining else "done"
                self._events.append(Cancelled(self.song) if self.remaining else Done(self.song))
        events, self._events = self._events, []
        return events

    def _finish_stage(self, song: Song) -> None:
        self.song, self.done, self.total, self._earlier_seconds = song, 0, 0, 0.0
        self._events.append(StageDone(self.remaining.pop(0), song))

    # The stages.

    def plan(self) -> TokenSequence | Song:
        """The sequence that writes the score, or the planned song if there is nothing to write."""
        request, tokenizer = self.song.request, self.pipe.tokenizer
        if not request.needs_score:
            song = self.with_score(request.abc, tokenizer.text_ids(request.abc or ""))
            self.review_plan(song)
            return song
        return self.start_plan(request.is_steered)

    def start_plan(self, is_steered: bool) -> TokenSequence:
        request, tokenizer = self.song.request, self.pipe.tokenizer
        prompt, opening = score_prompt(tokenizer, request), tokenizer.text_ids(request.abc_prefix or "")
        sampling, is_open = request.abc_sampling, request.has_open_cap(SCORE)
        if is_steered or is_open:
            cap = token_budget(tokenizer, request, self.context).score
            if cap > sampling.max_tokens and not (is_open or request.verbatim):
                warn(f"The cap of abc sampling is raised from {sampling.max_tokens} to {cap}, to hold a valid score.")
            sampling = replace(sampling, max_tokens=len(opening) + cap)
        if is_steered:
            may_go_on = is_open and request.audio_duration is None
            limit = self._score_room(prompt) if may_go_on else sampling.max_tokens
            self.steering = ScoreSteering(tokenizer, grammar_for(request), limit, len(opening))
        return self.score_sequence(prompt + opening, sampling, request.semantic_sampling)

    def _score_room(self, prompt: list[int]) -> int:
        request = self.song.request
        return room_for(SCORE, len(prompt), request.abc_sampling, request.semantic_sampling, self.context)

    def next_sequence(self, sequence: TokenSequence) -> TokenSequence | None:
        """How the stage goes on, if `sequence` has reached a cap that nobody set, or is a plan that cannot be read."""
        request, tokenizer = self.song.request, self.pipe.tokenizer
        if request.verbatim or not self.sizes_itself:
            return None
        reached_cap, is_open = sequence.outcome == "truncated", request.has_open_cap(sequence.phase)
        may_go_on = reached_cap and is_open and request.audio_duration is None
        if sequence.phase == MUSIC:
            # With a score, the cap was sized for it.
            room = self.context - max(map(len, sequence.prompts))
            return lengthen(sequence, room) if may_go_on and request.cot == "off" else None
        if (score := read_plan(tokenizer.decode(sequence.tokens))) is not None:
            may_go_on = may_go_on and fit_context(tokenizer, request, score, self.context) is score
            return lengthen(sequence, self._score_room(sequence.prompt)) if may_go_on else None
        has_room = score_sampling(request, is_steered=True) == request.abc_sampling
        if self.steering is not None or not has_room or (reached_cap and not is_open):
            return None  # The user's cap is what stands in the way.
        warn("The model's plan was no readable score, so it is planned again under the grammar.")
        return self.start_plan(is_steered=True)

    def score_sequence(self, ids: list[int], score: Sampling, music: Sampling) -> TokenSequence:
        """`music` says how much of the context the score has to leave."""
        sequence = TokenSequence.from_ids(ids, None, self.song.request.seed, score, music, None, self.processors)
        sequence.constraint = self.steering
        return sequence

    def with_plan(self, sequence: TokenSequence) -> Song:
        abc_ids, truncated = sequence.tokens, sequence.outcome == "truncated"
        abc = drawn = self.pipe.tokenizer.decode(abc_ids)
        if self.steering is not None:
            truncated = truncated or self.steering.follow(abc_ids).cut_short
            abc = finish_score(self.song.request, abc)
        request, score = self.song.request, read_plan(abc)
        mends = self.sizes_itself and not request.verbatim
        part = self.end_plan(score) if mends and score is not None else score
        if part is not None and part is not score:
            warn(f"The plan ends after {part.seconds:.0f} s, which is all that the model's context holds.")
            truncated = True
        elif truncated:
            warn_of_truncation(SCORE, len(sequence.tokens))
        elif score is None and self.sizes_itself:
            warn("The model ended its plan with no readable score, and will sing from it all the same.")
            truncated = mends
        if mends and part is not None:
            abc = part.to_abc()  # Without a last bar that was not finished.
        abc_ids = abc_ids if abc == drawn else self.pipe.tokenizer.text_ids(abc)
        song = self.with_score(abc, abc_ids, sequence.backend, sequence.seconds, truncated)
        self.review_plan(song)
        return song

    def end_plan(self, score: Score) -> Score:
        """The plan up to its last bar that has room for its music."""
        if (part := fit_context(self.pipe.tokenizer, self.song.request, score, self.context)) is None:
            raise RequestError("the song cannot fit: its style and lyrics leave no room for the music of one bar")
        return part

    def review_plan(self, song: Song) -> None:
        """Warn of what the plan shows, before the slow stages begin."""
        for message in length_warnings(song.request, song.abc, len(song.prompt_ids or []), self.context):
            warn(message)

    def with_score(
        self,
        abc: str | None,
        abc_ids: list[int],
        backend: str | None = None,
        seconds: float = 0.0,
        truncated: bool = False,
    ) -> Song:
        prompt = music_prompt(self.pipe.tokenizer, self.song.request, abc, abc_ids)
        results = {"abc": abc, "abc_ids": abc_ids, "prompt_ids": prompt}
        return with_stage(self.song, SCORE.name, self.pipe.model, backend, seconds, truncated, **results)

    def music(self) -> TokenSequence:
        """The sequence that draws the codes."""
        room = self.context - len(self._music_prompt())
        return self.music_sequence(size_music(self.song.request, self.song.abc, room))

    def music_sequence(self, sampling: Sampling, kept_codes: Sequence[int] = ()) -> TokenSequence:
        song, request, tokenizer = self.song, self.song.request, self.pipe.tokenizer
        if song.abc_ids != tokenizer.text_ids(song.abc or "") and tokenizer.decode(song.abc_ids) != song.abc:
            raise RequestError("the song's abc is not what its abc_ids say; to sing an edited score, pass it as abc=")
        ids = self._music_prompt() + [CODEC_OFFSET + code for code in kept_codes]
        negative = tokenizer.song_prompts("", "", request.cot, song.abc_ids).negative_ids
        return TokenSequence.from_ids(
            ids, negative, request.seed, request.abc_sampling, sampling, request.guidance, self.processors
        )

    def _music_prompt(self) -> list[int]:
        """It is made again if the song's style or lyrics were replaced after it was planned."""
        song, request, planned = self.song, self.song.request, self.song.sung_request
        assert song.prompt_ids is not None
        if request == planned:
            return song.prompt_ids
        if (request.cot, request.abc, request.abc_prefix) != (planned.cot, planned.abc, planned.abc_prefix):
            raise RequestError("this song's cot or score was replaced after it was planned; run plan() on it again")
        return music_prompt(self.pipe.tokenizer, request, song.abc, song.abc_ids or [])

    def start_window(self) -> None:
        """Set `steps` to the work that can be done with the codec tokens drawn so far. Only a stream has any."""

    def with_codes(self, sequence: TokenSequence) -> Song:
        request, frames = self.song.request, len(sequence.tokens)
        score, seconds = read_plan(self.song.abc), frames / FRAMES_PER_SECOND
        has_its_duration = request.audio_duration is not None and frames == music_sampling(request).max_tokens
        if truncated := sequence.outcome == "truncated" and not has_its_duration:
            warn_of_truncation(MUSIC, frames)
        elif not request.audio_duration and score is not None and seconds < EARLIEST_END * score.seconds:
            warn(f"The model ended the music after {seconds:.0f} s, and its score lasts {score.seconds:.0f} s.")
            truncated = not request.verbatim
        return self.with_tokens(sequence, sequence.tokens, truncated)

    def with_tokens(self, sequence: TokenSequence, tokens: list[int], truncated: bool) -> Song:
        song, codes = replace(self.song, prompt_ids=sequence.prompt), np.array(tokens, dtype=np.int32) - CODEC_OFFSET
        return with_stage(song, MUSIC.name, self.pipe.model, sequence.backend, sequence.seconds, truncated, codes=codes)

    @property
    def noise_seed(self) -> int:
        return self.song.origin.get("noise_seed", self.song.request.seed)

    def flow(self, codes: Sequence[int], held: FixedLatents | None = None, first: int = 0) -> Flow:
        """The flow over the codes from frame `first` on."""
        request, prompt, seed = self.song.request, self.song.prompt_ids or [], self.noise_seed
        noise = song_noise(seed, len(codes), self.pipe.model.config.latent_dim) if self.noise is None else self.noise
        steps = request.num_inference_steps
        return Flow(prompt, codes[first:], noise[first:], steps, self.context, held, bool(request.seamless), seed)

    def with_latents(self, latents: Tensor, backend: str, seconds: float) -> Song:
        song = with_stage(self.song, "acoustic", self.pipe.model, backend, seconds, latents=latents.numpy())
        return replace(song, weights=song.weights | {"scheduler": type(self.pipe.scheduler).__name__})

    def synthesize(self) -> Steps[Song]:
        assert self.song.codes is not None
        flow = self.flow(self.song.codes.tolist())
        yield from self.pipe._denoise(flow)
        return self.with_latents(flow.latents, flow.backend, flow.seconds)

    def decode(self) -> Steps[Song]:
        return decode_song(self.pipe.vae, self.song)
