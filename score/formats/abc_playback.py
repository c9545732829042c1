"""Lays out a tune of ordinary ABC in time: unrolls its repeats, joins its ties and assigns its meters."""

from collections import Counter
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

from ..music import MAX_BARS, MAX_NOTES, LineError, ScoreError
from ..theory import transpose_key
from .abc_parser import Measure, Staff, Tune
from .reduction import ImportedNote, ImportedScore, Part, join_names, meter_for


def _find_passage(measures: Sequence[Measure], start: int, stop: int) -> tuple[range, list[range]]:
    """The bars from `start` up to the next repeat's beginning or end, and the numbered endings that follow them."""
    index = start
    while index < stop and not measures[index].passes and (index == start or not measures[index].opens_repeat):
        index += 1
        if measures[index - 1].repeats:
            return range(start, index), []
    body, endings = range(start, index), list[range]()
    while index < stop and measures[index].passes and not (endings and 1 in measures[index].passes):
        end, double_bar = index + 1, None
        while end < stop and not (measures[end - 1].repeats or measures[end].passes or measures[end].opens_repeat):
            double_bar = double_bar or (end if measures[end - 1].double_bar else None)
            end += 1
        # A double bar closes an ending, unless the ending goes on to a repeat sign and a later ending.
        if not (measures[end - 1].repeats and end < stop and min(measures[end].passes, default=1) > 1):
            end = double_bar or end
        if endings and not (end < stop and min(measures[end].passes, default=1) > 1):
            # The last ending often has no closing sign, and is then as long as the one before.
            end = min(end, index + len(endings[-1]))
        endings.append(range(index, end))
        index = end
    return body, endings


def _with_repeats(measures: Sequence[Measure], span: range) -> Iterator[int]:
    """The indices of the measures in `span`, in the order in which they are played."""
    start = span.start
    while start < span.stop:
        body, endings = _find_passage(measures, start, span.stop)
        start = (endings or [body])[-1].stop
        by_pass = {number: ending for ending in reversed(endings) for number in measures[ending.start].passes}
        # A first ending with no second is simply skipped the second time.
        times = max([*by_pass, 1 + measures[(endings or [body])[0].stop - 1].repeats])
        for number in range(1, times + 1):
            yield from body
            yield from by_pass.get(number, ())


def _unroll_staff(staff: Staff, order: str, allowance: int) -> tuple[list[int], int]:
    """The indices of a voice's measures as played, and what is left of `allowance`, a limit on notes and marks."""
    measures, played = staff.measures, list[int]()
    starts = [index for index, measure in enumerate(measures) if measure.part]
    parts = {measures[start].part: range(start, stop) for start, stop in pairwise([*starts, len(measures)])}
    ordered = order and set(order) <= set(parts)
    for span in [range(starts[0]), *(parts[letter] for letter in order)] if ordered else [range(len(measures))]:
        allowance -= len(span)  # Skipped endings take time too.
        for index in _with_repeats(measures, span):
            played.append(index)
            one = measures[index]
            allowance -= sum(len(event.heads) or 1 for event in one.events)
            allowance -= max(len(one.chords), len(one.markers), len(one.keys) - 1, len(one.tempos) - 1)
            if len(played) > MAX_BARS or allowance < 0:
                raise ScoreError(f"the tune unrolls to more than the limit of {MAX_BARS:,} bars or {MAX_NOTES:,} notes")
    return played, allowance


def _has_repeats(staff: Staff) -> bool:
    return any(measure.repeats for measure in staff.measures)


def _make_error(staff: Staff, index: int, problem: str = "its lengths do not add up to one bar") -> LineError:
    voice = f", voice {staff.name[:40]}" if staff.name else ""
    return LineError(staff.measures[index].line, f"{voice}, bar {index + 1}", problem)


def _join_ties(
    staff: Staff, played: Sequence[int], starts: Sequence[Fraction], faults: list[ScoreError]
) -> list[ImportedNote]:
    """A voice's notes with their ties joined. A tie that leads nowhere is added to `faults`."""
    tones: list[ImportedNote] = []
    tied: dict[int, int] = {}  # From pitch to index in `tones`.
    for index, start in zip(played, starts, strict=False):
        for event in staff.measures[index].events:
            time, held, tied = start + event.offset, tied, {}
            if held and not any(head.pitch in held for head in event.heads):
                faults.append(_make_error(staff, index, "a tie leads into a rest or another pitch"))
            for head in event.heads:
                at = held.get(head.pitch, len(tones))
                if at < len(tones) and tones[at].start < time:
                    tones[at] = tones[at]._replace(length=time + event.length - tones[at].start)
                else:
                    at = len(tones)
                    tones.append(ImportedNote(time, event.length, head.pitch))
                if head.tied:
                    tied[head.pitch] = at
    return tones


def _assign_meters(measures: Sequence[Measure], lengths: Sequence[Fraction], imported: ImportedScore) -> list[int]:
    """Sets the meters and the pickup. Returns the positions of the bars that do not fit their meter."""
    usual = meter_for(Counter(lengths).most_common(1)[0][0], 4) if len(lengths) > 1 else None
    odd, time, index = [], Fraction(0), 0
    while index < len(measures):
        meter = measures[index].meter or usual or (4, 4)
        size, length, count = Fraction(*meter), lengths[index], 1
        if index == 0 and length < size and len(measures) > 1:
            imported.pickup = length
        elif length < size and index + 1 < len(measures) and length + lengths[index + 1] == size:
            length, count = size, 2  # A bar that a repeat sign or a line's end splits before its upbeat.
        elif length % size and len(measures) > 1 and (length > size or index + 1 < len(measures)):
            odd.append(index)
            meter = (meter_for(length, meter[1]) if length < 2 * size else None) or meter
        imported.meters.append((time, meter))
        time, index = time + length, index + count
    if measures[0].meter is None:
        imported.losses.append("no meter is given, so it is {}/{}".format(*usual or (4, 4)))
    return odd


def play_tune(tune: Tune) -> tuple[ImportedScore, list[ScoreError]]:
    """The tune as it is played, and an error for each fault that was tolerated."""
    imported, faults = ImportedScore(losses=tune.losses), list[ScoreError]()
    staves = [staff for staff in tune.staves if not staff.percussion]
    if len(staves) < len(tune.staves):
        imported.losses.append("percussion is left out")
    if not staves:
        raise ScoreError("there are no pitched notes")
    plays, allowance = [], MAX_NOTES
    for staff in staves:
        played, allowance = _unroll_staff(staff, tune.order, allowance)
        plays.append(played)
    lengths = [[staff.measures[index].length for index in played] for staff, played in zip(staves, plays, strict=True)]
    if not all(lengths):
        raise ScoreError("a voice has only endings that are never played")
    in_step = len(set(map(len, plays))) == 1
    # Where the voices have the same bars, one wrong bar must not shift all that follows.
    shared = [max(column) for column in zip(*lengths, strict=False)]
    leader = max(range(len(staves)), key=lambda number: len(plays[number]))
    for number, (staff, played, own) in enumerate(zip(staves, plays, lengths, strict=True)):
        measures, spans = [staff.measures[index] for index in played], shared if in_step else own
        starts = list(accumulate(spans, initial=Fraction(0)))
        trial = ImportedScore()
        misfits = _assign_meters(measures, own, trial)
        if misfits or (trial.pickup and not _has_repeats(staff)):
            position = misfits[0] if misfits else 0
            faults.append(_make_error(staff, played[position]))
        imported.parts.append(Part(staff.name, _join_ties(staff, played, starts, faults), staff.has_words))
        imported.end = max(imported.end, starts[-1])
        for measure, start in zip(measures, starts, strict=False):
            imported.chords += [(start + offset, text) for offset, text in measure.chords]
            imported.markers += [(start + offset, text) for offset, text in measure.markers]
            if number == leader:
                for at, key in measure.keys:
                    imported.keys.append((start + at, transpose_key(key, staff.transpose) if staff.transpose else key))
            if number == leader or not any(one.tempos for one in staves[leader].measures[-1:]):
                imported.tempos += [(start + offset, bpm) for offset, bpm in measure.tempos]
        if number == leader and (odd := _assign_meters(measures, spans, imported)):
            bars = join_names(str(played[position] + 1) for position in odd)
            imported.losses.append(f"bars that do not fit the meter get one of their own: {bars}")
    if not in_step:
        imported.losses.append("the voices have different numbers of bars")
        faults.append(ScoreError(imported.losses[-1]))
    elif any(own[:-1] != shared[:-1] for own in lengths):
        imported.losses.append("bars that are shorter than in another voice are filled with rests")
    if not _has_repeats(staves[leader]):
        for staff, played, own in zip(staves, plays, lengths, strict=True):
            if (meter := staff.measures[played[-1]].meter) and own[-1] != Fraction(*meter):
                faults.append(_make_error(staff, played[-1]))
    return imported, faults
