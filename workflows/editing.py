"""Extend and retake: new codes for part of a song, the flow solved around the old latents, and a splice."""

import hashlib
import math
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import DynamicCache

from ..common.errors import warn
from ..engine import offload
from ..engine.cpu.matmul import tuned_products
from ..engine.model_runner import head_columns
from ..engine.offload import execution_device, offload_of
from ..protocol_yue2 import CODEC_OFFSET, FRAMES_PER_SECOND, MUSIC, SCORE, TokenJob, fit
from ..score import edits
from ..score.grammar import Goal, Grammar
from ..score.music import ScoreError
from ..score.score import Score
from ..song.audio import SAMPLING_RATE, Floats
from ..song.song import Song
from ..song.spans import Extension, Retake
from ..song.steering import parsed
from .flow import Held, Steps, solve, song_noise
from .queue import Ticket
from .song_task import SongTask
from .stages import (
    HOP,
    Stages,
    decode_span,
    music_job,
    music_prompt,
    score_prompt,
    weights_record,
    with_latents,
    with_stage,
    with_tokens,
)
from .steering import FADE_SECONDS, LEAST_TOKENS, TOKENS_PER_SECOND, ScoreSteering, fades_out, with_duration

# Frames: solved anew on each side of a retake; how much its length may change; the old codes that decide that.
MARGIN, LEEWAY, FOLLOWING = 12, 50, 75
CROSSFADE = SAMPLING_RATE // 10
USUAL_SCORE_TOKENS_PER_SECOND = 18


def crossfaded(leaving: Floats, coming: Floats) -> Floats:
    """At equal gain, since both are renderings of the same latents."""
    weight = np.linspace(0, 1, leaving.shape[1], dtype=np.float32)
    return leaving + weight * (coming - leaving)


class Edit(Stages):
    """Keeps the old song's first `head` frames of latents and its last `tail`, and their stored audio."""

    head: int
    tail = 0

    def __init__(self, pipe: Any, old: Song, record: dict[str, Any]) -> None:
        super().__init__(pipe)
        assert old.codes is not None and old.latents is not None
        self.old, self.codes, self.latents = old, old.codes, old.latents
        parent = {"id": old.request.id, "seed": old.request.seed, "origin": old.origin}
        self.record = record | {"from": parent | {"codes_sha256": hashlib.sha256(old.codes.tobytes()).hexdigest()}}
        self.fades = fades_out(old)
        now = weights_record(pipe.model)["model"]
        if old.weights.get("model", now) != now:
            warn("This song was made with other weights or adapters, so the new part may not sound like it.")

    def forced_job(self, song: Song, kept: int, frames: int) -> TokenJob:
        """Goes on from the first `kept` codes to exactly `frames`, with the end token barred."""
        job = music_job(self.pipe, song, replace(song.request.semantic_sampling, min_tokens=frames, max_tokens=frames))
        job.tokens = (self.codes[:kept] + CODEC_OFFSET).tolist()
        return job

    def synthesize(self, song: Song) -> Steps[Song]:
        assert song.codes is not None and song.prompt_ids is not None
        started, request, old = time.perf_counter(), song.request, torch.tensor(self.latents, device="cpu")
        noise, held = (
            song_noise(request.seed, len(song.codes), old.shape[1]),
            Held(old[: self.head], old[len(old) - self.tail :]),
        )
        latents, path = yield from solve(
            self.pipe, song.prompt_ids, song.codes.tolist(), noise, request.num_inference_steps, held
        )
        return with_latents(self.pipe, song, latents, path, started)

    def decode(self, song: Song) -> Steps[Song]:
        assert song.latents is not None
        started, vae, frames = time.perf_counter(), self.pipe.vae, len(song.latents)
        audio, span = yield from self._spliced(song.latents)
        song = with_stage(song, "vae", vae, vae.decode_path(self.pipe.tuned), started, audio=audio)
        details = {"new_samples": span, "shift_samples": (frames - len(self.latents)) * HOP * bool(self.tail)}
        return replace(song, origin=self.record | details | {"fades_out": self.fades})

    def _spliced(self, latents: Floats) -> Steps[tuple[Floats, list[int]]]:
        """The audio, and the samples of it that are not the stored ones. Both cross-fades lie within those."""
        stored = self.old.audio if self.old.audio is not None else np.zeros((2, 0), np.float32)
        # A fade is part of the stored audio and not of the latents, so no join may lie in it.
        unfaded = min(stored.shape[1], self.pipe.vae.decoded_samples(len(self.latents)))
        unfaded = max(0, unfaded - round(FADE_SECONDS * SAMPLING_RATE) * fades_out(self.old))
        start = max(0, min(self.head * HOP - self.lead, unfaded - CROSSFADE))
        resume = (len(self.latents) - self.tail) * HOP
        has_tail = self.tail > 0 and resume <= unfaded
        stop = len(latents) - self.tail * has_tail

        new = yield from decode_span(self.pipe.vae, latents, start // HOP, stop, self.pipe.tuned)
        new = new[:, start % HOP :].copy()
        size = min(CROSSFADE, new.shape[1] // 2)
        if start:
            new[:, :size] = crossfaded(stored[:, start : start + size], new[:, :size])
        if has_tail:
            new[:, -size:] = crossfaded(new[:, -size:], stored[:, resume - size : resume])
        elif self.fades:
            new = with_duration(new, new.shape[1] / SAMPLING_RATE)
        parts = [stored[:, :start], new, stored[:, resume:] if has_tail else stored[:, :0]]
        return np.concatenate(parts, axis=1), [start, start + new.shape[1]]

    @property
    def lead(self) -> int:
        """Samples before the first solved frame at which the cross-fade starts."""
        return 0


class Extending(Edit):
    def __init__(self, pipe: Any, old: Song, extension: Extension) -> None:
        record = {"operation": "extend", "seconds": extension.seconds, "kept_frames": extension.kept}
        super().__init__(pipe, old, record)
        self.extension, self.head, self.fades = extension, extension.kept, True

    def task(self) -> SongTask:
        return SongTask(Song(self.extension.request), self)

    def ticket(self) -> Ticket:
        return Ticket.to_finish(self.task().song, self)

    @property
    def lead(self) -> int:
        return CROSSFADE

    def _opening(self) -> tuple[Score, float]:
        """The score to go on from, and the written time that it has to reach."""
        score, position = parsed(self.old.abc or ""), self.head / FRAMES_PER_SECOND
        music = score._music
        if self.head < len(self.codes):
            bars = max(1, sum(music.seconds_at(start) < position for start in music.bar_starts[:-1]))
            score = Score(edits.joined(music, [range(bars)])) if bars < len(music.bars) else score
        elif MUSIC.name not in self.old.truncated:
            position = score.seconds  # The model ended it, so it has sung all of the score, at whatever pace.
        return score, position + self.extension.seconds

    def plan(self, song: Song) -> TokenJob | Song:
        request, tokenizer, seconds = song.request, self.pipe.tokenizer, self.extension.seconds
        tokens, grammar, more = list(self.old.abc_ids or []), None, math.ceil(USUAL_SCORE_TOKENS_PER_SECOND * seconds)
        if request.cot == "off":
            return self._planned(song, None, [])
        try:
            score, goal = self._opening()
        except ScoreError as error:
            warn(f"The score is outside the dialect ({error}), so it is continued without steering.")
        else:
            text = score.to_abc().removesuffix("\n") + "\n"
            tokens = tokens if text == self.old.abc else tokenizer.text_ids(text)
            if score.seconds >= goal:
                return self._planned(song, text, tokens)
            grammar = Grammar(Goal(goal, chords=score.has_chords), score._music)
            more = LEAST_TOKENS + math.ceil(TOKENS_PER_SECOND * (goal - score.seconds))
        sampling = replace(request.abc_sampling, min_tokens=len(tokens) + 1, max_tokens=len(tokens) + more)
        job = TokenJob(SCORE, score_prompt(tokenizer, request), sampling, request.seed, tokens=tokens)
        job = fit(
            job, replace(sampling, min_tokens=self.extension.frames), self.pipe.model.config.max_position_embeddings
        )
        if grammar is not None:
            job.processors = [ScoreSteering(tokenizer, grammar, job.sampling, len(job.prompt), len(tokens))]
        return job

    def _planned(self, song: Song, abc: str | None, abc_ids: list[int]) -> Song:
        prompt = music_prompt(self.pipe.tokenizer, song.request, abc, abc_ids)
        return with_stage(song, "abc", self.pipe.model, None, None, abc=abc, abc_ids=abc_ids, prompt_ids=prompt)

    def music(self, song: Song) -> TokenJob:
        return self.forced_job(song, self.head, self.extension.frames)

    def take_tokens(self, song: Song, job: TokenJob) -> Song:
        if job.phase == MUSIC and job.outcome == "truncated":
            job.outcome = "ended"  # It has the length that was asked for.
        return with_tokens(self.pipe, song, job)


class Retaking(Edit):
    def __init__(self, pipe: Any, old: Song, span: Retake) -> None:
        super().__init__(pipe, old, {"operation": "retake", "start_frame": span.start, "end_frame": span.stop})
        self.span = span
        self.head, self.tail = max(0, span.start - MARGIN), max(0, len(self.codes) - span.stop - MARGIN)
        self.following = (self.codes[span.stop :] + CODEC_OFFSET).tolist()

    def ticket(self) -> Ticket:
        return Ticket.to_finish(self.task().song, self)

    def task(self) -> SongTask:
        plan = replace(self.old, request=self.span.request, codes=None, latents=None, audio=None, origin={})
        return SongTask(plan, self)

    def music(self, song: Song) -> TokenJob:
        return self.forced_job(song, self.span.start, self.span.stop + LEEWAY * bool(self.following))

    def take_tokens(self, song: Song, job: TokenJob) -> Song:
        if job.outcome == "truncated":
            if self.following:
                ends = range(max(self.span.start + 1, self.span.stop - LEEWAY), len(job.tokens) + 1)
                fits = continuation_fits(self.pipe.model, job.prompt, job.tokens, ends, self.following[:FOLLOWING])
                job.tokens = job.tokens[: max(ends, key=fits.__getitem__)] + self.following
            job.outcome = "ended"
        return replace(with_tokens(self.pipe, song, job), truncated=self.old.truncated)


@torch.no_grad()
def continuation_fits(
    model: Any, prompt: list[int], tokens: list[int], ends: range, following: list[int]
) -> dict[int, float]:
    """For each end, the log-probability that `following` comes after `tokens[:end]`.

    From the longest down, so that one cache serves all and only ever gets shorter.
    """
    device, body, cache, fits = execution_device(model), model.model, DynamicCache(config=model.config), {}
    targets = torch.tensor(following, device=device)[:, None] - MUSIC.columns.start

    def run(ids: list[int]) -> torch.Tensor:
        return body(body.embed_tokens(torch.tensor([ids], device=device)), None, None, cache).last_hidden_state[0]

    offload.activate(model, "tokens")
    rows = model.lm_head.weight[MUSIC.columns.start : MUSIC.columns.stop].to(device) if offload_of(model) else None
    with tuned_products(device, model.dtype):
        run(prompt + tokens[: ends[-1] - 1])
        for end in reversed(ends):
            hidden = run([tokens[end - 1], *following[:-1]])
            logits = head_columns(model.lm_head, hidden, MUSIC.columns) if rows is None else F.linear(hidden, rows)
            fits[end] = float(logits.to(device).float().log_softmax(-1).gather(1, targets).sum())
            cache.crop(-len(following) - 1)
    return fits
