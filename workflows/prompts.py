"""A request as the prompts of its two token stages, and how many tokens each may draw."""

import math
from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from ..common.errors import RequestError
from ..protocol_yue2 import FRAMES_PER_SECOND, MUSIC, SCORE, Sampling, chunk_ranges, room_for
from ..score import edits
from ..score.music import ScoreError
from ..score.score import Score
from ..song.request import Request
from ..song.steering import parse_score
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from .steering import USUAL_TOKENS_PER_SECOND, music_sampling, music_texts, score_sampling

# Room for a steered score's last edits, and for an instrumental's longer texts.
EDIT_TOKENS = 512
# Audio is reported to end by this share of its score's written length, so a score fits if that much music does.
LATEST_END = 1.05
# Music that passes this share of the written length, and the official cap too, is not going to end.
RUNAWAY = 1.2
SEAM_ADVICE = "a seamless song has none"


class Budget(NamedTuple):
    """The prompt's tokens, and the most that each phase may draw at one go."""

    prompt: int
    score: int
    music: int


def score_prompt(tokenizer: Yue2Tokenizer, request: Request) -> list[int]:
    return tokenizer.song_prompts(request.style, request.lyrics, request.cot).ids


def music_prompt(tokenizer: Yue2Tokenizer, request: Request, abc: str | None, abc_ids: list[int]) -> list[int]:
    return tokenizer.song_prompts(*music_texts(request, abc), request.cot, abc_ids).ids


def read_plan(abc: str | None) -> Score | None:
    """The whole bars of a song's score; None if it has no score that can be read."""
    try:
        return None if abc is None else parse_score(abc)
    except ScoreError:
        return None


def fit_context(tokenizer: Yue2Tokenizer, request: Request, score: Score, context: int) -> Score | None:
    """The score, or as many of its first bars as fit in the context together with their music; None if none do."""
    if request.audio_duration is not None or not request.has_open_cap(MUSIC):
        return score  # The user has said how long the music is.

    def take_bars(count: int) -> Score:
        return Score(edits.take_bars(score._music, range(count)))

    def is_too_long(part: Score) -> bool:
        abc = part.to_abc()
        prompt = music_prompt(tokenizer, request, abc, tokenizer.text_ids(abc))
        return len(prompt) + LATEST_END * part.seconds * FRAMES_PER_SECOND > context

    if not is_too_long(score):
        return score
    bars = bisect_left(range(1, len(score._music.bars)), True, key=lambda count: is_too_long(take_bars(count)))
    return take_bars(bars) if bars else None


def size_music(request: Request, abc: str | None, room: int) -> Sampling:
    """The music's settings. A cap that nobody has set grows with the score, within the `room` after the prompt."""
    sampling = music_sampling(request)
    if request.audio_duration is not None or not request.has_open_cap(MUSIC):
        return sampling
    score = read_plan(abc)
    wanted = 0 if score is None else math.ceil(RUNAWAY * score.seconds * FRAMES_PER_SECOND)
    return replace(sampling, max_tokens=min(max(sampling.max_tokens, wanted), max(room, sampling.min_tokens)))


def _check_length(tokenizer: Yue2Tokenizer, request: Request, prompt: int, context: int) -> None:
    """Refuse a length that cannot fit after `prompt` tokens, and name the longest that would."""
    asked, longest, score = request.audio_duration, 0.0, read_plan(request.abc)
    if asked is not None and request.needs_score:
        longest = (context - prompt - EDIT_TOKENS - 2) / (FRAMES_PER_SECOND + USUAL_TOKENS_PER_SECOND)
    elif asked is not None:
        longest = (context - prompt - 1) / FRAMES_PER_SECOND
    elif score is not None:
        part = fit_context(tokenizer, request, score, context)
        asked, longest = score.seconds, 0 if part is None else part.seconds
    if asked is not None and asked > longest:
        raise RequestError(
            f"the song cannot fit: it would last {asked:.0f} s, and with this style, lyrics and score the model's "
            f"{context} positions hold at most {max(0, math.floor(longest))} s"
        )


def token_budget(tokenizer: Yue2Tokenizer, request: Request, context: int) -> Budget:
    """Needs no weights, and refuses a request that cannot fit."""
    given = tokenizer.text_ids(request.abc or request.abc_prefix or "")
    if request.needs_score:
        prompt = len(score_prompt(tokenizer, request)) + len(given)
    else:
        prompt = len(music_prompt(tokenizer, request, request.abc, given))
    if not request.verbatim:
        _check_length(tokenizer, request, prompt, context)
    music = size_music(request, request.abc, context - prompt)
    if not request.needs_score:
        return Budget(prompt, 0, min(music.max_tokens, room_for(MUSIC, prompt, music, music, context)))
    score = score_sampling(request, request.is_steered)
    # With a duration, the score has to leave room for all of the music.
    kept = music if request.audio_duration is None else replace(music, min_tokens=music.max_tokens + EDIT_TOKENS)
    room = room_for(SCORE, prompt, score, kept, context)
    return Budget(prompt, min(score.max_tokens, room), min(music.max_tokens, context - prompt - 2))


def length_warnings(request: Request, abc: str | None, prompt_length: int, context: int) -> list[str]:
    """Whether a cap that the user has set will cut this song off, and whether it will have a seam that they allowed."""
    warnings, room = [], context - prompt_length
    frames = cap = min(size_music(request, abc, room).max_tokens, room)
    length_is_known = request.audio_duration is not None
    if not length_is_known and (score := read_plan(abc)) is not None:
        written = math.ceil(score.seconds * FRAMES_PER_SECOND)
        frames, length_is_known = min(written, cap), True
        if written > cap:
            remedy = f", or raise the cap of semantic sampling to {written} tokens" if written <= room else ""
            warnings.append(
                f"The score lasts {written / FRAMES_PER_SECOND:.0f} s and the music is capped at "
                f"{cap / FRAMES_PER_SECOND:.0f} s, so the song will be cut; shorten the score{remedy}."
            )
    if frames > 0 and not request.seamless and len(chunks := chunk_ranges(frames, prompt_length, context)) > 1:
        seam = f"it will have a seam at {chunks[0].stop / FRAMES_PER_SECOND:.0f} s; {SEAM_ADVICE}."
        if length_is_known:
            warnings.append(f"The song is longer than one acoustic chunk, so {seam}")
        else:
            warnings.append(f"If the song outlasts one acoustic chunk, {seam}")
    return warnings
