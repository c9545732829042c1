"""Steers a song: the grammar as a constraint on its tokens, the plan's last edits, and the audio's exact length."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ..common.audio import SAMPLING_RATE, Floats
from ..lyrics.headings import LABELS
from ..protocol_yue2 import ABC_END, EOD, FRAMES_PER_SECOND, SCORE, Sampling
from ..score.fitting import fit_tempo
from ..score.grammar import EARLIEST_END, NAMES, Cursor, Goal, Grammar
from ..score.lyrics_fit import instrumental_lyrics
from ..score.music import Meter, ScoreError
from ..score.theory import QUALITIES
from ..score.token_tree import TokenTree
from ..score.writer import VOICE_LINES
from ..song.levels import fade_out
from ..song.request import Request
from ..song.song import Song
from ..song.steering import parse_score
from ..tokenizer.tokenization_yue2 import Yue2Tokenizer

# The model writes 7 to 18 tokens a second; the rest is room for dense scores and for a byte-level vocabulary.
USUAL_TOKENS_PER_SECOND, TOKENS_PER_SECOND, LEAST_TOKENS = 18, 40, 512
# The most that one token, and that any run of tokens, can add to the cost of finishing.
TOKEN_MARGIN, GROUP_MARGIN = 160, 400
FADE_SECONDS = 1.5
INSTRUMENTAL_STYLE = "Instrumental, {}, no vocals, no singing, no choir, no spoken words"

WORDS = ["X T M L Q K", *VOICE_LINES, *LABELS, *(name + quality for name in NAMES for quality in QUALITIES)]
WORD_PIECES = {
    word[start:stop]
    for word in set(re.findall("[A-Za-z]+", " ".join(WORDS)))
    for start in range(len(word))
    for stop in range(start + 1, len(word) + 1)
}


_trees: WeakKeyDictionary[Yue2Tokenizer, TokenTree] = WeakKeyDictionary()


def could_occur(text: str) -> bool:
    if not re.fullmatch(r"""[A-Za-z0-9 \n"\[\]:^=_,'|/#()%.-]+""", text):
        return False
    return all(run in WORD_PIECES or not run.strip("ABCDEFGabcdefgzZ") for run in re.findall("[A-Za-z]+", text))


def list_candidates(tokenizer: Yue2Tokenizer) -> dict[int, str]:
    """The few thousand tokens that could occur in some score, with their texts."""
    # The dialect is ASCII, which byte-level BPE writes as it is but for these two.
    texts = {token: name.replace("Ġ", " ").replace("Ċ", "\n") for name, token in tokenizer.get_vocab().items()}
    return {token: text for token, text in texts.items() if token < EOD and could_occur(text)}


class Position(NamedTuple):
    """Where a steered score stands after some of its tokens."""

    cursor: Cursor
    length: int  # How many those are.
    forced: Sequence[int] = ()  # The tokens that have to come next.
    next_budget_check: int = 0
    cut_short: bool = False  # The token cap, not the model or the goal, brings the end.


class ScoreSteering:
    """The `Constraint` that keeps one song's score in the dialect and ends it on time.

    Args:
        given: The tokens of the score's opening, which `grammar` has already read.
    """

    def __init__(self, tokenizer: Yue2Tokenizer, grammar: Grammar, max_tokens: int, given: int = 0) -> None:
        if tokenizer not in _trees:
            _trees[tokenizer] = TokenTree(list_candidates(tokenizer))
        self.tokenizer, self.tree, self.max_tokens = tokenizer, _trees[tokenizer], max_tokens
        self.position = self._force(Position(Cursor(grammar, grammar.start), given))

    def follow(self, tokens: Sequence[int]) -> Position:
        """The position after `tokens`, which must continue those of the last call."""
        for token in tokens[self.position.length :]:
            self.position = self._advance(self.position, token)
        return self.position

    def list_choices(self, tokens: Sequence[int], draft: Sequence[int] = ()) -> list[Sequence[int]]:
        position = self.follow(tokens)
        choices = [self._find_choices(position)]
        for token in draft:
            if token == ABC_END or token not in choices[-1]:
                break
            position = self._advance(position, token)
            choices.append(self._find_choices(position))
        return choices

    def _find_choices(self, position: Position) -> Sequence[int]:
        if position.forced:
            return position.forced[:1]
        allowed = self.tree.find(position.cursor)
        return [*allowed, ABC_END] if position.cursor.may_end or not allowed else allowed

    def _advance(self, position: Position, token: int) -> Position:
        cursor = position.cursor.read(self.tokenizer.decode(token))
        if cursor is None:
            raise ScoreError("a token outside the dialect was drawn in spite of the grammar")
        position = position._replace(cursor=cursor, length=position.length + 1, forced=position.forced[1:])
        return position if position.forced else self._force(position)

    def _force(self, position: Position) -> Position:
        """Whole lines are forced as the tokenizer spells them, which a mask alone would not ensure."""
        cursor, length = position.cursor, position.length
        in_body = cursor.state.mode not in ("start", "meter", "unit", "tempo", "voices", "key")
        if in_body and length >= position.next_budget_check:
            ending = cursor.completion()
            slack = self.max_tokens - length - len(ending) - TOKEN_MARGIN
            position = position._replace(next_budget_check=length + slack - GROUP_MARGIN)
            if slack <= 0:
                return position._replace(forced=[*self.tokenizer.text_ids(ending), ABC_END], cut_short=True)
        return position._replace(forced=self.tokenizer.text_ids(text)) if (text := cursor.forced_lines) else position


def grammar_for(request: Request) -> Grammar:
    meter = None if request.meter is None else Meter.parse(request.meter)
    goal = Goal(request.audio_duration, request.planned_bpm, request.key, meter, chords=request.cot == "full")
    return Grammar(goal, None if request.abc_prefix is None else parse_score(request.abc_prefix)._music)


def steering_tokens(request: Request) -> int:
    """A cap that leaves the model free to write what it likes. With half of it, silent bars can still end the score."""
    return LEAST_TOKENS + math.ceil(TOKENS_PER_SECOND * (request.audio_duration or 0))


def score_sampling(request: Request, is_steered: bool) -> Sampling:
    """Under the grammar, a cap that the user has set is raised only if no valid score might fit in it."""
    sampling = request.abc_sampling
    if not is_steered:
        return sampling
    least = steering_tokens(request) // (1 if request.verbatim or request.has_open_cap(SCORE) else 2)
    return replace(sampling, max_tokens=max(sampling.max_tokens, least))


def music_sampling(request: Request) -> Sampling:
    """The audio is reported to end within 0.87 to 1.05 of the written length."""
    if request.audio_duration is None:
        return request.semantic_sampling
    frames = math.ceil(request.audio_duration * FRAMES_PER_SECOND + 0.05)  # The VAE gives 64 samples less.
    return replace(request.semantic_sampling, min_tokens=round(EARLIEST_END * frames), max_tokens=frames)


def finish_score(request: Request, abc: str) -> str:
    """A steered plan after its last edits."""
    score = parse_score(abc)
    if request.audio_duration is not None and grammar_for(request).tempo_is_free:
        score = fit_tempo(score, request.audio_duration)
    return (score.instrumental() if request.instrumental else score).to_abc()


def music_texts(request: Request, abc: str | None) -> tuple[str, str]:
    """The style and lyrics of the music prompt. An instrumental's lyrics are its score's labels."""
    if not request.instrumental:
        return request.style, request.lyrics
    try:
        lyrics = request.lyrics if abc is None else instrumental_lyrics(parse_score(abc)._music)
    except ScoreError:
        lyrics = request.lyrics
    return INSTRUMENTAL_STYLE.format(request.style), lyrics


def fades_out(song: Song) -> bool:
    return song.request.audio_duration is not None or bool(song.origin.get("fades_out"))


def with_duration(audio: Floats, seconds: float | None) -> Floats:
    """Faded out, and cut or padded with silence to exactly `seconds`."""
    if seconds is None:
        return audio
    samples = round(seconds * SAMPLING_RATE)
    faded = fade_out(audio[:, :samples], FADE_SECONDS)
    return np.pad(faded, ((0, 0), (0, samples - faded.shape[1])))
