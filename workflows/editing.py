"""Extend and retake: new codes for part of a song, the flow solved around the old latents, and a splice."""

import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from transformers import DynamicCache

from ..common.audio import SAMPLING_RATE, Floats
from ..common.backends import EAGER
from ..common.errors import warn
from ..engine import offload
from ..engine.cpu.matmul import tuned_products
from ..engine.model_runner import head_columns
from ..engine.offload import execution_device, offload_of
from ..engine.sequence import Processor, TokenSequence
from ..modeling_yue2 import Yue2ForCausalLM
from ..protocol_yue2 import CODEC_OFFSET, MUSIC, SCORE, room_for
from ..score import edits
from ..score.grammar import Goal, Grammar
from ..score.music import ScoreError
from ..score.score import Score
from ..song.song import STAGES, Song
from ..song.spans import Extension, Retake, parent_record
from ..song.steering import parse_score
from ..song.timeline import Timeline, move_frames
from .decoding import HOP, decode_span
from .events import Warned
from .flow import FixedLatents, Steps
from .prompts import SEAM_ADVICE, music_prompt, read_plan, score_prompt
from .protocols import Pipeline
from .records import check_namesakes, check_weights, is_same_model, weights_record, with_stage
from .song_task import SongTask
from .steering import (
    FADE_SECONDS,
    LEAST_TOKENS,
    TOKENS_PER_SECOND,
    USUAL_TOKENS_PER_SECOND,
    ScoreSteering,
    fades_out,
    with_duration,
)

MARGIN = 12  # Frames that are solved anew on each side of a retake.
LEEWAY = 50  # Frames by which a retake may be longer or shorter than planned.
FOLLOWING = 75  # Old codes after a retake, whose likelihood decides its length.
CROSSFADE = SAMPLING_RATE // 10


def crossfade(leaving: Floats, coming: Floats) -> Floats:
    """At equal gain, since both are renderings of the same latents."""
    weight = np.linspace(0, 1, leaving.shape[1], dtype=np.float32)
    return leaving + weight * (coming - leaving)


class EditTask(SongTask):
    """Keeps the first `head` frames of the old song's latents and the last `tail`, with their stored audio."""

    sizes_itself = False
    lead = 0  # Samples before the first solved frame at which the cross-fade starts.

    def __init__(
        self, pipe: Pipeline, old: Song, song: Song, record: dict[str, object], processors: Sequence[Processor]
    ) -> None:
        super().__init__(pipe, replace(song, tags=old.tags), processors=processors)
        self._start_from(old)
        self.head = self.tail = 0
        self.record = record | {"from": parent_record(old)}
        self.fades = fades_out(old)
        check_weights([old, song], pipe.model)  # A new score may have changed the cot.
        check_namesakes(old.weights, weights_record(pipe.vae))
        if "model" in old.weights and not is_same_model(old.weights["model"], weights_record(pipe.model)["model"]):
            message = "This song was made with other weights or adapters, so the new part may not sound like it."
            self._events.append(Warned(message))

    def _start_from(self, old: Song) -> None:
        assert old.codes is not None and old.latents is not None
        self.old, self.codes, self.latents = old, old.codes, old.latents

    def fixed_length_music(self, kept: int, frames: int) -> TokenSequence:
        """Goes on from the first `kept` codes to exactly `frames`, with the end token barred."""
        sampling = replace(self.song.request.semantic_sampling, min_tokens=frames, max_tokens=frames)
        return self.music_sequence(sampling, self.codes[:kept].tolist())

    def with_codes(self, sequence: TokenSequence) -> Song:
        return self.with_tokens(sequence, sequence.tokens, truncated=False)  # The cap is the length that was asked for.

    def synthesize(self) -> Steps[Song]:
        assert self.song.codes is not None
        old = torch.tensor(self.latents, device="cpu")
        flow = self.flow(self.song.codes.tolist(), FixedLatents(old[: self.head], old[len(old) - self.tail :]))
        if len(flow.windows) > 1 and not self.song.request.seamless:
            warn(f"The new part lies in two acoustic chunks, and so has a seam; {SEAM_ADVICE}.")
        yield from self.pipe._denoise(flow)
        return self.with_latents(flow.latents, flow.backend, flow.seconds)

    def decode(self) -> Steps[Song]:
        assert self.song.latents is not None
        started, vae = time.perf_counter(), self.pipe.vae
        shift = (len(self.song.latents) - len(self.latents)) * HOP if self.tail else 0
        audio, span = yield from self._splice(self.song.latents)
        backend, seconds = vae.decode_backend(), time.perf_counter() - started
        details = {"new_samples": span, "shift_samples": shift, "fades_out": self.fades}
        return replace(with_stage(self.song, "vae", vae, backend, seconds, audio=audio), origin=self.record | details)

    def _splice(self, latents: Floats) -> Steps[tuple[Floats, list[int]]]:
        """The audio, and the samples of it that are not the stored ones. Both cross-fades lie within those."""
        stored = self.old.audio if self.old.audio is not None else np.zeros((2, 0), np.float32)
        # A fade is part of the stored audio and not of the latents, so no join may lie in it.
        unfaded = min(stored.shape[1], self.pipe.vae.count_samples(len(self.latents)))
        if fades_out(self.old):
            unfaded = max(0, unfaded - round(FADE_SECONDS * SAMPLING_RATE))
        start = max(0, min(self.head * HOP - self.lead, unfaded - CROSSFADE))
        resume = (len(self.latents) - self.tail) * HOP
        has_tail = self.tail > 0 and resume <= unfaded
        stop = len(latents) - self.tail if has_tail else len(latents)

        new = yield from decode_span(self.pipe.vae, latents, start // HOP, stop)
        new = new[:, start % HOP :].copy()
        size = min(CROSSFADE, new.shape[1] // 2)
        if start:
            new[:, :size] = crossfade(stored[:, start : start + size], new[:, :size])
        if has_tail:
            new[:, -size:] = crossfade(new[:, -size:], stored[:, resume - size : resume])
        elif self.fades:
            duration = self.song.request.audio_duration
            samples = new.shape[1] if duration is None else round(duration * SAMPLING_RATE) - start
            new = with_duration(new, samples / SAMPLING_RATE)
        parts = [stored[:, :start], new, stored[:, resume:] if has_tail else stored[:, :0]]
        return np.concatenate(parts, axis=1), [start, start + new.shape[1]]


class ExtendTask(EditTask):
    """Continues a song's score, and then its music."""

    lead = CROSSFADE

    def __init__(self, pipe: Pipeline, old: Song, extension: Extension, processors: Sequence[Processor] = ()) -> None:
        record = {"operation": "extend", "seconds": extension.seconds, "kept_frames": extension.kept}
        super().__init__(pipe, old, Song(extension.request), record, processors)
        self.extension, self.head, self.fades = extension, extension.kept, True

    def _opening(self) -> tuple[Score, float]:
        """The score to go on from, and the written time that it has to reach."""
        timeline = Timeline.of(parse_score(self.old.abc or ""), self.old.section_frames)
        score, music, position = timeline.score, timeline.score._music, timeline.written_seconds(self.head)
        if self.head < len(self.codes):
            bars = max(1, sum(music.seconds_at(start) < position for start in music.bar_starts[:-1]))
            score = Score(edits.take_bars(music, range(bars))) if bars < len(music.bars) else score
        elif MUSIC.name not in self.old.truncated:
            position = score.seconds  # The model ended it, so it has sung all of the score, at whatever pace.
        return score, position + self.extension.seconds

    def plan(self) -> TokenSequence | Song:
        request, tokenizer, seconds = self.song.request, self.pipe.tokenizer, self.extension.seconds
        if request.cot == "off":
            return self.with_score(None, [])
        tokens, grammar, more = list(self.old.abc_ids or []), None, math.ceil(USUAL_TOKENS_PER_SECOND * seconds)
        try:
            score, goal = self._opening()
        except ScoreError as error:
            warn(f"The score is outside the dialect ({error}), so it is continued without steering.")
        else:
            text = score.to_abc().removesuffix("\n") + "\n"
            tokens = tokens if text == self.old.abc else tokenizer.text_ids(text)
            if score.seconds >= goal:
                return self.with_score(text, tokens)
            grammar = Grammar(Goal(goal, chords=score.has_chords), score._music)
            more = LEAST_TOKENS + math.ceil(TOKENS_PER_SECOND * (goal - score.seconds))
        prompt, frames = score_prompt(tokenizer, request), self.extension.frames
        sampling = replace(request.abc_sampling, min_tokens=len(tokens) + 1, max_tokens=len(tokens) + more)
        music = replace(request.semantic_sampling, min_tokens=frames, max_tokens=frames)
        room = room_for(SCORE, len(prompt), sampling, music, self.context)
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        if grammar is not None:
            self.steering = ScoreSteering(tokenizer, grammar, sampling.max_tokens, len(tokens))
        return self.score_sequence(prompt + tokens, sampling, music)

    def review_plan(self, song: Song) -> None:
        """The length is the one that was asked for, and `plan` has warned of a score that cannot be read."""

    def music(self) -> TokenSequence:
        return self.fixed_length_music(self.head, self.extension.frames)

    def with_codes(self, sequence: TokenSequence) -> Song:
        song, old = super().with_codes(sequence), read_plan(self.old.abc)
        if old is None or (new := read_plan(song.abc)) is None:
            return song
        position = self._opening()[1] - self.extension.seconds
        return replace(song, section_frames=Timeline.of(old, self.old.section_frames).extend(new, position, self.head))


class RetakeTask(EditTask):
    """Sings spans of a song again, one after the other. Each goes through the music, the flow and the VAE."""

    def __init__(self, pipe: Pipeline, old: Song, retake: Retake, processors: Sequence[Processor] = ()) -> None:
        first, last = retake.spans[0], retake.spans[-1]
        record: dict[str, object] = {"operation": "retake", "start_frame": first.start, "end_frame": last.stop}
        if retake.changed:
            record["changed"] = list(retake.changed)
        request = retake.request
        if retake.style is not None:
            request, record["style"] = replace(request, style=retake.style), retake.style
        super().__init__(pipe, old, replace(old, request=request), record, processors)
        self.section_frames, self.leeway = retake.section_frames, 0 if retake.keeps_length else LEEWAY
        self.retake, self.spans, self.first_frames = retake, deque(retake.spans), len(self.codes)
        self.parts: list[list[int]] = []  # The new samples of each span that is finished.
        # Of the span in progress: its first frame, where its new codes should end, and the old codes after it.
        self.start = self.end = 0
        self.following: list[int] = []
        self.song, self.remaining = self._plan(), list(STAGES[1:]) * len(self.spans)

    def _plan(self) -> Song:
        old, abc, tokenizer = self.old, self.retake.abc, self.pipe.tokenizer
        if abc == old.abc:
            backend, seconds = old.execution.get(SCORE.name), old.timings.get(SCORE.name, 0.0)
            plan = self.with_score(abc, old.abc_ids or [], backend, seconds, SCORE.name in old.truncated)
        else:
            plan = self.with_score(abc, tokenizer.text_ids(abc or ""))
        # The song has to fit under its new prompt, or a later span would fail after the first was sung.
        frames = len(self.codes) + sum(max(0, span.frames - (span.stop - span.start)) for span in self.spans)
        music = replace(self.song.request.semantic_sampling, min_tokens=frames, max_tokens=frames)
        room_for(MUSIC, len(plan.prompt_ids or []), music, music, self.context)
        return plan

    def music(self) -> TokenSequence:
        if self.parts:
            self._start_from(self.song)
        # The spans before this one may have changed their lengths.
        span, shift = self.spans.popleft(), len(self.codes) - self.first_frames
        self.start, stop = span.start + shift, span.stop + shift
        self.end, self.following = self.start + max(1, span.frames), self.codes[stop:].tolist()
        self.head, self.tail = max(0, self.start - MARGIN), max(0, len(self.codes) - stop - MARGIN)
        return self.fixed_length_music(self.start, self.end + self.leeway if self.following else self.end)

    def with_codes(self, sequence: TokenSequence) -> Song:
        tokens, following = sequence.tokens, [CODEC_OFFSET + code for code in self.following]
        if following and self.leeway:
            ends = range(max(self.start + 1, self.end - self.leeway), len(tokens) + 1)
            backend = sequence.backend or EAGER
            fits = continuation_fits(self.pipe.model, sequence.prompt, tokens, ends, following[:FOLLOWING], backend)
            tokens = tokens[: max(ends, key=fits.__getitem__)]
        if self.section_frames is not None:
            self.section_frames = move_frames(self.section_frames, self.start, self.end, len(tokens))
        # Music that was cut stays so, unless a span now reaches the end of the score.
        is_whole = self.section_frames is not None and not following and len(tokens) >= self.section_frames[-1]
        song = self.with_tokens(sequence, tokens + following, MUSIC.name in self.old.truncated and not is_whole)
        return replace(song, section_frames=self.section_frames)

    def decode(self) -> Steps[Song]:
        song = yield from super().decode()
        self.parts.append(song.origin["new_samples"])
        if self.retake.style is not None and not self.spans:
            request = self.retake.request
            prompt = music_prompt(self.pipe.tokenizer, request, song.abc, song.abc_ids or [])
            song = replace(song, request=request, prompt_ids=prompt)
        if len(self.parts) == 1:
            return song
        shift = song.origin["shift_samples"] + (len(self.codes) - self.first_frames) * HOP if self.tail else 0
        whole = {"new_samples": [self.parts[0][0], self.parts[-1][1]], "new_parts": self.parts, "shift_samples": shift}
        return replace(song, origin=song.origin | whole)


@torch.no_grad()
def continuation_fits(
    model: Yue2ForCausalLM,
    prompt: list[int],
    tokens: list[int],
    ends: range,
    following: list[int],
    backend: str = EAGER,
) -> dict[int, float]:
    """For each end, the log-probability that `following` comes after `tokens[:end]`.

    From the longest down, so that one cache serves all and only ever gets shorter.
    """
    device, body, cache, fits = execution_device(model), model.model, DynamicCache(config=model.config), {}
    targets = torch.tensor(following, device=device)[:, None] - MUSIC.columns.start

    def run(ids: list[int]) -> torch.Tensor:
        return body(torch.tensor([ids], device=device), cache=cache).last_hidden_state[0]

    offload.activate(model, "tokens")
    rows = model.lm_head.weight[MUSIC.columns.start : MUSIC.columns.stop].to(device) if offload_of(model) else None
    with tuned_products(model, backend):
        run(prompt + tokens[: ends[-1] - 1])
        for end in reversed(ends):
            hidden = run([tokens[end - 1], *following[:-1]])
            logits = head_columns(model.lm_head, hidden, MUSIC.columns) if rows is None else F.linear(hidden, rows)
            fits[end] = float(logits.to(device).float().log_softmax(-1).gather(1, targets).sum())
            cache.crop(-len(following) - 1)
    return fits
