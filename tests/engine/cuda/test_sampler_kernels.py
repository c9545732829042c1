"""The fused sampler against the logits processors: on a GPU if there is one, else under Triton's interpreter."""

import pytest
import torch

from yue2_hf import Yue2ForCausalLM
from yue2_hf.engine.batch_state import BatchState, Hooks, Kind
from yue2_hf.engine.cuda import sampler
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.protocol_yue2 import MUSIC, SCORE

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE, STEPS = (torch.bfloat16, 150) if DEVICE.type == "cuda" else (torch.float16, 3)
VOCABULARY = 184704
SETTINGS = [
    {},
    {"temperature": 0},
    {"top_k": 1},
    {"top_k": 128, "top_p": 1.0, "repetition_penalty": 0.7, "penalty_window": 2},
    {"top_p": 0.01, "min_tokens": 0},
    {"temperature": 5, "min_tokens": 1, "max_tokens": 5},
]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(sampler, "GROUP_BLOCK", 128)


def both_samplers(phase, settings, logits_at, steps, processors=(), constraint=None):
    """The jobs after `steps` steps: drawn by the processors, and by the kernels."""
    results, start = [], phase.tokens.start
    for fused in (False, True):
        jobs = [
            TokenSequence(
                phase, [1], phase.sampling(one), seed, [2], 1.0 if seed else 1.5, tokens=[start, start + 1, start]
            )
            for seed, one in enumerate(settings)
        ]
        jobs[0].processors, jobs[0].constraint = processors, constraint
        state = BatchState(len(jobs) + 1, VOCABULARY, DEVICE, DTYPE, Yue2ForCausalLM._song_processors)
        for job in jobs:
            state.add(job)
        tokens = torch.zeros(len(jobs) + 1, 1, dtype=torch.long, device=DEVICE)
        for step in range(steps):
            logits = logits_at(step, len(tokens)).to(DEVICE, DTYPE)
            state.prepare_draw()
            if fused and processors:
                sampler.draw_with_processors(state, logits, tokens, Hooks(), lambda key, step: step())
            elif fused:
                sampler.draw_phases(state, logits, tokens)
            else:
                rules = state.processors(Kind(phase, False), len(tokens), range(VOCABULARY), Hooks())
                state.rows.record(rules(None, logits).argmax(-1, keepdim=True))
            state.collect()
        results.append([(job.tokens[3:], job.outcome) for job in jobs])
    return results


@pytest.mark.parametrize("phase", [MUSIC, SCORE], ids=["music", "score"])
@pytest.mark.parametrize("ties", [False, True])
def test_the_kernels_draw_what_the_processors_draw(phase, ties):
    def logits_at(step, rows):
        logits = torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(step))
        logits[:, phase.tokens.start : phase.tokens.start + 3] += 4  # These repeat, and meet the penalty.
        logits[:, phase.end] += 3
        logits[:, phase.tokens.stop] = 50
        return (logits * 2).round() / 2 if ties else logits

    expected, fused = both_samplers(phase, SETTINGS if phase == MUSIC or STEPS > 3 else SETTINGS[:1], logits_at, STEPS)
    assert fused == expected and all(tokens or outcome for tokens, outcome in fused)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("value", "outcome"), [(torch.nan, "failed"), (torch.inf, "failed"), (60, None)])
def test_scores_that_are_not_finite_fail_the_song(value, outcome):
    def logits_at(step, rows):
        logits = torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(step))
        logits[:, MUSIC.tokens.start + 77] = value
        return logits

    expected, fused = both_samplers(MUSIC, [{}, {}], logits_at, 1)
    assert fused == expected and [found for _, found in fused] == [outcome] * 2


def test_a_processor_sees_and_changes_the_scores_between_the_kernels():
    def logits_at(step, rows):
        return 3 * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(step))

    def shift(input_ids, scores):
        seen.append(scores.cpu())
        return scores.roll(1, dims=1)

    seen = []
    expected, fused = both_samplers(MUSIC, [{"temperature": 0.5}, {}], logits_at, 2, [shift])
    assert fused == expected and len(seen) == 4 and torch.equal(torch.cat(seen[:2]), torch.cat(seen[2:]))


@pytest.mark.parametrize("processors", [(), [lambda ids, scores: scores.roll(1, dims=1)]], ids=["alone", "last"])
def test_a_constraint_bans_tokens_and_forces_one_whatever_its_score(processors):
    class Ending:
        def list_choices(self, tokens):
            return [[MUSIC.end] if len(tokens) > 3 else allowed]  # The minimum length has banned the end.

    def logits_at(step, rows):
        return 3 * torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(step))

    allowed = MUSIC.tokens[100:200]
    expected, fused = both_samplers(MUSIC, [{}, {}], logits_at, 2, processors, Ending())
    ((token,), outcome), (free, _) = fused
    assert fused == expected and token in allowed and outcome == "ended" and free[0] not in allowed


def test_a_whole_vocabulary_of_ties_takes_a_few_passes(monkeypatch):
    """In pairs, these would be a billion comparisons a row."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(sampler, "CANDIDATE_BLOCK", 8192)
        monkeypatch.setattr(sampler, "PIVOTS", 128)
    expected, fused = both_samplers(MUSIC, [{"top_p": 0.3}], lambda step, rows: torch.zeros(rows, VOCABULARY), 1)
    assert fused == expected and len(fused[0][0]) == 1
