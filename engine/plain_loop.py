"""Runs token sequences on transformers' own generation loop. This is the reference for the tuned backends."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, StoppingCriteria, StoppingCriteriaList

from ..protocol_yue2 import EOD, MUSIC_END
from .batch_state import RUNNING, BatchState, Hooks, Kind
from .protocols import Model
from .sequence import TokenSequence, pad_left

# Spelled out, or transformers would apply the model's generation config on top of our processors.
GREEDY_SEARCH: dict[str, object] = {
    "do_sample": False,
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 50,
    "repetition_penalty": 1.0,
    "guidance_scale": 1.0,
    "min_new_tokens": 0,
    "max_time": float("inf"),
    "num_beams": 1,
    "num_return_sequences": 1,
    "output_scores": False,
    "use_cache": True,
}


class RecordStep(StoppingCriteria):
    """Copies each step's tokens into the sequences, and stops the rows whose sequences have finished."""

    def __init__(self, state: BatchState, hooks: Hooks) -> None:
        self.state, self.hooks = state, hooks

    def __call__(self, input_ids: Tensor, scores: Tensor | None, **kwargs: object) -> Tensor:
        self.state.rows.record(input_ids[:, -1:])
        self.state.collect()
        self.hooks.check()
        self.state.release_finished()
        self.state.prepare_draw()
        return self.state.rows.status[:, 0] != RUNNING


def run_plain(model: Model, sequences: Sequence[TokenSequence], hooks: Hooks, options: Mapping[str, object]) -> None:
    """Run sequences of one kind to their end, as a padded batch in a greedy search over what our processors return."""
    prompts = [prompt + sequence.tokens for sequence in sequences for prompt in sequence.prompts]
    state = BatchState.for_model(model, len(prompts))
    ids, mask = pad_left(prompts, state.device)
    for sequence in sequences:
        state.add(sequence)
    state.prepare_draw()
    most = max(sequence.sampling.max_tokens - len(sequence.tokens) for sequence in sequences)
    config = GenerationConfig(
        max_new_tokens=most, eos_token_id=MUSIC_END, pad_token_id=EOD, **GREEDY_SEARCH | dict(options)
    )
    GenerationMixin.generate(
        model,
        ids,
        attention_mask=mask,
        generation_config=config,
        logits_processor=state.processors(Kind.of(sequences[0]), len(ids), range(model.config.vocab_size), hooks),
        stopping_criteria=StoppingCriteriaList([RecordStep(state, hooks)]),
    )
