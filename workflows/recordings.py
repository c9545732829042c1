"""From a recording to a `Score`: tells a hum from a whole mix, and sends it to the pitch tracker or to SheetSage2.

torch is imported only once a mix has passed its checks.
"""

import gc
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from tqdm import tqdm

from ..common.audio_input import AudioSource, read_audio
from ..common.audio_spool import Recording, open_recording
from ..common.checks import check_integer, check_keys
from ..common.errors import RequestError, collect_warnings, warn
from ..loaders.devices import pick_device
from ..score.formats import hum
from ..score.formats.reading import is_imported, is_recording
from ..score.formats.recording import RecordingKind, check_sound, classify_recording
from ..score.formats.reduction import reduce
from ..score.music import MAX_BPM, ScoreError
from ..score.score import Score
from ..song.arguments import RENAMED, ScoreSource, make_request, score_source
from ..song.request import FIELDS, RECORDING_KINDS
from ..song.steering import SCORE_FIELDS
from ..song.takes import is_take
from ..transcriber.notation import Transcription
from ..transcriber.vocabulary import SAMPLING_RATE
from ..transcriber.windows import Windowing

if TYPE_CHECKING:
    import torch

    from ..transcriber.modeling_sheetsage2 import SheetSage2ForConditionalGeneration

# A Hub id, a folder, a file, "synthetic", a loaded model, or None for the default.
TranscriberSource: TypeAlias = "str | os.PathLike[str] | SheetSage2ForConditionalGeneration | None"

MAX_SECONDS = 20 * 60
# What a recording holds is judged by its loudest pieces, so that a long one costs no more.
PIECE_SECONDS, JUDGED_PIECES = 30, 4
OVERRIDE = "set the recording kind to {0}"


def free_card() -> None:
    """Hand back the memory of a model that was just dropped. Its hooks may hold it in a cycle."""
    import torch

    gc.collect()
    if (device := torch.accelerator.current_accelerator(check_available=True)) is not None:
        torch.get_device_module(device).empty_cache()


def find_recordings(fields: Mapping[str, Any]) -> dict[str, Path]:
    """The scores among a request's fields that are files with sound. A take is none: it has its own score."""
    paths = {name: Path(fields[name]) for name in SCORE_FIELDS if isinstance(fields.get(name), os.PathLike)}
    return {
        name: path for name, path in paths.items() if is_recording(path) and is_imported(path) and not is_take(path)
    }


def read_bpm(fields: Mapping[str, Any]) -> int | None:
    """A request's tempo, which also helps to find the rhythm of a hum."""
    return None if fields.get("bpm") is None else FIELDS["bpm"].check("bpm", fields["bpm"])


def check_before_listening(fields: Mapping[str, Any]) -> None:
    """Raise now for a mistake in the rest of a request whose score is still to be transcribed."""
    if fields.get("cot") == "off":
        raise RequestError("a recording becomes the song's score, and cot 'off' uses none")
    left_out = (*SCORE_FIELDS, "recording_kind", "generator")
    rest = {RENAMED.get(name, name): value for name, value in fields.items() if name not in left_out}
    check_keys("the request", rest, FIELDS)
    if "style" in rest:
        with collect_warnings():  # They come again with the score.
            make_request(rest)


@dataclass(frozen=True)
class RecordingReader:
    """How recordings become scores. The fields are the arguments of `transcribe`.

    A transcriber that is named here is loaded for each mix, and dropped after it.
    """

    recording_kind: str | None = None
    transcriber: TranscriberSource = None
    device: "torch.device | str | None" = None
    offline: bool = False
    progress_bar: Callable[..., tqdm] = field(default=partial(tqdm, disable=None))
    window: float | None = None
    overlap: float | None = None
    lookahead: float | None = None
    # Many songs of one batch may name the same file.
    _scores: dict[tuple[object, ...], Score] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.recording_kind not in (None, *RECORDING_KINDS):
            raise RequestError(f"recording_kind must be 'hum' or 'mix', not {self.recording_kind!r:.60}")
        is_model = getattr(getattr(self.transcriber, "config", None), "model_type", None) == "sheetsage2"
        if not (is_model or isinstance(self.transcriber, str | os.PathLike | None)):
            raise RequestError(f"transcriber must be a Hub id, a path or SheetSage2, not {self.transcriber!r:.60}")
        for name in ("transcriber", "window", "overlap", "lookahead"):
            if self.recording_kind == "hum" and getattr(self, name) is not None:
                raise RequestError(f"{name} is for a whole mix, and recording_kind says that this is a hum")

    def pick_device(self) -> "torch.device":
        return pick_device("auto" if self.device is None else str(self.device))

    def choose_kind(self, recording: Recording) -> RecordingKind:
        """Says what it chose, unless the caller did. Silence is refused, and so are speech and noise if not told."""
        starts = range(0, int(recording.seconds) or 1, PIECE_SECONDS)
        loudest = sorted(starts, key=lambda start: -recording.read(start, PIECE_SECONDS).std())[:JUDGED_PIECES]
        samples = np.concatenate([recording.read(start, PIECE_SECONDS) for start in sorted(loudest)])
        check_sound(samples)
        if self.recording_kind is not None:
            return "hum" if self.recording_kind == "hum" else "mix"
        try:
            kind = classify_recording((samples, recording.rate))
        except ScoreError as error:
            raise ScoreError(f"{error}. If it is a whole song, {OVERRIDE.format('mix')}") from None
        if kind == "mix":
            warn(f"{recording.name} is taken for a whole mix. If it is one melody alone, {OVERRIDE.format('hum')}.")
        else:
            warn(f"{recording.name} is taken for one melody alone. If it is a whole mix, {OVERRIDE.format('mix')}.")
        return kind

    def open(self, source: AudioSource) -> Recording:
        """Decode a recording, and refuse one that is damaged or too long. Use the result in a `with`."""
        return open_recording(source, SAMPLING_RATE, MAX_SECONDS)

    def read(self, recording: Recording, bpm: int | None = None) -> Transcription:
        """What `hear` gives, at the tempo `bpm`."""
        score, bar_times = self.hear(recording, bpm)
        return Transcription(replace(score.with_tempo(bpm or score.bpm), warnings=score.warnings), bar_times)

    def hear(self, recording: Recording, bpm: int | None = None) -> Transcription:
        """The score, whose warnings are logged. A hum is taken to be sung at `bpm`, and has no `bar_times`."""
        bpm = None if bpm is None else check_integer("bpm", bpm, 1, MAX_BPM)
        try:
            if self.choose_kind(recording) == "hum":
                samples = read_audio(recording.source, hum.RATE, 1)[0]
                found = Transcription(Score(*reduce(hum.read_hum(samples, bpm, as_hum=True), None)), ())
            else:
                found = self._read_mix(recording)
        except ScoreError as error:
            raise ScoreError(f"{recording.name}: {error}") from None
        found.score._log_warnings()
        return found

    def _read_mix(self, recording: Recording) -> Transcription:
        from ..transcriber.transcribing import load_transcriber, transcribe_mix

        model = self.transcriber
        if is_own := isinstance(model, str | os.PathLike | None):
            model = load_transcriber(model, self.pick_device(), self.offline)
        try:
            windowing = Windowing.choose(model.config.input_audio_length, self.window, self.overlap, self.lookahead)
            with self.progress_bar(total=round(recording.seconds)) as bar:
                bar.unit = "s"
                bar.set_description("Transcribing")
                return transcribe_mix(
                    model, recording.read, recording.seconds, windowing, lambda done: bar.update(round(done) - bar.n)
                )
        finally:
            del model
            if is_own:
                free_card()

    def read_fields(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """A request's fields with a `Score` for each recording. A `recording_kind` among them is used up."""
        fields, recordings = dict(fields), find_recordings(fields)
        kind = fields.pop("recording_kind", None)
        if kind is not None and not recordings:
            raise RequestError("recording_kind cannot be used: no recording is given as the score")
        reader = self
        if kind is not None and self.recording_kind is None:
            reader = replace(self, recording_kind=kind, transcriber=None if kind == "hum" else self.transcriber)
        for name, path in recordings.items():
            check_before_listening(fields)
            bpm = read_bpm(fields)
            if (key := (path.resolve(), reader.recording_kind, bpm)) not in self._scores:
                with reader.open(path) as recording:
                    self._scores[key] = reader.read(recording, bpm).score
            fields[name] = self._scores[key]
        return fields

    def read_score(self, score: ScoreSource | None) -> ScoreSource | None:
        """The only score of an edit, with a `Score` in place of a recording."""
        score = self.read_fields({"abc": score_source(score) if isinstance(score, str) else score})["abc"]
        self.refuse_if_unused()
        return score

    def refuse_if_unused(self) -> None:
        """After the fields are read: raise for a setting that was given though there was no recording."""
        for name in ("recording_kind", "transcriber"):
            if getattr(self, name) is not None and not self._scores:
                raise RequestError(f"{name} cannot be used: no recording is given as the score")


def transcribe(
    recording: AudioSource,
    transcriber: TranscriberSource = None,
    *,
    recording_kind: str | None = None,
    bpm: int | None = None,
    window: float | None = None,
    overlap: float | None = None,
    lookahead: float | None = None,
    device: "torch.device | str | None" = None,
    local_files_only: bool = False,
) -> Score:
    """Write down the score of a whole mix with SheetSage2, or that of a hummed melody as `Score.from_audio` does.

    Silence, speech, a damaged file and more than 20 minutes are refused before a model is loaded.

    Args:
        recording: An audio or video file, its bytes, or an `(array, rate)`.
        transcriber: SheetSage2's weights, which are licensed CC BY-NC 4.0: a Hub id, a folder, a file, "synthetic", or
            the loaded model. The default is ComfyUI's single file, which needs no sign-in.
        recording_kind: "hum" or "mix". If None, the sound decides, and a warning says which it was taken for.
        bpm: The score's tempo, instead of the one that is heard. It also helps to find the rhythm of a hum.
        window: The seconds of a mix that are heard at a time. The default is the most that the model takes, 300.
        overlap, lookahead: The seconds that neighbouring windows share, and those at a window's end that are left to
            the next one. The defaults are two thirds and one third of the window.
        device: Where a transcriber that has to be loaded runs. The default is a GPU if there is one.
        local_files_only: Load the transcriber without asking the Hub.

    Example:
        >>> transcribe("song.mp3").save("song.abc")
    """
    reader = RecordingReader(
        recording_kind, transcriber, device, local_files_only, window=window, overlap=overlap, lookahead=lookahead
    )
    with reader.open(recording) as opened:
        return reader.read(opened, bpm).score
