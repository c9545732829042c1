"""Speech recognition with Whisper, through transformers."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from transformers import AutoConfig, AutoProcessor, BatchFeature, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from ..common.audio import Floats
from ..common.errors import RequestError
from ..common.hub import Place
from ..lyrics.words import UNSPACED, languages_by_script

if TYPE_CHECKING:
    from transformers import Pipeline

# A Whisper model's Hub id or folder, a transformers pipeline of one, or None for the default.
RecognizerSource: TypeAlias = "str | os.PathLike[str] | Pipeline | None"

DEFAULT_RECOGNIZER = "openai/whisper-large-v3-turbo"
RATE = 16_000
WINDOW = 30 * RATE
# Words are timed this much at a time, since transformers keeps the scores and attention maps of every window.
BLOCK = 4 * WINDOW
SILENT_RMS = 1e-3  # -60 dBFS
# Whisper writes sounds as "[Music]" or "(applause)".
SOUND = re.compile(r"\[[^\[\]]{0,40}\]|\([^()]{0,40}\)|（[^（）]{0,40}）")
LANGUAGE_WINDOWS = 6
USUAL_WORD_SECONDS = 0.5


class TimedText(NamedTuple):
    """A word or a line. Its times are in seconds."""

    text: str
    start: float
    end: float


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
        return words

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
        words: list[TimedText] = []
        window = None
        for segment in segments:
            if not (found := self._words_of(segment)):
                continue
            if segment["result"] is not window:
                # The alignment stretches a window's first word back to the window's start, over any intro.
                usual = float(np.median([word.end - word.start for word in found[1:]] or [USUAL_WORD_SECONDS]))
                found[0] = found[0]._replace(start=max(found[0].start, found[0].end - usual))
            words += found
            window = segment["result"]
        return words, used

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
                    words.append(TimedText(text, min(start, end), end))
            pending, start = [], end
        sounds = [match.span() for match in SOUND.finditer("".join(word.text for word in words))]
        ends = np.cumsum([len(word.text) for word in words])
        return [word for word, at in zip(words, ends, strict=True) if not any(a < at <= b for a, b in sounds)]
