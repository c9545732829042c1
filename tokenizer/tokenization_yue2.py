"""The tokenizer, which also builds a song's prompts. It needs no weights."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer
from transformers import BatchEncoding, PreTrainedTokenizerFast
from transformers.utils import cached_file

from .prompts_yue2 import INSTRUCTIONS, check_song_text, request_text
from .vocabulary_yue2 import build_backend, read_tiktoken

# Remote code in this folder cannot import the model's copy of these; a test keeps the two equal.
EOD, ABC_START, ABC_END, MUSIC_START, CONTEXT = 151643, 151847, 151848, 151851, 24576
ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
SAVED_SETTINGS = ("model_max_length", "padding_side", "truncation_side")


class Prompts(NamedTuple):
    ids: list[int]
    negative_ids: list[int]


class Budget(NamedTuple):
    prompt_tokens: int
    remaining_tokens: int  # For the score, if it is still to be written, and 25 a second of music.


def _find(source: str, name: str, hub: dict[str, Any]) -> str | None:
    return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **hub)


def _settings(source: str, name: str, hub: dict[str, Any]) -> dict[str, Any]:
    path = _find(source, name, hub)
    try:
        return {} if path is None else dict(json.loads(Path(path).read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a valid JSON object: {error}") from error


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
        **kwargs: Any,
    ) -> None:
        if tokenizer_object is not None:
            self._tokenizer = tokenizer_object
        elif tokenizer_file is not None:
            try:
                self._tokenizer = Tokenizer.from_file(os.fspath(tokenizer_file))
            except Exception as error:  # tokenizers raises nothing narrower.
                raise ValueError(f"{tokenizer_file} is cut off or damaged: {error}") from error
        elif vocab_file is not None:
            self._tokenizer = build_backend(read_tiktoken(Path(vocab_file)))
        else:
            raise ValueError("Yue2Tokenizer needs a vocabulary: use from_pretrained(), or pass vocab_file")
        if self._tokenizer.token_to_id("<abc>") != ABC_START:
            raise ValueError(f"{tokenizer_file or 'this'} is another model's vocabulary: <abc> is not {ABC_START}")
        defaults = {"pad_token": "<|endoftext|>", "model_max_length": CONTEXT, "split_special_tokens": True}
        super().__init__(**defaults | kwargs)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **options: Any) -> "Yue2Tokenizer":
        """Load the vocabulary of a folder or Hub repository, or of the one that its config.json points at."""
        source = os.fspath(pretrained_model_name_or_path)
        access = {name: options[name] for name in ACCESS_OPTIONS if name in options}
        hub = access | {name: options[name] for name in ("revision", "subfolder") if options.get(name)}
        pointer = _settings(source, "config.json", hub)
        repo = options.get("weights_repo") or pointer.get("weights_repo")
        revision = options.get("weights_revision") or pointer.get("weights_revision")
        if repo or revision:
            source, hub = os.fspath(repo or source), access | ({"revision": revision} if revision else {})

        for argument in ("vocab_file", "tokenizer_file"):
            if path := _find(source, cls.vocab_files_names[argument], hub):
                settings = _settings(source, "tokenizer_config.json", hub) | options
                kept = {name: settings[name] for name in SAVED_SETTINGS if name in settings}
                kept[argument] = path
                tokenizer = cls(**kept)
                tokenizer.name_or_path = source
                return tokenizer
        if not Path(source).is_dir():
            cached_file(source, "qwen.tiktoken", **hub)  # Raises the Hub's own reason, such as a refusal.
        raise FileNotFoundError(f"{source} has no vocabulary: neither qwen.tiktoken nor tokenizer.json")

    def _decode(self, token_ids: Any, *args: Any, **kwargs: Any) -> str:
        # The music's markers and the codec tokens have no text.
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return super()._decode([token for token in ids if 0 <= token < MUSIC_START], *args, **kwargs)

    def text_ids(self, text: str) -> list[int]:
        """The ids of `text` alone, whatever padding or truncation an earlier call asked for."""
        return self.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def song_prompts(
        self, style: str, lyrics: str, cot: str = "full", abc: str | Sequence[int] | None = None
    ) -> Prompts:
        """One song's prompt and negative prompt. `abc` is a score's text, or its ids exactly as drawn."""
        drawn = isinstance(abc, list | tuple)
        check_song_text(style, lyrics, cot, None if drawn else abc)
        if drawn and not all(isinstance(token, int) and 0 <= token < EOD for token in abc or ()):
            raise ValueError(f"a score's ids must be integers from 0 to {EOD - 1}")
        request = [EOD, *self.text_ids(request_text(style, lyrics, cot))]
        instruction = [EOD, *self.text_ids(INSTRUCTIONS[cot])]
        if cot == "off":
            if abc:
                raise ValueError("cot='off' uses no score, so it cannot go with abc")
            return Prompts([*request, ABC_START, ABC_END, MUSIC_START], [*instruction, MUSIC_START])
        score = self.text_ids(abc) if isinstance(abc, str) else abc
        ending = [ABC_START] if score is None else [ABC_START, *score, ABC_END, MUSIC_START]
        return Prompts(request + ending, instruction + ending)

    def song_budget(self, style: str, lyrics: str, cot: str = "full", abc: str | None = None) -> Budget:
        """The prompt's exact length, and the positions left after it (negative if it is too long)."""
        length = len(self.song_prompts(style, lyrics, cot, abc).ids)
        return Budget(length, CONTEXT - length)

    def encode_song(
        self,
        style: str | Sequence[str],
        lyrics: str | Sequence[str],
        cot: str | Sequence[str] = "full",
        abc: str | Sequence[str | None] | None = None,
    ) -> BatchEncoding:
        """The inputs of `generate()`. Lists make a batch, padded on the left."""
        fields: dict[str, Any] = {"style": style, "lyrics": lyrics, "cot": cot, "abc": abc}
        sizes = {name: len(value) for name, value in fields.items() if isinstance(value, list | tuple)}
        if len(set(sizes.values())) > 1 or 0 in sizes.values():
            raise ValueError(f"the lists of a batch must be equally long and not empty, not {sizes}")
        songs = [
            self.song_prompts(**{name: value[row] if name in sizes else value for name, value in fields.items()})
            for row in range(max(sizes.values(), default=1))
        ]
        inputs = {}
        for names, rows in (
            (("input_ids", "attention_mask"), [song.ids for song in songs]),
            (
                ("negative_prompt_ids", "negative_prompt_attention_mask"),
                [song.negative_ids for song in songs],
            ),
        ):
            width = max(map(len, rows))
            inputs[names[0]] = [[EOD] * (width - len(row)) + row for row in rows]
            inputs[names[1]] = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        return BatchEncoding(inputs, tensor_type="pt")


Yue2Tokenizer.register_for_auto_class()
