"""Steers a song: the grammar as a logits processor, the plan's last edits, and the audio's exact length."""

import math
import re
from collections import deque
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..common.audio import SAMPLING_RATE, Floats
from ..lyrics.headings import LABELS
from ..protocol_yue2 import ABC_END, EOD, FRAMES_PER_SECOND, SCORE, Sampling
from ..score.fitting import fit_tempo
from ..score.grammar import EARLIEST_END, NAMES, Cursor, Goal, Grammar
from ..score.lyrics_fit import instrumental_lyrics
from ..score.music import Meter, ScoreError
from ..score.theory import QUALITIES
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


class Candidates(NamedTuple):
    """The few thousand tokens that could occur in some score."""

    ids: Tensor
    texts: list[str]
    initials: npt.NDArray[np.intp]  # For each token, the index of its first character in `alphabet`.
    alphabet: list[str]


_candidates: WeakKeyDictionary[Yue2Tokenizer, Candidates] = WeakKeyDictionary()


def could_occur(text: str) -> bool:
    if not re.fullmatch(r"""[A-Za-z0-9 \n"\[\]:^=_,'|/#()%.-]+""", text):
        return False
    return all(run in WORD_PIECES or not run.strip("ABCDEFGabcdefgzZ") for run in re.findall("[A-Za-z]+", text))


def candidates_of(tokenizer: Yue2Tokenizer) -> Candidates:
    if tokenizer not in _candidates:
        # The dialect is ASCII, which byte-level BPE writes as it is but for these two.
        spelled = {name.replace("Ġ", " ").replace("Ċ", "\n"): token for name, token in tokenizer.get_vocab().items()}
        kept = sorted((token, text) for text, token in spelled.items() if token < EOD and could_occur(text))
        ids, texts = zip(*kept, strict=True)
        alphabet = sorted({text[0] for text in texts})
        initials = np.array([alphabet.index(text[0]) for text in texts])
        _candidates[tokenizer] = Candidates(torch.tensor(ids, device="cpu"), list(texts), initials, alphabet)
    return _candidates[tokenizer]


class ScoreSteering(LogitsProcessor):
    """Keeps one song's score in the dialect and ends it on time.

    Candidates are tried from the best down until `top_k` have passed, which is all that top-k would keep.

    Args:
        given: The tokens of the score's opening, which `grammar` has already read.
        prompt_length: The tokens of `input_ids` before the score.
    """

    # Tells the token engine that the ids are wanted on the CPU, so that nothing waits for the device.
    cpu_input_ids = True

    def __init__(
        self, tokenizer: Yue2Tokenizer, grammar: Grammar, sampling: Sampling, given: int = 0, prompt_length: int = 0
    ) -> None:
        self.tokenizer, self.sampling, self.prompt_length = tokenizer, sampling, prompt_length
        self.seen = given  # The score's tokens that the cursor has read.
        self.candidates, self.cursor = candidates_of(tokenizer), Cursor(grammar, grammar.start)
        self.forced: deque[int] = deque()
        self.next_budget_check = 0
        self.cut_short = False  # The token cap, not the model or the goal, brought the end.

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for token in input_ids[0][self.prompt_length + self.seen :]:
            cursor = self.cursor.read(self.tokenizer.decode(int(token)))
            if cursor is None:
                raise ScoreError("a token outside the dialect was drawn in spite of the grammar")
            self.cursor, self.seen = cursor, self.seen + 1
        if not self.forced:
            self.forced.extend(self._forced_tokens())
        masked = torch.full_like(scores, -torch.inf)
        allowed = [] if self.forced else self._best_allowed(scores[0])
        if allowed:
            if self.cursor.may_end:
                allowed.append(ABC_END)
            masked[0, allowed] = scores[0, allowed]
        else:
            masked[0, self.forced.popleft() if self.forced else ABC_END] = 0
        return masked

    def _forced_tokens(self) -> list[int]:
        """Whole lines are forced as the tokenizer spells them, which a mask alone would not ensure."""
        in_body = self.cursor.state.mode not in ("start", "meter", "unit", "tempo", "voices", "key")
        if in_body and self.seen >= self.next_budget_check:
            ending = self.cursor.completion()
            slack = self.sampling.max_tokens - self.seen - len(ending) - TOKEN_MARGIN
            self.next_budget_check = self.seen + slack - GROUP_MARGIN
            if slack <= 0:
                self.cut_short = True
                return [*self.tokenizer.text_ids(ending), ABC_END]
        return self.tokenizer.text_ids(text) if (text := self.cursor.forced_lines) else []

    def _best_allowed(self, scores: Tensor) -> list[int]:
        ids, texts, initials, alphabet = self.candidates
        # Before the scores are read, so that a GPU is still computing them meanwhile.
        possible = np.flatnonzero(np.array([self.cursor.step(one) is not None for one in alphabet])[initials])
        values = scores[ids.to(scores.device)].cpu().numpy()
        if not np.isfinite(values.max()):
            return ids.tolist()  # The draw reports it, for this song alone.
        allowed: list[int] = []
        for index in possible[np.argsort(-values[possible], kind="stable")].tolist():
            if 0 < self.sampling.top_k <= len(allowed) and values[index] < values[allowed[-1]]:
                break
            if self.cursor.read(texts[index]) is not None:
                allowed.append(index)
        return ids[allowed].tolist()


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
