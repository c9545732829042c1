"""Fits a finished score to a wanted length."""

from itertools import count, cycle

from . import edits
from .music import MAX_BPM, QUARTER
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


def fit_length(score: Score, seconds: float) -> Score:
    """The score brought to `seconds` by leaving out or repeating bars before its outro."""
    music, sections = score._music, score.sections
    starts, left = music.bar_starts, seconds * score.bpm / 60 * QUARTER
    last = sections[-1]
    keeps_outro = len(sections) > 1 and last.label == "outro" and last.end - last.start <= seconds / 3
    outro = last.bars if keeps_outro else range(len(music.bars), len(music.bars))
    left -= starts[outro.stop] - starts[outro.start]
    intro = sections[0].bars.stop if sections[0].label == "intro" and sections[0].bars.stop < outro.start else 0

    spans: list[range] = []
    again = cycle(range(intro, outro.start))
    for index in count():
        bar = index if index < intro else next(again)
        if spans and left < music.bars[bar].meter.ticks / 2:
            break
        spans.append(range(bar, bar + 1))
        left -= music.bars[bar].meter.ticks
    return Score(edits.join_bars(music, [*spans, outro]))
