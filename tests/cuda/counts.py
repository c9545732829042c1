"""Counts the work of the reference song at the release's sizes, on a simulated H100 that computes no values.

`python tests/cuda/counts.py [--json]`. These are counts and not times.
"""

import json
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from full_size import blank_pipeline
from simulated_cuda import H100, simulate

from yue2_hf.app.bench.timing import CountingTokenizer, workload_song
from yue2_hf.app.bench.workloads import WORKLOADS
from yue2_hf.common.backends import GRAPH_FLASH, GRAPH_MASKED, TRITON
from yue2_hf.common.errors import collect_warnings
from yue2_hf.engine.batch_state import BatchState, Hooks
from yue2_hf.engine.drafting import Guesser
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.engine.token_check import EveryThirdToken
from yue2_hf.loaders.synthetic.models import byte_vocabulary
from yue2_hf.protocol_yue2 import EOD, MUSIC, SCORE
from yue2_hf.tokenizer.vocabulary_yue2 import build_backend

SONG = WORKLOADS["song"]
TILE_FRAMES = 512 + 2 * 16
CHECKS = ("engine.token_engine.check_token_backend", "modeling_yue2.check_acoustic_backend", "Yue2Vae._check_backend")


def step_launches(card, model, backend):
    """The difference between two replays and one, which leaves out the host's look at the results."""
    runner, totals = ModelRunner(model, 1, backend), []
    runner.add(TokenSequence(MUSIC, [EOD], MUSIC.sampling({"max_tokens": 9}), seed=0))
    for steps in (1, 1, 2):
        counts = card.reset_counts()
        runner.step(Hooks(), most_steps=steps)
        totals.append(counts.launches.total())
    return totals[2] - totals[1]


def count_steered(card, model, guesser):
    """A steered score's step or drafted pass, with the host's look at its tokens."""
    runner = ModelRunner(model, 1, TRITON)
    runner.add(TokenSequence(SCORE, [EOD], SCORE.defaults, seed=0, constraint=EveryThirdToken()))
    for _ in range(2):
        counts = card.reset_counts()
        runner.step(Hooks(), guesser=guesser)
    card.reset_counts()
    return counts


@contextmanager
def counted(card, owner, method):
    """Yields a list that gets the counts of each call of a method."""
    real, calls = getattr(owner, method), []

    def counting(*arguments, **options):
        calls.append(card.reset_counts())
        try:
            return real(*arguments, **options)
        finally:
            card.reset_counts()

    with mock.patch.object(owner, method, counting):
        yield calls


def jump_to_the_end(state):
    """A phase's later steps allocate nothing, so they are skipped."""
    for job in state.slots:
        job.tokens, job.outcome = [job.phase.tokens.start] * job.sampling.max_tokens, "truncated"
    state.release_finished()


@torch.no_grad()
def count():
    with simulate(H100, values=False) as card, collect_warnings(), ExitStack() as patches:
        for check in CHECKS:  # Without values they have nothing to compare.
            patches.enter_context(mock.patch(f"yue2_hf.{check}"))
        pipe = blank_pipeline(CountingTokenizer(tokenizer_object=build_backend(byte_vocabulary())))
        pipe.draft = False
        with (
            mock.patch.object(BatchState, "collect", jump_to_the_end),
            counted(card, pipe.model, "velocity") as evaluations,
        ):
            song = pipe(workload_song(SONG._replace(steps=1)), output_type="latent").songs[0]
        assert set(song.execution.values()) == {TRITON}, song.execution
        with counted(card, pipe.vae, "decode") as tiles:
            pipe.vae.decode(torch.zeros(1, 64, TILE_FRAMES, device="cuda"))
        peak, steered = card.memory.peak, count_steered(card, pipe.model, None)
        return {
            "triton_step": step_launches(card, pipe.model, TRITON),
            "steered_step": steered.launches.total(),
            "steered_waits": steered.waits.total(),
            "steered_draft_waits": count_steered(card, pipe.model, Guesser).waits.total(),
            "library_step": step_launches(card, pipe.model, GRAPH_FLASH),
            "masked_step": step_launches(card, pipe.model, GRAPH_MASKED),
            "flow_launches": evaluations[-1].launches.total(),
            "flow_elementwise_gb": round(evaluations[-1].elementwise_bytes.total() / 1e9, 2),
            "flow_waits": evaluations[-1].waits.total(),
            "vae_elementwise_gb": round(tiles[-1].elementwise_bytes.total() / 1e9, 2),
            "vae_waits": tiles[-1].waits.total(),
            "peak_gib": round(peak / 2**30, 2),
        }


if __name__ == "__main__":
    counts = count()
    print(json.dumps(counts) if "--json" in sys.argv else "\n".join(f"{name:20} {counts[name]}" for name in counts))
