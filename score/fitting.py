"""Fits a finished score to a wanted length."""

from dataclasses import replace
from itertools import chain, cycle

from . import edits
from .music import MAX_BPM, QUARTER, Music
from .score import Score

MAX_TEMPO_CHANGE = 0.15


def is_on_time(score: Score, seconds: float) -> bool:
    """Whether the score lasts `seconds`, to within 2% or half of its last bar."""
    music = score._music
    return abs(score.seconds - seconds) <= max(0.02 * seconds, music.seconds_at(music.bars[-1].meter.ticks) / 2)


def fit_tempo(score: Score, seconds: float) -> Score:
    """The score at the tempo that makes it last `seconds`.

    It is unchanged if it is on time already, or if the tempo would change too much.
    """
    bpm = round(score.bpm * score.seconds / seconds)
    small = abs(bpm - score.bpm) <= MAX_TEMPO_CHANGE * score.bpm and bpm <= MAX_BPM
    return score.with_tempo(bpm) if small and not is_on_time(score, seconds) else score


def _count_ticks(music: Music, bars: range) -> int:
    return music.bar_starts[bars.stop] - music.bar_starts[bars.start]


def _shorten_ends(music: Music, intro: range, outro: range, excess: float) -> tuple[range, range]:
    """The intro gives way first, from its start, and then an unsung outro. The bar of an upbeat stays."""
    first_sung = music.find_bar(music.vocal[0].start) if music.vocal else intro.stop
    while intro and intro.start < first_sung and excess > _count_ticks(music, intro[:1]) / 2:
        intro, excess = intro[1:], excess - _count_ticks(music, intro[:1])
    # The outro is only given up if that saves all the singing.
    is_unsung = music.vocal and music.vocal[-1].end <= music.bar_starts[outro.start]
    while is_unsung and outro and _count_ticks(music, outro[-1:]) / 2 < excess <= _count_ticks(music, outro):
        outro, excess = outro[:-1], excess - _count_ticks(music, outro[-1:])
    return intro, outro


def fit_length(score: Score, seconds: float, sings_repeats: bool = True) -> Score:
    """The score brought to `seconds` by shortening its intro, and by leaving out or repeating bars before its outro.

    Without `sings_repeats`, the instrument plays the bars that are added.
    """
    music, sections, wanted = score._music, score.sections, seconds * score.bpm / 60 * QUARTER
    first, last, end = sections[0], sections[-1], len(music.bars)
    keeps_outro = len(sections) > 1 and last.label == "outro" and last.end - last.start <= seconds / 3
    outro = last.bars if keeps_outro else range(end, end)
    unsung = music.find_bar(music.vocal[0].start) if music.vocal else 0
    start = max(unsung, first.bars.stop if first.label == "intro" else 0)
    body = range(start if start < outro.start else 0, outro.start)
    intro, outro = _shorten_ends(music, range(body.start), outro, music.bar_starts[-1] - wanted)

    spans: list[range] = []
    left = wanted - _count_ticks(music, outro)
    for bar in chain(intro, cycle(body)):
        if spans and left < music.bars[bar].meter.ticks / 2:
            break
        spans.append(range(bar, bar + 1))
        left -= music.bars[bar].meter.ticks
    once = len(spans) if sings_repeats else len(intro) + len(body)
    parts = [edits.join_bars(music, spans[:once])]
    if spans[once:]:
        played = edits.make_instrumental(edits.join_bars(music, spans[once:]))
        parts.append(edits.set_labels(played, {0: "instrumental" if outro else "outro"}))
    if outro:
        parts.append(edits.take_bars(music, outro))
    fitted = edits.concatenate(parts)
    # The bar that had the first section's label may be gone.
    labels = next((bar.labels for bar in music.bars[spans[0].start :: -1] if bar.labels), ())
    return Score(replace(fitted, bars=(replace(fitted.bars[0], labels=labels), *fitted.bars[1:])))
