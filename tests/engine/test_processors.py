"""Top-k and top-p against their definition, which sorts the whole row."""

import random

import pytest
import torch

from yue2_hf.engine.batch_state import Kind, Rows, SamplingBatch
from yue2_hf.generation_yue2 import TopKTopP
from yue2_hf.protocol_yue2 import MUSIC


def by_sorting(scores, top_k, top_p, exempt):
    scores = scores.masked_fill(scores < scores.topk(min(top_k, len(scores))).values[-1], -torch.inf)
    if top_p == 1:
        return scores
    ranked, order = scores.sort(descending=True, stable=True)
    probabilities = ranked.softmax(-1)
    removed = probabilities.cumsum(-1) - probabilities > top_p
    removed[:exempt] = False
    return scores.scatter(0, order, ranked.masked_fill(removed, -torch.inf))


class OnAGpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, OnAGpu])
@pytest.mark.parametrize(("dtype", "cot_off"), [(torch.float32, False), (torch.bfloat16, True)])
def test_sorting_only_the_best_keeps_the_same_tokens_however_many_tie(dtype, cot_off, kind):
    choose, generator, width = random.Random(0).choice, torch.Generator().manual_seed(0), 700
    rows = Rows.idle(1, width, torch.device("cpu"))
    for case in range(300):
        top_k, top_p = choose([1, 2, 30, 100, 128, 184704]), choose([1e-6, 0.31, 0.9, 0.95, 1])
        levels = choose([0.01, 0.5, 2, 16, 1000])  # With few levels, hundreds of scores tie.
        scores = ((torch.randn(width, generator=generator) * levels).round() / levels).to(dtype)
        scores[choose([width, width, 50, 2]) :] = -torch.inf
        rows.top_k.fill_(top_k), rows.top_p.fill_(top_p)
        batch = SamplingBatch(rows, Kind(MUSIC, cot_off), range(width), dtype, False, max(128, top_k), False)
        expected = by_sorting(scores, top_k, top_p, 3 if cot_off else 1)
        assert torch.equal(TopKTopP(batch)(None, scores[None].as_subclass(kind))[0], expected), case
