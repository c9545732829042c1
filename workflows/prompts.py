"""A request as the prompts of its two token stages, and how many tokens each may draw."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ..protocol_yue2 import FRAMES_PER_SECOND, MUSIC, SCORE, chunk_ranges, room_for
from ..score.music import ScoreError
from ..song.request import Request
from ..song.steering import parse_score
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer
from .steering import music_sampling, music_texts, score_sampling

# Room for a steered score's last edits, and for an instrumental's longer texts.
EDIT_TOKENS = 512
SEAM_ADVICE = "seamless=True (--seamless) solves it without one"


class Budget(NamedTuple):
    """The prompt's tokens, and the most that each phase may draw."""

    prompt: int
    score: int
    music: int


def score_prompt(tokenizer: Yue2Tokenizer, request: Request) -> list[int]:
    return tokenizer.song_prompts(request.style, request.lyrics, request.cot).ids


def music_prompt(tokenizer: Yue2Tokenizer, request: Request, abc: str | None, abc_ids: list[int]) -> list[int]:
    return tokenizer.song_prompts(*music_texts(request, abc), request.cot, abc_ids).ids


def token_budget(tokenizer: Yue2Tokenizer, request: Request, context: int) -> Budget:
    """Needs no weights, and refuses a request that cannot fit."""
    music, given = music_sampling(request), tokenizer.text_ids(request.abc or request.abc_prefix or "")
    if not request.needs_score:
        prompt = len(music_prompt(tokenizer, request, request.abc, given))
        return Budget(prompt, 0, min(music.max_tokens, room_for(MUSIC, prompt, music, music, context)))
    prompt, score = len(score_prompt(tokenizer, request)) + len(given), score_sampling(request)
    # With a duration, the score has to leave room for all of the music.
    kept = music if request.audio_duration is None else replace(music, min_tokens=music.max_tokens + EDIT_TOKENS)
    room = room_for(SCORE, prompt, score, kept, context)
    return Budget(prompt, min(score.max_tokens, room), min(music.max_tokens, context - prompt - 2))


def length_warnings(request: Request, abc: str | None, prompt_length: int, context: int) -> list[str]:
    """Whether the song of this music prompt will be cut off by its cap, or have a seam between acoustic chunks."""
    warnings, limit, room = [], music_sampling(request).max_tokens, context - prompt_length
    frames = cap = min(limit, room)
    length_is_known = request.audio_duration is not None
    with suppress(ScoreError):
        if abc is not None and not length_is_known:
            written = math.ceil(parse_score(abc).seconds * FRAMES_PER_SECOND)
            frames, length_is_known = min(written, cap), True
            if written > cap:
                remedy = f", or raise semantic_sampling max_tokens to {written}" if written <= room else ""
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
