"""Ranks the takes of one prompt, by how well their lyrics are recognized or by the user's function."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, SupportsFloat

import torch

from ..common.audio_input import read_audio
from ..common.checks import check_integer
from ..common.errors import RequestError
from ..lyrics.words import UNSPACED, lyric_lines, split_units
from ..protocol_yue2 import MAX_TAKES
from ..song.song import Song
from .loops import drop_loops
from .recognition import RATE, Recognizer, RecognizerSource, is_silent

# What Whisper writes over music without a voice. It learned them from the subtitles of videos' closing music.
FILLERS = (
    *("thank you", "thank you very much", "thanks for watching", "thank you for watching", "you", "bye", "music"),
    *("the end", "please subscribe", "谢谢", "谢谢观看", "谢谢大家", "ご視聴ありがとうございました", "감사합니다"),
)


def _drop_fillers(transcript: str, wanted: list[str]) -> list[str]:
    """The transcript's units, less each sentence that only repeats a filler which the lyrics do not have."""
    lyrics = f" {' '.join(wanted)} "
    fillers = [filler for filler in map(split_units, FILLERS) if f" {' '.join(filler)} " not in lyrics]
    return [
        unit
        for sentence in map(split_units, re.split("[.!?。！？♪]", transcript))
        if not any(sentence == filler * (len(sentence) // len(filler)) for filler in fillers)
        for unit in sentence
    ]


def lyric_error(lyrics: str, transcript: str) -> dict[str, Any]:
    """Edits for each word or character of the lyrics; without lyrics, the number of words that were heard."""
    from rapidfuzz.distance import Levenshtein

    # A phrase that the lyrics really repeat for as long as a loop counts once on both sides.
    wanted = drop_loops(split_units(" ".join(lyric_lines(lyrics))))
    heard = drop_loops(_drop_fillers(transcript, wanted))
    if not wanted:
        return {"score": len(heard)}
    characters = sum(bool(re.match(f"[{UNSPACED}]", one)) for one in wanted)
    unit = "character" if 2 * characters > len(wanted) else "word"
    return {"error": Levenshtein.distance(wanted, heard) / len(wanted), "unit": unit}


def _find_flaw(song: Song) -> str | None:
    if song.audio is None:
        return "unfinished"
    return "silent" if is_silent(song.audio) else "truncated" if song.truncated else None


class Judge:
    """Loads the recognizer at once, so that a wrong name costs no song."""

    def __init__(
        self,
        recognizer: RecognizerSource = None,
        language: str | None = None,
        rank: Callable[[Song], float] | None = None,
        device: torch.device | str = "cpu",
        offline: bool = False,
    ) -> None:
        if rank is not None and not callable(rank):
            raise RequestError(f"rank must be a function of a Song, not {type(rank).__name__}")
        if rank is not None and (recognizer is not None or language is not None):
            raise RequestError("rank replaces speech recognition, so recognizer and language cannot go with it")
        self.measure = Recognizer(recognizer, language, device, offline) if rank is None else rank

    def rank(self, takes: list[Song]) -> list[Song]:
        """Copies with `ranking` filled, best first. Equal takes keep their order."""
        finished = {index: song for index, song in enumerate(takes) if song.audio is not None and song.audio.size}
        if isinstance(self.measure, Recognizer):
            found = _recognize(self.measure, finished)
        else:
            found = {index: {"score": _check_score(self.measure(song))} for index, song in finished.items()}
        records = [{**found.get(index, {}), "last_because": _find_flaw(song)} for index, song in enumerate(takes)]

        def badness(index: int) -> tuple[int, float]:
            record = records[index]
            tier = (None, "truncated", "silent", "unfinished").index(record["last_because"])
            return tier, record.get("error", record.get("score", 0))

        order = sorted(range(len(takes)), key=badness)
        return [replace(takes[at], ranking={"place": place, **records[at]}) for place, at in enumerate(order, 1)]


def make_judge(
    best_of: int | None,
    recognizer: RecognizerSource,
    language: str | None,
    rank: Callable[[Song], float] | None,
    last_stage: str,
    num_waveforms_per_prompt: int,
    device: torch.device,
    offline: bool,
) -> Judge | None:
    """Checks the pipeline's arguments for choosing a take. None if they ask for no choice."""
    if best_of is None:
        if any(setting is not None for setting in (recognizer, language, rank)):
            raise RequestError("recognizer, language and rank go with best_of")
        return None
    check_integer("best_of", best_of, 1, MAX_TAKES)
    if last_stage != "vae" or num_waveforms_per_prompt != 1:
        raise RequestError("best_of cannot go with output_type='latent', stop_after or num_waveforms_per_prompt")
    return Judge(recognizer, language, rank, device, offline)


def _check_score(value: SupportsFloat) -> float:
    try:
        score = math.fsum([value])  # Takes numpy's and torch's numbers, and unlike float() no string.
    except (TypeError, ValueError):
        raise RequestError(f"rank must return one number, not {value!r:.60}") from None
    if not math.isfinite(score):
        raise RequestError(f"rank must return a finite number, not {score}")
    return score


def _recognize(recognizer: Recognizer, songs: dict[int, Song]) -> dict[int, dict[str, Any]]:
    if not songs:
        return {}
    request = next(iter(songs.values())).request
    lyrics = "" if request.instrumental else request.lyrics
    audios = {
        index: read_audio((song.audio, song.sampling_rate), RATE, 1)[0]
        for index, song in songs.items()
        if song.audio is not None
    }
    language = recognizer.detect_language(list(audios.values()), lyrics)
    texts = {index: recognizer.text(audio, language) for index, audio in audios.items()}
    return {at: {**lyric_error(lyrics, text), "transcript": text, "language": language} for at, text in texts.items()}
