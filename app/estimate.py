"""Says roughly how long a run will take on a CPU, from a token step and a flow layer that are timed there.

On a GPU it says only when fast mode would have saved much.
"""

import copy
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from ..common.backends import NUMBA
from ..common.errors import logger
from ..engine.backends import is_int8_faster
from ..engine.cpu.support import has_numba
from ..engine.int8 import int8_paths
from ..engine.sequence import TokenSequence
from ..engine.token_check import first_layers
from ..engine.token_engine import TokenEngine
from ..pipeline_yue2 import Yue2Pipeline
from ..protocol_yue2 import EOD, FRAMES_PER_SECOND, MUSIC
from ..scheduling_yue2 import list_evaluations
from ..score.music import ScoreError
from ..song.song import Song
from ..song.spans import Extension, Retake
from ..song.steering import parse_score
from ..workflows.prompts import token_budget
from ..workflows.song_task import SongTask
from .bench.workloads import WORKLOADS, Workload, floor_seconds

# A model of less is a toy, whose songs take about as long as timing it would.
LEAST_PARAMETERS = 10**8
TIMED_TOKENS, TIMED_FRAMES = 2, 254
TYPICAL = WORKLOADS["song"]
# The shares of a stage that fast mode saves: with 8-bit kernels, and with 33 evaluations for 64.
FAST_TOKEN_SAVING, FAST_FLOW_SAVING = 0.33, 31 / 64


def expect_work(pipe: Yue2Pipeline, song: Song) -> Workload:
    """The song's lengths as far as they are known, and otherwise those of a typical song."""
    request = song.request
    budget = token_budget(pipe.tokenizer, request, pipe.model.config.max_position_embeddings)
    frames = TYPICAL.codes if request.audio_duration is None else budget.music
    with suppress(ScoreError):
        if abc := song.abc or request.abc:
            frames = round(parse_score(abc).seconds * FRAMES_PER_SECOND)
    frames = min(frames, budget.music) if song.codes is None else len(song.codes)
    score = min(budget.score, frames * TYPICAL.score // TYPICAL.codes)
    return Workload(budget.prompt, score, frames, request.num_inference_steps)


def make_task_like(pipe: Yue2Pipeline, song: Song, edit: Extension | Retake) -> SongTask:
    """An edit's time goes into solving the flow of the whole song, once for each span."""
    codes = np.zeros(edit.frames, np.int32) if isinstance(edit, Extension) else song.codes
    task = SongTask(pipe, replace(song, request=edit.request, codes=codes, latents=None, audio=None))
    if isinstance(edit, Retake):
        task.remaining *= len(edit.spans)
    return task


def time_warm(run: Callable[[], object]) -> float:
    """The first run pays for reading the weights from disk and for loading kernels."""
    run()
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def time_token_slowdown(pipe: Yue2Pipeline) -> float:
    """How many times its floor a token step takes here."""
    sampling = replace(MUSIC.defaults, min_tokens=TIMED_TOKENS, max_tokens=TIMED_TOKENS)
    with TokenEngine(pipe.model, 1) as engine:

        def draw() -> None:
            engine.add(TokenSequence(MUSIC, [EOD], sampling, seed=0))
            while engine.busy:
                engine.step()

        return time_warm(draw) / floor_seconds(pipe.model.config, Workload(0, 0, TIMED_TOKENS, 0))["semantic_s"]


@torch.no_grad()
def time_flow_slowdown(pipe: Yue2Pipeline) -> float:
    """The same for a flow evaluation, from one layer of it."""
    model = first_layers(pipe.model, 1)
    prefix = model.acoustic_prefix([EOD], TIMED_FRAMES)
    state = torch.zeros(TIMED_FRAMES, model.config.latent_dim, dtype=model.dtype)
    floor = floor_seconds(model.config, Workload(0, 0, TIMED_FRAMES, 1))["acoustic_s"] / 2
    return time_warm(lambda: model.velocity(state, 0.0, prefix)) / floor


def estimate_seconds(pipe: Yue2Pipeline, tasks: Sequence[SongTask]) -> dict[str, float]:
    """For each stage that a task still needs."""
    stages = {stage for task in tasks for stage in task.remaining}
    tokens = time_token_slowdown(pipe) if stages & {"abc", "semantic"} else 0.0
    products = time_flow_slowdown(pipe) if stages else 0.0
    seconds: dict[str, float] = {}
    for task in tasks:
        work = expect_work(pipe, task.song)
        floor = floor_seconds(pipe.model.config, work)
        # A pass over a prompt costs about what a flow evaluation over as many rows does.
        prompt = floor_seconds(pipe.model.config, Workload(0, 0, work.prompt, 1))["acoustic_s"] / 2
        # The floor counts two evaluations a step. The prefix costs about one more.
        passes = len(list_evaluations(copy.deepcopy(pipe.scheduler), work.steps)) + 1
        by_stage = {
            "abc": floor["abc_s"] * tokens + (prompt * products if work.score else 0),
            "semantic": floor["semantic_s"] * tokens + prompt * products,
            "acoustic": (floor["acoustic_s"] * passes / (2 * work.steps) + prompt) * products,
            "vae": floor["vae_s"] * products,
        }
        for stage in task.remaining:
            seconds[stage] = seconds.get(stage, 0) + by_stage[stage]
    return seconds


def format_roughly(seconds: float) -> str:
    if seconds < 90:
        return "a minute"
    if seconds < 90 * 60:
        return f"{round(seconds / 60) if seconds < 600 else round(seconds / 300) * 5} minutes"
    return f"{round(seconds / 1800) / 2:g} hours"


def list_remedies(pipe: Yue2Pipeline, tasks: Sequence[SongTask]) -> list[str]:
    """What would shorten this run."""
    stages, model = {stage for task in tasks for stage in task.remaining}, pipe.model
    numba_would_run = model.dtype == torch.bfloat16 and model.filter_backends([NUMBA])
    helps = {
        "`pip install numba`": numba_would_run and not has_numba(),
        "--fast": not pipe._fast,
        "fewer --steps": "acoustic" in stages,
        "a shorter --duration": "semantic" in stages,
        "--stop-after abc, to read the score first": {"abc", "semantic"} <= stages,
        "a GPU": True,
    }
    return [remedy for remedy, applies in helps.items() if applies]


def log_estimate(pipe: Yue2Pipeline, tasks: Sequence[SongTask]) -> None:
    if pipe._execution_device.type != "cpu" or pipe.model.num_parameters() < LEAST_PARAMETERS:
        return
    if total := sum(estimate_seconds(pipe, tasks).values()):
        length = expect_work(pipe, tasks[0].song).codes / FRAMES_PER_SECOND
        logger.info(
            f"On this CPU this takes about {format_roughly(total)}, for a song of {length:.0f} s. "
            f"What shortens it: {'; '.join(list_remedies(pipe, tasks))}."
        )


def suggest_fast_mode(pipe: Yue2Pipeline, songs: Sequence[Song]) -> None:
    """After a run on a GPU. On a CPU, the estimate has named it."""
    device = pipe._execution_device
    if pipe._fast or device.type == "cpu" or pipe.model.num_parameters() < LEAST_PARAMETERS:
        return
    tokens = FAST_TOKEN_SAVING if is_int8_faster(pipe.model, device) and "token" not in int8_paths(pipe.model) else 0
    shares = {"abc": tokens, "semantic": tokens, "acoustic": FAST_FLOW_SAVING}
    timings = [timing for song in songs for timing in song.timings.items()]
    saved = sum(shares.get(stage, 0) * seconds for stage, seconds in timings)
    if saved > sum(seconds for _, seconds in timings) / 3:
        logger.info("--fast would save about a third of this time. It trades exactness, and gives another song.")
