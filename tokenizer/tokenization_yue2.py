"""The tokenizer, which also builds a song's prompts. It needs no weights."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from transformers import BatchEncoding, PreTrainedTokenizerFast

from ..common.checks import split_rows
from ..common.errors import RequestError, blame_input
from ..common.files import read_json
from ..common.hub import Place
from ..protocol_yue2 import ABC_END, ABC_START, CONTEXT, EOD, MUSIC_START
from ..remote.entry import save_code
from .prompts_yue2 import INSTRUCTIONS, check_song_text, request_text
from .vocabulary_yue2 import build_backend, read_tiktoken

SAVED_SETTINGS = ("model_max_length", "padding_side", "truncation_side")
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "sep_token", "unk_token", "extra_special_tokens")


class Prompts(NamedTuple):
    ids: list[int]
    negative_ids: list[int]


class Budget(NamedTuple):
    prompt_tokens: int
    remaining_tokens: int  # For the score, if it is still to be written, and 25 a second of music.


def _pad_left(rows: Sequence[list[int]]) -> tuple[list[list[int]], list[list[int]]]:
    """The ids and their mask. `pad()` would follow the side and the token that a user has set for other texts."""
    width = max(map(len, rows))
    ids = [[EOD] * (width - len(row)) + row for row in rows]
    return ids, [[0] * (width - len(row)) + [1] * len(row) for row in rows]


class Yue2Tokenizer(PreTrainedTokenizerFast):
    """Qwen's byte-pair vocabulary with YuE2's markers. A marker written in a text stays text."""

    vocab_files_names = {"vocab_file": "qwen.tiktoken", "tokenizer_file": "tokenizer.json"}
    model_input_names = ["input_ids", "attention_mask"]
    padding_side = "left"

    def __init__(
        self,
        vocab_file: str | os.PathLike[str] | None = None,
        tokenizer_file: str | os.PathLike[str] | None = None,
        tokenizer_object: Tokenizer | None = None,
        **kwargs: object,
    ) -> None:
        if tokenizer_object is not None:
            self._tokenizer = tokenizer_object
        elif tokenizer_file is not None:
            with blame_input(f"{tokenizer_file} is cut off or damaged"):
                self._tokenizer = Tokenizer.from_file(os.fspath(tokenizer_file))
        elif vocab_file is not None:
            self._tokenizer = build_backend(read_tiktoken(Path(vocab_file)))
        else:
            raise RequestError("Yue2Tokenizer needs a vocabulary: use from_pretrained(), or pass vocab_file")
        if self._tokenizer.token_to_id("<abc>") != ABC_START:
            raise RequestError(f"{tokenizer_file or 'this'} is another model's vocabulary: <abc> is not {ABC_START}")
        defaults = {"pad_token": "<|endoftext|>", "model_max_length": CONTEXT, "split_special_tokens": True}
        with blame_input("the tokenizer has a wrong setting"):
            super().__init__(**defaults | kwargs | {"auto_map": {"AutoTokenizer": ["remote/entry.Tokenizer", None]}})

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **options: Any) -> "Yue2Tokenizer":
        """Load the vocabulary of a folder or Hub repository, or of the one that its config.json points at.

        Args:
            pretrained_model_name_or_path: A folder or a Hub id with `qwen.tiktoken` or `tokenizer.json`.
            options: The Hub's options, `weights_repo` and `weights_revision`, `model_max_length`, `padding_side`,
                `truncation_side`, and special tokens such as `pad_token`.

        Example:
            >>> tokenizer = Yue2Tokenizer.from_pretrained("m-a-p/YuE2-3B")
        """
        place = Place.of(pretrained_model_name_or_path, options)
        place = place.weights(options.get("weights_repo"), options.get("weights_revision"))
        for argument in ("vocab_file", "tokenizer_file"):
            if path := place.find(cls.vocab_files_names[argument]):
                saved = read_json(found) if (found := place.find("tokenizer_config.json")) else {}
                settings = {name: value for name, value in (saved | options).items() if name in SAVED_SETTINGS}
                settings |= {name: options[name] for name in SPECIAL_TOKENS if name in options}
                settings[argument] = path
                tokenizer = cls(**settings)
                tokenizer.name_or_path = place.source
                return tokenizer
        if not place.is_folder:
            place.require("qwen.tiktoken")  # Its error says whether the Hub is out of reach.
        raise FileNotFoundError(f"{place.source} has no vocabulary: neither qwen.tiktoken nor tokenizer.json")

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: object, **options: object) -> tuple[str]:
        """As in transformers. The code goes into `remote/`, so the folder loads with `trust_remote_code=True`."""
        save_code(save_directory)
        return super().save_pretrained(save_directory, *args, **options)

    def _decode(self, token_ids: int | Sequence[int], *args: object, **kwargs: object) -> str:
        # The music's markers and the codec tokens have no text.
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return super()._decode([token for token in ids if 0 <= token < MUSIC_START], *args, **kwargs)

    def text_ids(self, text: str) -> list[int]:
        """The ids of `text` alone, whatever padding or truncation an earlier call asked for."""
        return self.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def song_prompts(
        self, style: str, lyrics: str, cot: str = "full", abc: str | Sequence[int] | None = None
    ) -> Prompts:
        """One song's prompt and negative prompt, as lists of ids.

        Args:
            style, lyrics, cot: As in `encode_song`.
            abc: A score's text, or its ids exactly as they were sampled.

        Example:
            >>> ids, negative_ids = tokenizer.song_prompts("slow folk", "[Verse]\\nla la la")
        """
        drawn = isinstance(abc, list | tuple)
        check_song_text(style, lyrics, cot, None if drawn else abc)
        if drawn and not all(isinstance(token, int) and 0 <= token < EOD for token in abc or ()):
            raise RequestError(f"a score's ids must be integers from 0 to {EOD - 1}")
        request = [EOD, *self.text_ids(request_text(style, lyrics, cot))]
        instruction = [EOD, *self.text_ids(INSTRUCTIONS[cot])]
        if cot == "off":
            if abc:
                raise RequestError("cot 'off' uses no score, so it cannot go with abc")
            return Prompts([*request, ABC_START, ABC_END, MUSIC_START], [*instruction, MUSIC_START])
        score = self.text_ids(abc) if isinstance(abc, str) else abc
        ending = [ABC_START] if score is None else [ABC_START, *score, ABC_END, MUSIC_START]
        return Prompts(request + ending, instruction + ending)

    def song_budget(self, style: str, lyrics: str, cot: str = "full", abc: str | None = None) -> Budget:
        """The prompt's exact length, and the positions left after it (negative if it is too long).

        Args:
            style, lyrics, cot, abc: As in `encode_song`.

        Example:
            >>> prompt_tokens, remaining_tokens = tokenizer.song_budget("slow folk", "[Verse]\\nla la la")
        """
        length = len(self.song_prompts(style, lyrics, cot, abc).ids)
        return Budget(length, CONTEXT - length)

    def encode_song(
        self,
        style: str | Sequence[str],
        lyrics: str | Sequence[str],
        cot: str | Sequence[str] = "full",
        abc: str | Sequence[str | None] | None = None,
    ) -> BatchEncoding:
        """The inputs of `generate()`, with the negative prompt. Lists make a batch, padded on the left.

        Args:
            style: Genre, instruments, voice and mood, as free text.
            lyrics: The words, under tags such as "[Verse]".
            cot: The score that the model writes first: "full" (melody and chords), "melody" or "off" (none).
            abc: A score to use instead of the model's own.

        Example:
            >>> output = model.generate(**tokenizer.encode_song("slow folk", "[Verse]\\nla la la"), seed=7)
        """
        rows = split_rows({"style": style, "lyrics": lyrics, "cot": cot, "abc": abc})
        ids, negative_ids = zip(*(self.song_prompts(**row) for row in rows), strict=True)
        names = ("input_ids", "attention_mask", "negative_prompt_ids", "negative_prompt_attention_mask")
        return BatchEncoding(dict(zip(names, _pad_left(ids) + _pad_left(negative_ids), strict=True)), tensor_type="pt")
