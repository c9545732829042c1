"""Runs the benchmark's workloads through the real pipeline."""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import takewhile
from typing import Any

import psutil
import torch

from ...common.backends import AUTO, PLAIN, TRITON
from ...common.errors import collect_warnings, logger
from ...engine.cpu.matmul import widens
from ...engine.drafting import Guesser
from ...engine.token_engine import TokenEngine
from ...loaders.synthetic.models import byte_vocabulary, synthetic_model, synthetic_vae
from ...pipeline_yue2 import Yue2Pipeline
from ...protocol_yue2 import ABC_START, EOD, MUSIC, SCORE, close_score
from ...scheduling_yue2 import FlowMatchMidpointScheduler
from ...song.request import Request
from ...song.song import Song
from ...tokenizer.tokenization_yue2 import Prompts, Yue2Tokenizer
from ...tokenizer.vocabulary_yue2 import build_backend
from ...workflows.events import Failed
from ...workflows.song_engine import SongEngine
from ...workflows.song_task import SongTask
from ...workflows.streaming import FIRST_WINDOW
from ..machine import describe_device, version_of
from .workloads import WORKLOADS, Workload, floor_seconds


class CountingTokenizer(Yue2Tokenizer):
    """Makes a prompt of one token per character of the style, so that a workload can set its length."""

    def song_prompts(
        self, style: str, lyrics: str, cot: str = "full", abc: str | Sequence[int] | None = None
    ) -> Prompts:
        ids = [EOD, *self.text_ids(style), ABC_START]
        if abc is not None:
            ids = close_score(ids, self.text_ids(abc) if isinstance(abc, str) else abc)
        return Prompts(ids, ids)


def workload_song(work: Workload, seed: int = 0) -> Song:
    style = ("a quiet song about the weather " * work.prompt)[: work.prompt - 2]
    request = Request(
        style,
        "",
        seed=seed,
        abc_sampling=SCORE.sampling({"min_tokens": work.score, "max_tokens": work.score}),
        semantic_sampling=MUSIC.sampling({"min_tokens": work.codes, "max_tokens": work.codes}),
        num_inference_steps=work.steps,
    )
    return Song(request)


@contextmanager
def measure(device: torch.device) -> Iterator[dict[str, Any]]:
    """Wall time, and the peak of allocated GPU memory or else of resident memory, sampled every 10 ms."""
    result: dict[str, Any] = {}
    process, stop, peak = psutil.Process(), threading.Event(), 0

    def sample() -> None:
        nonlocal peak
        while True:
            peak = max(peak, process.memory_info().rss)
            if stop.wait(0.01):
                return

    sampler = threading.Thread(target=sample)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    else:
        sampler.start()
    started = time.perf_counter()
    try:
        yield result
    finally:
        stop.set()
    result["total_s"] = time.perf_counter() - started
    result["peak_gib"] = (torch.cuda.max_memory_allocated(device) if device.type == "cuda" else peak) / 2**30


def time_song(pipe: Yue2Pipeline, song: Song) -> dict[str, Any]:
    # The token counts are forced, so every phase warns that it was cut off.
    with collect_warnings(), measure(pipe.device) as result:
        made = pipe(song).songs[0]  # type: ignore[union-attr]
    return {f"{stage}_s": seconds for stage, seconds in made.timings.items()} | result | {"execution": made.execution}


def make_plan(pipe: Yue2Pipeline, song: Song) -> Song:
    plan = pipe.plan(song)
    assert isinstance(plan, Song)
    return plan


def time_to_first_audio(pipe: Yue2Pipeline, song: Song) -> float:
    """From the finished plan to the first chunk of a stream."""
    with (
        collect_warnings(),
        closing(pipe.stream(make_plan(pipe, song))) as stream,
        measure(pipe.device) as result,
    ):
        next(stream)
    return result["total_s"]


def synthetic_pipeline(size: str, dtype: str, device: torch.device) -> Yue2Pipeline:
    logger.info(f"Making {size} synthetic weights.")
    pipe = Yue2Pipeline(
        synthetic_model(size, getattr(torch, dtype), device),
        CountingTokenizer(tokenizer_object=build_backend(byte_vocabulary())),
        FlowMatchMidpointScheduler(),
        synthetic_vae(size, device),
    )
    pipe.set_progress_bar_config(disable=True)
    pipe.draft = False
    return pipe


def songs_per_hour(pipe: Yue2Pipeline, work: Workload, count: int) -> float:
    """On the engine that `batch` runs. Lengths run evenly from half the workload's to 1.5 times it, shuffled."""
    scales = [0.5 + (index + 0.5) / count for index in range(count)]
    random.Random(0).shuffle(scales)
    sized = [work._replace(score=round(work.score * scale), codes=round(work.codes * scale)) for scale in scales]
    with measure(pipe.device) as result, SongEngine(pipe) as engine:
        for _, event in engine.run(SongTask(pipe, workload_song(one, seed)) for seed, one in enumerate(sized)):
            if isinstance(event, Failed):
                raise event.error
    return count * 3600 / result["total_s"]


def time_drafting(pipe: Yue2Pipeline, work: Workload, score: list[int]) -> dict[str, float]:
    """Random weights repeat nothing, so the draws are replaced by a real score's tokens."""
    guesser, done, passes = Guesser(), 0, 0
    while done < len(score):
        agreeing = takewhile(
            lambda pair: pair[0] == pair[1], zip(guesser.guess(score[:done]), score[done:], strict=False)
        )
        done, passes = done + len(list(agreeing)) + 1, passes + 1
    report = {"tokens": len(score), "tokens_per_pass": len(score) / passes}
    if TokenEngine(pipe.model, 1).backend != TRITON:
        return report

    class Forced(Guesser):
        def take_draws(self, tokens: Sequence[int], draws: list[int]) -> list[int]:
            return score[len(tokens) : len(tokens) + len(draws)]

    for name, pipe.draft in (("drafted_s", Forced), ("undrafted_s", False)):
        with collect_warnings():
            _, warm = (make_plan(pipe, workload_song(work._replace(score=len(score)))) for _ in range(2))
        report[name] = warm.timings["abc"]
    return report


def run_benchmark(
    workload: str, size: str, dtype: str, device: torch.device, sides: list[str], songs: int | None, score: list[int]
) -> dict[str, Any]:
    """`sides` are of "tuned", "plain" and "fast". Tuned runs first, so its cold run pays for torch's setup."""
    work, pipe = WORKLOADS[workload], synthetic_pipeline(size, dtype, device)
    report: dict[str, Any] = {
        "workload": workload,
        "tokens": work._asdict(),
        "size": size,
        "device": describe_device(device),
        "dtype": dtype,
        "widened_products": widens(device, pipe.model.dtype),
        "versions": {name: version_of(name) for name in ("torch", "transformers")},
    }
    if device.type == "cuda":
        report["floor"] = floor_seconds(pipe.model.config, work)
    for side in sides:
        logger.info(f"Timing {side}, cold and then warm.")
        pipe.set_backend(PLAIN if side == PLAIN else AUTO)
        if side == "fast":
            pipe.enable_fast()
        cold = time_song(pipe, workload_song(work))
        report[side] = time_song(pipe, workload_song(work)) | {"cold": cold}
        if "floor" in report:
            report[side]["times_floor"] = report[side]["total_s"] / report["floor"]["total_s"]
        if side != PLAIN and work.codes > FIRST_WINDOW:
            report[side]["first_audio_s"] = time_to_first_audio(pipe, workload_song(work))
        if side != PLAIN and songs:
            report[side]["songs_per_hour"] = songs_per_hour(pipe, work, songs)
        if side == "tuned" and score:
            report["drafting"] = time_drafting(pipe, work, score)
    if PLAIN in sides:
        report["speedup"] = report[PLAIN]["total_s"] / report["tuned"]["total_s"]
    return report
