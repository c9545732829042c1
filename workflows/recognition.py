"""Speech recognition with Whisper, through transformers."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from transformers import AutoConfig, AutoProcessor, BatchFeature, LogitsProcessorList, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ..common.audio import Floats
from ..common.errors import RequestError
from ..common.hub import Place
from ..lyrics.words import UNSPACED, languages_by_script, split_units
from .line_matching import warp
from .loops import LOOP_TOKENS, LOOP_WORDS, LoopStopper, find_loops

if TYPE_CHECKING:
    from transformers import Pipeline

# A Whisper model's Hub id or folder, a transformers pipeline of one, or None for the default.
RecognizerSource: TypeAlias = "str | os.PathLike[str] | Pipeline | None"

DEFAULT_RECOGNIZER = "openai/whisper-large-v3-turbo"
RATE = 16_000
WINDOW_SECONDS = 30
WINDOW = WINDOW_SECONDS * RATE
FRAME_SECONDS = 0.02  # Of the encoder's output.
# Words are timed this much at a time, since transformers keeps the scores and attention maps of every window.
BLOCK = 4 * WINDOW
SILENT_RMS = 1e-3  # -60 dBFS
# Whisper writes sounds as "[Music]" or "(applause)".
SOUND = re.compile(r"\[[^\[\]]{0,40}\]|\([^()]{0,40}\)|（[^（）]{0,40}）")
LANGUAGE_WINDOWS = 6
# Attention shows where a token ends. What comes before this much of it is the pause before the word.
ONSET_SECONDS = 0.6


class TimedText(NamedTuple):
    """A word or a line. Its times are in seconds."""

    text: str
    start: float
    end: float


class ForcedLine(NamedTuple):
    timed: TimedText
    likelihood: float  # The mean log-probability of its tokens.


def is_silent(audio: Floats) -> bool:
    return not audio.size or not np.sqrt(np.mean(np.square(audio))) >= SILENT_RMS


def language_code(language: str | None) -> str | None:
    if language is None:
        return None
    if not isinstance(language, str):
        raise RequestError(f"language must be a string such as 'en', not {type(language).__name__}")
    name = language.strip().lower()
    code = TO_LANGUAGE_CODE.get(name, re.split("[-_]", name)[0])
    if code not in LANGUAGES:
        raise RequestError(
            f"Whisper knows no language {language!r:.60}; give a code or a name, such as 'zh' or 'Spanish'"
        )
    return code


class Recognizer:
    """`source` is a Hub id, a folder or a transformers pipeline, which is not moved. Audio is mono at RATE."""

    def __init__(
        self,
        source: RecognizerSource = None,
        language: str | None = None,
        device: torch.device | str = "cpu",
        offline: bool = False,
    ) -> None:
        self.language = language_code(language)
        source = DEFAULT_RECOGNIZER if source is None else source
        if isinstance(source, str | os.PathLike):
            self._load(os.fspath(source), device, offline)
        elif getattr(source, "type", None) == "seq2seq_whisper":
            self.model, self.extractor, self.tokenizer = source.model, source.feature_extractor, source.tokenizer
        else:
            raise RequestError(
                f"recognizer must be a Hub id, a folder or a transformers pipeline of Whisper, not {source!r:.60}"
            )
        settings = self.model.generation_config
        ids = getattr(settings, "lang_to_id", None) if getattr(settings, "is_multilingual", True) else None
        self.language_ids: dict[str, int] = {token[2:-2]: number for token, number in (ids or {}).items()}
        if self.language not in (None, *(self.language_ids or ["en"])):
            raise RequestError(
                f"this recognizer does not know the language {language!r}; use a newer, multilingual one"
            )

    def _load(self, source: str, device: torch.device | str, offline: bool) -> None:
        source = str(folder) if (folder := Path(source).expanduser()).is_dir() else source
        try:
            path = Place(source, {"local_files_only": offline}).get_loader_path()
            config = AutoConfig.from_pretrained(path, trust_remote_code=False)
            if config.model_type != "whisper":
                raise RequestError(f"it is a {config.model_type!r} model, not Whisper")
            processor = AutoProcessor.from_pretrained(path, trust_remote_code=False)
            dtype = torch.float16 if torch.device(device).type == "cuda" else torch.float32
            model = WhisperForConditionalGeneration.from_pretrained(path, use_safetensors=True, dtype=dtype)
        except (OSError, ValueError) as error:
            kind = OSError if isinstance(error, OSError) else RequestError
            where = " from the files that are already downloaded" if offline else ""
            raise kind(f"cannot load the recognizer {source!r}{where}: {str(error).strip().splitlines()[0]}") from error
        self.model, self.extractor, self.tokenizer = model.to(device), processor.feature_extractor, processor.tokenizer

    def _features(self, audio: Floats) -> BatchFeature:
        whole = {"truncation": False, "padding": "longest"} if len(audio) > WINDOW else {}
        features = self.extractor(audio, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        return features.to(self.model.device, self.model.dtype)

    def _decode(self, tokens: list[int]) -> str:
        words = [token for token in tokens if token < self.tokenizer.eos_token_id]
        return self.tokenizer.decode(words, clean_up_tokenization_spaces=False)

    @torch.inference_mode()
    def detect_language(self, recordings: Sequence[Floats], lyrics: str = "") -> str:
        """One language for all. Whisper's own detection hears only the first 30 s, which may be all intro."""
        if self.language or not self.language_ids:
            return self.language or "en"
        codes = [code for code in languages_by_script(lyrics) if code in self.language_ids] or list(self.language_ids)
        windows = [audio[at : at + WINDOW] for audio in recordings for at in range(0, len(audio), WINDOW)]
        windows = [window for window in windows if not is_silent(window)]
        if len(codes) == 1 or not windows:
            return codes[0]
        start = torch.tensor([[self.model.generation_config.decoder_start_token_id]], device=self.model.device)
        votes = torch.zeros(len(codes))
        for index in np.unique(np.linspace(0, len(windows) - 1, LANGUAGE_WINDOWS).round().astype(int)):
            logits = self.model(self._features(windows[index]).input_features, decoder_input_ids=start).logits
            # Over the whole vocabulary, so that a window without a voice gives its vote to "no speech".
            votes += logits[0, -1].float().softmax(-1)[[self.language_ids[code] for code in codes]].cpu()
        return codes[int(votes.argmax())]

    def _generate(self, audio: Floats, language: str, **options: object) -> list[dict[str, Any]]:
        features = self._features(audio)
        if self.language_ids:
            options |= {"language": language, "task": "transcribe"}
        stopper = LoopStopper(self.tokenizer.eos_token_id, self.model.generation_config.no_timestamps_token_id + 1)
        options["logits_processor"] = LogitsProcessorList([stopper])
        # Greedy, and each window on its own: the same audio gives the same words, and one bad window stays one.
        return self.model.generate(
            **features, return_timestamps=True, return_segments=True, num_beams=1, temperature=0.0, **options
        )["segments"][0]

    def text(self, audio: Floats, language: str) -> str:
        if is_silent(audio):
            return ""
        pieces = [self._decode(one["tokens"].tolist()) for one in self._generate(audio, language)]
        return " ".join(SOUND.sub(" ", " ".join(pieces)).split())

    def words(self, audio: Floats, language: str) -> list[TimedText]:
        """What is heard, without the recognizer's loops."""
        if not getattr(self.model.generation_config, "alignment_heads", None):
            raise RequestError("this recognizer cannot time words: its generation_config.json has no alignment_heads")
        if is_silent(audio):
            return []
        words: list[TimedText] = []
        offset = 0
        while offset < len(audio):
            found, used = self._words_in_block(audio[offset : offset + BLOCK], language, offset + BLOCK >= len(audio))
            words += [TimedText(text, start + offset / RATE, end + offset / RATE) for text, start, end in found]
            offset += used
        return [word for word in words if word.start < len(audio) / RATE]

    @torch.inference_mode()
    def force_lines(self, audio: Floats, language: str, lines: list[str], start: float, end: float) -> list[ForcedLine]:
        """Time known lines in one window of the audio, by the attention that the decoder pays as it reads them.

        Lines that the decoder has no room for are left out.
        """
        settings, end_token = self.model.generation_config, self.tokenizer.eos_token_id
        task = [self.language_ids[language], settings.task_to_id["transcribe"]] if self.language_ids else []
        prompt = [settings.decoder_start_token_id, *task, settings.no_timestamps_token_id]
        encoded = self.tokenizer([f" {line}" for line in lines], add_special_tokens=False).input_ids
        encoded = [[token for token in tokens if token < end_token] for tokens in encoded]
        room = self.model.config.max_target_positions - len(prompt)
        edges = [edge for edge in accumulate(map(len, encoded), initial=0) if edge <= room]
        if not (tokens := list(chain(*encoded))[: edges[-1]]):
            return []
        window = audio[round(start * RATE) : round(end * RATE)][:WINDOW]
        ids = torch.tensor([prompt + tokens], device=self.model.device)
        with self._cross_attention_maps():
            output = self.model(self._features(window).input_features, decoder_input_ids=ids, output_attentions=True)
        # Row n predicts token n, and the last row takes whatever follows the words.
        rows, frames = slice(len(prompt) - 1, None), max(1, round(len(window) / RATE / FRAME_SECONDS))
        maps = torch.stack([output.cross_attentions[layer][0, head] for layer, head in settings.alignment_heads])
        maps = maps[:, rows, :frames].float()
        maps = (maps - maps.mean(1, keepdim=True)) / (maps.std(1, keepdim=True) + 1e-9)
        ends = [start + FRAME_SECONDS * frame for frame in [0, *warp(maps.mean(0).double().cpu().numpy())]]
        likelihoods = output.logits[0, rows].float().log_softmax(-1)[range(len(tokens)), tokens]
        return [
            ForcedLine(
                TimedText(line, max(ends[first], ends[first + 1] - ONSET_SECONDS), ends[stop]),
                float(likelihoods[first:stop].mean()),
            )
            for line, (first, stop) in zip(lines, pairwise(edges), strict=False)
        ]

    @contextmanager
    def _cross_attention_maps(self) -> Iterator[None]:
        """The times are read from the decoder's attention. The encoder's maps would take gigabytes for each window."""
        attention = self.model.config._attn_implementation
        hook = self.model.get_encoder().register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"output_attentions": False}), with_kwargs=True
        )
        try:
            self.model.set_attn_implementation("eager")
            yield
        finally:
            hook.remove()
            self.model.set_attn_implementation(attention)

    def _words_in_block(self, audio: Floats, language: str, is_last: bool) -> tuple[list[TimedText], int]:
        """The words, and the number of samples that they account for."""
        with self._cross_attention_maps():
            segments = self._generate(audio, language, return_token_timestamps=True)
        used = len(audio)
        if not is_last:
            # A segment in the last window may be cut off by the block's end, so the next block hears it again.
            segments = [one for one in segments if float(one["start"]) * RATE < len(audio) - WINDOW]
            used = max([len(audio) - WINDOW, *(round(float(one["end"]) * RATE) for one in segments)])
        windows = groupby(segments, lambda one: id(one["result"]))
        return [word for _, window in windows for word in self._words_in_window(list(window))], used

    def _words_in_window(self, segments: list[dict[str, Any]]) -> list[TimedText]:
        words = [word for segment in segments for word in self._words_of(segment)]
        tokens = [token for one in segments for token in one["tokens"].tolist() if token < self.tokenizer.eos_token_id]
        was_stopped = bool(find_loops(tokens, LOOP_TOKENS))
        looped = find_loops([tuple(split_units(word.text)) for word in words], 0 if was_stopped else LOOP_WORDS)
        # What follows the end of a stopped window is heard again.
        end = float(segments[-1]["end"]) if was_stopped else np.inf
        return [word for at, word in enumerate(words) if at not in looped and word.start < end]

    def _words_of(self, segment: dict[str, Any]) -> list[TimedText]:
        words: list[TimedText] = []
        pending: list[int] = []
        start = float(segment["start"])
        for token, end in zip(segment["tokens"].tolist(), segment["token_timestamps"].tolist(), strict=True):
            if token < self.tokenizer.eos_token_id:
                pending.append(token)
                text = self._decode(pending)
                if text.endswith("\ufffd") and len(pending) < 4:  # Part of a character's bytes.
                    continue
                if words and not re.match(f"[\\s{UNSPACED}]", text):
                    # Punctuation takes up the pause after a word.
                    spoken = any(one.isalnum() for one in text)
                    words[-1] = TimedText(words[-1].text + text, words[-1].start, end if spoken else words[-1].end)
                else:
                    words.append(TimedText(text, min(max(start, end - ONSET_SECONDS), end), end))
            pending, start = [], end
        sounds = [match.span() for match in SOUND.finditer("".join(word.text for word in words))]
        ends = np.cumsum([len(word.text) for word in words])
        return [word for word, at in zip(words, ends, strict=True) if not any(a < at <= b for a, b in sounds)]
