"""Runs each backend against the plain one, and prints a JSON line as each begins and ends.

`doctor --report` runs this module as a process of its own, because a GPU that has faulted is lost to its process.
"""

import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from logging.handlers import BufferingHandler

import numpy as np
import torch
from torch import Tensor

from ...common.backends import AUTO, PLAIN, DeviceFaultError
from ...common.errors import collect_warnings, logger, one_line
from ...engine import offload
from ...engine.backends import token_backends
from ...engine.selfcheck import raise_if_faulted
from ...engine.token_engine import free_memory
from ...pipeline_yue2 import Yue2Pipeline
from ...protocol_yue2 import MUSIC
from ...song.song import STAGES, Song
from .report import FAST, Trial
from .timing import make_plan, measure, synthetic_pipeline, workload_song
from .workloads import Workload

# On a GPU the positions pass 1,024 and the flow has a few hundred rows, so that the kernels of a real song run.
GPU_WORK, CPU_WORK = Workload(900, 32, 300, 2), Workload(32, 4, 8, 1)
COMPARED_TOKENS = 4
LEAST_BYTES_WITHOUT_OFFLOAD = 10 * 2**30


def relative_error(found: Tensor | np.ndarray | None, plain: Tensor | np.ndarray | None) -> float:
    found, plain = (torch.as_tensor(one).cpu().double() for one in (found, plain))
    return float((found - plain).norm() / plain.norm())


def time_stages(pipe: Yue2Pipeline, work: Workload) -> tuple[Song, dict[str, dict[str, float]]]:
    """A song, and the seconds and the peak memory of each of its stages."""
    song, figures = workload_song(work), {}
    runs: list[Callable[[Song], Song]] = [partial(make_plan, pipe), pipe.generate_codes, pipe.synthesize, pipe.decode]
    for stage, run in zip(STAGES, runs, strict=True):
        with measure(offload.execution_device(pipe.model)) as figures[stage]:
            song = run(song)
    return song, figures


def compute_music_logits(pipe: Yue2Pipeline, song: Song) -> Tensor:
    """The logits before each of the song's last codes."""
    assert song.prompt_ids is not None and song.codes is not None
    codes, logits = (song.codes + MUSIC.tokens.start).tolist(), []

    def force_the_songs_code(input_ids: Tensor, scores: Tensor) -> Tensor:
        logits.append(scores[0, MUSIC.tokens.start : MUSIC.tokens.stop].clone())
        forced = torch.full_like(scores, -torch.inf)
        forced[:, codes[len(logits) - COMPARED_TOKENS - 1]].fill_(0)
        return forced

    ids = torch.tensor([song.prompt_ids + codes[:-COMPARED_TOKENS]])
    sampling = {"min_tokens": len(codes), "max_tokens": len(codes), "repetition_penalty": 1.0}
    pipe.model.generate(ids, semantic_sampling=sampling, logits_processor=[force_the_songs_code], seed=0)
    return torch.stack(logits)


def run_trial(pipe: Yue2Pipeline, backend: str, work: Workload) -> Trial:
    pipe.set_backend(AUTO if backend == FAST else backend)
    if backend == FAST:
        pipe.enable_fast()
    (_, cold), (song, warm) = time_stages(pipe, work), time_stages(pipe, work)
    trial = Trial(backend, cold, warm, dict(song.execution))
    if backend != PLAIN:
        logits = compute_music_logits(pipe, song)
        pipe.set_backend(PLAIN)
        trial.errors = {
            "semantic": relative_error(logits, compute_music_logits(pipe, song)),
            "acoustic": relative_error(song.latents, pipe.synthesize(song).latents),
            "vae": relative_error(song.audio, pipe.decode(song).audio),
        }
    return trial


def main(arguments: Sequence[str]) -> None:
    """Takes the device, the dtype, the size, and the backends that earlier processes have tried."""
    name, dtype, size, *tried = arguments
    device, warnings = torch.device(name), BufferingHandler(1000)
    small = device.type == "cuda" and free_memory(device) < LEAST_BYTES_WITHOUT_OFFLOAD
    pipe = synthetic_pipeline(size, dtype, torch.device("cpu") if small else device)
    if small:
        pipe.enable_model_cpu_offload(device=device)
    logger.addHandler(warnings)
    # Fast mode comes last, since it changes the weights.
    for backend in [backend for backend in (*token_backends(pipe.model), PLAIN, FAST) if backend not in tried]:
        print(json.dumps({"backend": backend}), flush=True)
        faulted = False
        try:
            with collect_warnings():  # The token counts are forced, so every phase warns that it was cut off.
                trial = run_trial(pipe, backend, GPU_WORK if device.type == "cuda" and size == "full" else CPU_WORK)
        except Exception as error:
            trial = Trial(backend, failure=one_line(error))
            try:
                raise_if_faulted(device, error, backend)
            except DeviceFaultError as fault:
                trial.failure, faulted = one_line(fault), True
        trial.notes = [record.getMessage() for record in warnings.buffer]
        warnings.flush()
        print(json.dumps(vars(trial)), flush=True)
        if faulted:
            sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1:])
