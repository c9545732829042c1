"""SheetSage2's token ids: their kinds, their values, and which kinds may follow which."""

from bisect import bisect_right
from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate, pairwise

from ..score.music import DENOMINATORS, Meter
from ..score.theory import MAJOR_KEYS, MINOR_KEYS
from .chord_names import CHORDS

PAD, SOS, EOS, OUT = range(4)
# The tasks between SOS and OUT are times, bars, sections, keys, full chords and both voices.
PROMPT = (SOS, 4, 5, 6, 7, 9, 11, OUT)
SAMPLING_RATE = 24_000
TIME_RATE = 100  # Time tokens a second.
MAX_SHIFT, MAX_SHIFTS_IN_A_ROW = 256, 4
PITCHES = 128  # For each of the two voices.

METERS = tuple(Meter(beats, denominator) for beats in range(1, 33) for denominator in DENOMINATORS)
SECTIONS = (
    *("silence", "intro", "outro", "verse", "chorus", "bridge", "pre-chorus", "post-chorus", "interlude", "fade-out"),
    *("loop", "rap", "preshot", "irregular", "instrumental", "intro and verse", "pre-chorus and chorus"),
    *("verse and pre-chorus", "solo", "theme", "development", "variation", "pre-outro"),
)
KEYS = (*MAJOR_KEYS, *MINOR_KEYS)
# In steps. A step is a quarter of a beat.
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)


class Kind(IntEnum):
    """The kinds of token in the order of their ids, which is also their order within an event."""

    PROMPT = 0  # With PAD and EOS.
    SHIFT = 1  # Steps since the event before.
    TIME = 2
    METER = 3
    POSITION = 4  # Eighth notes since the barline.
    SECTION = 5
    KEY = 6
    TRIAD = 7  # A smaller set of chords, which is never generated.
    CHORD = 8
    PITCH = 9
    LENGTH = 10


FIELDS = (Kind.TIME, Kind.METER, Kind.POSITION, Kind.SECTION, Kind.KEY, Kind.CHORD, Kind.PITCH)
# What may follow a field within its event.
NEXT_FIELDS = {kind: tuple(later for later in FIELDS if later > kind) for kind in FIELDS} | {
    Kind.METER: (Kind.POSITION,),
    Kind.PITCH: (Kind.PITCH, Kind.LENGTH),
    Kind.LENGTH: (Kind.PITCH,),
}


class Vocabulary:
    """The ids of a model that hears `seconds` at a time. Those after the time tokens depend on that length."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        sizes = (260, MAX_SHIFT + 1, round(seconds * TIME_RATE), len(METERS), 256, len(SECTIONS), len(KEYS), 25)
        self._starts = list(accumulate((*sizes, len(CHORDS), 2 * PITCHES, len(LENGTHS)), initial=0))
        self.ids = {kind: range(*edges) for kind, edges in zip(Kind, pairwise(self._starts), strict=True)}
        self.size = self._starts[-1]

    def split(self, token: int) -> tuple[Kind, int]:
        """A token's kind, and its index among the tokens of that kind."""
        kind = Kind(bisect_right(self._starts, token) - 1)
        return kind, token - self._starts[kind]

    def list_allowed(self, tokens: Sequence[int]) -> list[range]:
        """The ids that may follow `tokens`, of which the last MAX_SHIFTS_IN_A_ROW decide."""
        kinds = [self.split(token)[0] for token in tokens[-MAX_SHIFTS_IN_A_ROW:]]
        if kinds[-1] in NEXT_FIELDS:
            return [range(EOS, EOS + 1), *(self.ids[kind] for kind in (Kind.SHIFT, *NEXT_FIELDS[kinds[-1]]))]
        may_shift = kinds.count(Kind.SHIFT) < MAX_SHIFTS_IN_A_ROW
        return [self.ids[kind] for kind in ((Kind.SHIFT, *FIELDS) if may_shift else FIELDS)]
