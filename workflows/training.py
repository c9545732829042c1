"""Turns a song into inputs for training."""

import torch

from ..common.checks import check_keys
from ..common.errors import RequestError
from ..protocol_yue2 import MUSIC, acoustic_prefix, chunk_ranges
from ..song.song import Song


def make_training_examples(song: Song, path: str = "both") -> list[dict[str, torch.Tensor]]:
    """Batches of one for `Yue2ForCausalLM.forward`. A song too long for the acoustic stage is cut as it cuts it.

    Args:
        song: A song with codes and latents.
        path: The half of the model that gets a loss: "tokens", "acoustic" or "both".

    Example:
        >>> losses = [model(**example).loss for example in make_training_examples(song)]
    """
    check_keys("path", [path], ("both", "tokens", "acoustic"))
    if song.prompt_ids is None or song.codes is None or song.latents is None:
        raise RequestError("this song has no latents yet; finish it before training on it")
    prompt, examples = song.prompt_ids, []
    chunks = chunk_ranges(len(song.codes), len(prompt))
    if path != "acoustic":
        ids = torch.tensor([acoustic_prefix(prompt, song.codes)])
        labels = ids.clone()
        labels[:, : len(prompt)] = -100
        if MUSIC.name in song.truncated:
            labels[:, -1] = -100  # The song was cut off, so this is no place to learn to end.
        examples.append({"input_ids": ids, "labels": labels})
    if path != "tokens":
        for frames in (slice(chunk.start, chunk.stop) for chunk in chunks):
            ids = torch.tensor([acoustic_prefix(prompt, song.codes[frames])])
            examples.append({"input_ids": ids, "latents": torch.tensor(song.latents[frames])[None]})
    # One pass gives both losses when they read the same ids.
    return [examples[0] | examples[1]] if path == "both" and len(chunks) == 1 else examples
