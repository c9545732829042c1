"""A request as the prompts of its two token stages, and how many tokens each may draw."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ..protocol_yue2 import MUSIC, SCORE, room_for
from ..song.request import Request
from .steering import music_sampling, music_texts, score_sampling

if TYPE_CHECKING:
    from ..tokenizer.tokenization_yue2 import Yue2Tokenizer

# Room for a steered score's last edits, and for an instrumental's longer texts.
EDIT_TOKENS = 512


class Budget(NamedTuple):
    """The prompt's tokens, and the most that each phase may draw."""

    prompt: int
    score: int
    music: int


def score_prompt(tokenizer: "Yue2Tokenizer", request: Request) -> list[int]:
    return tokenizer.song_prompts(request.style, request.lyrics, request.cot).ids


def music_prompt(tokenizer: "Yue2Tokenizer", request: Request, abc: str | None, abc_ids: list[int]) -> list[int]:
    return tokenizer.song_prompts(*music_texts(request, abc), request.cot, abc_ids).ids


def token_budget(tokenizer: "Yue2Tokenizer", request: Request, context: int) -> Budget:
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
