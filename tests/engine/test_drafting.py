"""Drafting on any backend that declares that its sums ignore the number of rows."""

from dataclasses import replace

import pytest
import torch

from yue2_hf.engine.backends import TOKEN_BACKENDS
from yue2_hf.engine.drafting import Guesser
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.engine.sequence import TokenSequence
from yue2_hf.engine.token_check import EveryThirdToken
from yue2_hf.engine.token_engine import TokenEngine
from yue2_hf.protocol_yue2 import ABC_START, EOD, MUSIC, SCORE


def row_by_row(runner, tokens, slots, positions, logits):
    """A pass of several rows as one ordinary step after another, in the first row of the cache."""
    body = runner.model.model
    for row, position in enumerate(positions.split(1)):
        attend = runner.cache.read_sliced(position, [int(position) + 1])
        logits[row] = runner.model.lm_head(body.run(body.embed_tokens(tokens[row, None]), position[None], attend))


def test_a_drafted_score_calls_its_processors_just_as_an_undrafted_one(model, monkeypatch):
    def score(draft):
        calls = []

        def bans_its_favourite(ids, scores):
            calls.append(ids[0].tolist())
            return scores.scatter(1, scores.argmax(1, keepdim=True), -torch.inf)

        job = TokenSequence(SCORE, [EOD, 5, ABC_START], SCORE.sampling({"max_tokens": 14}), 1)
        job.processors, steps = [bans_its_favourite], []
        engine.guesser = draft
        engine.add(job)
        while engine.busy:
            engine.step()
            steps.append(len(job.tokens))
        return job.tokens, calls, steps

    engine = TokenEngine(model, 1)
    tokens, calls, _ = score(None)

    class PartlyRight(Guesser):
        def guess(self, drawn):
            return [0 if at == 2 else token for at, token in enumerate(tokens)][len(drawn) :]

    monkeypatch.setitem(
        TOKEN_BACKENDS, "tuned", replace(TOKEN_BACKENDS["tuned"], sums_ignore_rows=True, draft_tokens=7)
    )
    monkeypatch.setattr(ModelRunner, "run_fused", row_by_row)
    assert score(PartlyRight) == (tokens, calls, [3, 11, 14])


def test_a_constrained_draft_is_drawn_together_as_it_is_in_turn(model, monkeypatch):
    def score(guesser):
        job = TokenSequence(SCORE, [EOD, 5, ABC_START], SCORE.sampling({"max_tokens": 14}), 1)
        job.constraint, engine.guesser, steps = EveryThirdToken(), guesser, []
        engine.add(job)
        while engine.busy:
            engine.step()
            steps.append(len(job.tokens))
        return job.tokens, steps

    class PartlyRight(Guesser):
        def guess(self, drawn):
            return [token + 3 * (at == 2) for at, token in enumerate(tokens)][len(drawn) :]

    engine = TokenEngine(model, 1)
    tokens, _ = score(None)
    assert [token % 3 for token in tokens] == [at % 3 for at in range(14)]
    monkeypatch.setattr(ModelRunner, "run_fused", row_by_row)
    monkeypatch.setattr(ModelRunner, "run_captured", lambda runner, key, step: step())
    for uses_graphs in (False, True):
        drafting = replace(TOKEN_BACKENDS["tuned"], sums_ignore_rows=True, draft_tokens=7, uses_graphs=uses_graphs)
        monkeypatch.setitem(TOKEN_BACKENDS, "tuned", drafting)
        assert score(PartlyRight) == (tokens, [3, 11, 14])


@pytest.mark.parametrize("beside", [0, 1], ids=["drafted", "in a batch"])
def test_a_constraint_that_raises_fails_only_its_own_sequence(model, monkeypatch, beside):
    class Broken:
        def list_choices(self, tokens, draft=()):
            raise LookupError

    engine = TokenEngine(model, 2)
    drafting = replace(TOKEN_BACKENDS["tuned"], sums_ignore_rows=True, draft_tokens=7, uses_graphs=True)
    monkeypatch.setitem(TOKEN_BACKENDS, "tuned", drafting)
    monkeypatch.setattr(ModelRunner, "run_fused", row_by_row)
    monkeypatch.setattr(ModelRunner, "run_captured", lambda runner, key, step: step())
    broken = TokenSequence(SCORE, [EOD, ABC_START], SCORE.defaults, 1, constraint=Broken())
    others = [TokenSequence(MUSIC, [EOD], MUSIC.sampling({"max_tokens": 2}), 1)] * beside
    for sequence in (broken, *others):
        engine.add(sequence)
    while engine.busy:
        engine.step()
    assert type(broken.error) is LookupError and not broken.tokens
    assert [(len(one.tokens), one.error) for one in others] == [(2, None)] * beside
