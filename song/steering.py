"""Applies a request's steering arguments to the score that it supplies. No model is needed for this."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..common.errors import RequestError, collect_warnings, warn
from ..lyrics.syllables import count_stanzas, pace_warnings
from ..score import edits
from ..score.fitting import fit_length, fit_tempo, is_on_time
from ..score.formats.reading import read_any_abc
from ..score.lyrics_fit import fit_warnings
from ..score.music import ScoreError
from ..score.reader import normalize_line_ends, spelling_warnings
from ..score.score import Score
from ..score.words import arrange_for_own_words
from .request import Request
from .style import read_tempo

CONVERT = "without verbatim, ordinary ABC is converted"
SCORE_FIELDS = ("abc", "abc_prefix")


def parse_score(text: str) -> Score:
    """Like `Score.from_abc`, but without logging its warnings, for a score that is read more than once."""
    return Score._parse(text)


def keep_spelling(request: Request, stored: str | None) -> Request:
    """`request` with the score `stored` if that is its own music, since releases may spell one score differently."""
    with suppress(ScoreError):
        if request.abc is not None and stored is not None and parse_score(request.abc) == parse_score(stored):
            return replace(request, abc=stored)
    return request


def _report_all_but_spelling(score: Score) -> Score:
    """The spelling of its keys is mended or reported later, since steering may change them."""
    later = spelling_warnings(score._music)
    return replace(score, warnings=tuple(one for one in score.warnings if one not in later))._log_warnings()


def _load_score(path: os.PathLike[str]) -> Score:
    with collect_warnings():
        score = Score.load(path)
    return _report_all_but_spelling(score)


def _convert_score(name: str, text: str) -> Score:
    """A score that was given as text, in the dialect or in any other ABC that a file may hold."""
    try:
        score = parse_score(text)
    except ScoreError:
        try:
            music, clean_text, report = read_any_abc(text)
        except ScoreError as error:
            raise ScoreError(f"{name} cannot be read as a score: {error}") from None
        score = Score(music, clean_text, ("it is converted to the model's dialect of ABC", *report))
    return _report_all_but_spelling(score)


def _suit_model(score: Score, fields: dict[str, Any], is_whole: bool) -> Score:
    """The score with its keys spelled as the model writes them, and with chords or without as `cot` asks."""
    if spelling_warnings(score._music):
        written, score = score.key, Score(edits.transpose(score._music, 0))
        if fields.get("key") is None:
            change = "its keys are" if written == score.key else f"the key {written} is now {score.key},"
            warn(f"Score: {change} spelled as the model writes it. The notes are the same.")
    if is_whole and score._music.has_guessed_labels and "lyrics" in fields and not fields.get("instrumental"):
        # The lyrics know the sections better, and `apply_steering` gives theirs to a score without labels.
        score = Score(edits.set_labels(score._music, {})) if score._music.vocal else score
    if score.has_chords and fields["cot"] == "melody":
        warn("Score: its chords are left out, since cot is 'melody'.")
        return score.without_chords()
    if is_whole and not score.has_chords and fields["cot"] == "full" and (harmonized := score.harmonize()).has_chords:
        warn("Score: it gets chords that fit its melody, since cot is 'full'. With 'melody', the model chooses them.")
        return harmonized
    return score


def take_own_words(score: Score, lyrics: str | None) -> tuple[Score, str | None]:
    """The score and the lyrics to sing. Without `lyrics`, they are the score's own, which keep to their notes."""
    if lyrics is None or (isinstance(lyrics, str) and not lyrics.strip()):
        lyrics = score.lyrics or lyrics
    own = arrange_for_own_words(score._music, lyrics) if isinstance(lyrics, str) else None
    if own and own[0] != score._music:
        return Score(own[0], None, own[1])._log_warnings(), lyrics
    return replace(score, _music=own[0]) if own else score, lyrics


def with_scores_as_text(fields: dict[str, Any]) -> dict[str, Any]:
    """Replace each score in `fields` by its text in the model's dialect. With `verbatim`, a string stays as it is.

    If `cot` is not given, it is set to match whether the score has chords. If `lyrics` is not, they are the score's.
    """
    fields, verbatim = dict(fields), fields.get("verbatim")
    for name in SCORE_FIELDS:
        score = fields.get(name)
        if isinstance(score, os.PathLike):
            score = _load_score(score)
        elif isinstance(score, str) and score.strip() and not verbatim and fields.get("cot") != "off":
            score = _convert_score(name, score)
        if isinstance(score, Score):
            if name == "abc" and not fields.get("instrumental") and not (verbatim and "lyrics" in fields):
                score, lyrics = take_own_words(score, fields.get("lyrics"))
                fields |= {} if lyrics is None else {"lyrics": lyrics}
            fields.setdefault("cot", "full" if score.has_chords else "melody")
            fields[name] = (score if verbatim else _suit_model(score, fields, name == "abc")).to_abc()
    return fields


def _set_key_and_tempo(score: Score, request: Request) -> Score:
    """The score in the key and at the tempo that the request asks for."""
    if request.meter not in (None, score.meter):
        raise RequestError(f"the score is in {score.meter}, and an existing score cannot be put into {request.meter}")
    score = score if request.key is None else score.with_key(request.key)
    return score if request.bpm is None else score.with_tempo(request.bpm)


def _needs_layout(score: Score, request: Request) -> bool:
    """Whether the score is a bare tune that has words to sing. One that was laid out has labels, and so stays."""
    if request.verbatim or request.instrumental or any(section.label for section in score.sections):
        return False
    return bool(score._music.vocal and count_stanzas(request.lyrics))


def _fit_words(score: Score, request: Request) -> Score:
    from ..score.layout import lay_out

    layout = lay_out(score._music, request.lyrics)
    # `audio_duration` may cut the tune, and without a label it would be laid out when the stored request is read again.
    if layout.is_needed or request.audio_duration is not None:
        return Score(layout.music, None, layout.report)._log_warnings()
    return score


def _fit_duration(score: Score, request: Request, is_laid_out: bool) -> Score:
    """The score at the length that the request asks for."""
    seconds = request.audio_duration
    if seconds is None:
        return score
    fitted = fit_tempo(score, seconds) if request.bpm is None else score
    if is_on_time(fitted, seconds):
        return fitted
    fitted, change = fit_length(score, seconds), "cut" if score.seconds > seconds else "repeated"
    if score.seconds < seconds and not (request.instrumental or request.verbatim):
        before, after = (fit_warnings(request.lyrics, one._music) for one in (score, fitted))
        if is_laid_out or (after and not before):  # There are no words for more sung notes.
            fitted, change = fit_length(score, seconds, sings_repeats=False), "repeated by the instrument"
    if fitted != score:
        warn(
            f"The score lasts {score.seconds:.0f} s, so bars are {change} to reach {seconds:g} s. "
            "To choose which, cut or repeat sections of the score."
        )
    return fitted


def apply_steering(request: Request, instrumental_implied: bool) -> Request:
    """`request` with its supplied score or opening edited as it asks, and a bare tune laid out for its words."""
    name = "abc" if request.abc_prefix is None else "abc_prefix"
    text = getattr(request, name)
    if text is None or (request.verbatim and not request.is_steered):
        return request
    try:
        score = parse_score(text)
    except ScoreError as error:
        if not (replace(request, instrumental=False) if instrumental_implied else request).is_steered:
            return request
        raise ScoreError(
            f"{name} cannot be steered, as it is outside the model's dialect ({error}); {CONVERT}"
        ) from None
    if score.to_abc() != normalize_line_ends(text):
        warn(f"Score: {score.warnings[-1]}.")
    score = _set_key_and_tempo(score, request)
    if name == "abc":
        needs_layout = _needs_layout(score, request)
        score = _fit_duration(_fit_words(score, request) if needs_layout else score, request, needs_layout)
        return replace(request, abc=(score.instrumental() if request.instrumental else score).to_abc())
    if request.audio_duration is not None and score.seconds >= request.audio_duration:
        raise RequestError(f"abc_prefix already lasts {score.seconds:.1f} s, so audio_duration leaves nothing to add")
    return replace(request, abc_prefix=score.to_abc().removesuffix("\n") + "\n")


def request_warnings(request: Request) -> list[str]:
    """Warnings about a request that is valid but likely to give a disappointing song."""
    warnings, bpm, sung = [], request.bpm, not request.instrumental
    if request.abc is not None:
        try:
            score = parse_score(request.abc)
        except ScoreError as error:
            return [f"the score is outside the model's dialect ({error}) and is used as it is; {CONVERT}"]
        if score.to_abc() != request.abc:
            is_whole = score.to_abc() == normalize_line_ends(request.abc)
            fault = "has line ends or a byte-order mark that the model does not write" if is_whole else "is cut off"
            warnings.append(f"the score {fault} and is used as it is; without verbatim, that is mended")
        warnings += spelling_warnings(score._music)
        if score.has_chords != (request.cot == "full"):
            warnings.append(
                f"a score {'with' if score.has_chords else 'without'} chords does not suit cot {request.cot!r}"
            )
        warnings += fit_warnings(request.lyrics, score._music) if sung else []
        bpm = score.bpm
    elif request.audio_duration is not None and sung:
        warnings += pace_warnings(request.lyrics, request.audio_duration)
    named = read_tempo(request.style)
    if named and bpm is not None and not named.slowest <= bpm <= named.fastest:
        warnings.append(f"the style says {named} and the score {bpm}, which is reported to distort the timing")
    return warnings
