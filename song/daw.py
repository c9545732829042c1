"""Writes a song for a digital audio workstation: 24-bit WAV, and MIDI that runs in time with it."""

from bisect import bisect_left
from pathlib import Path

from ..common.audio import SAMPLING_RATE, audio_format, encode_audio
from ..common.errors import RequestError, warn
from ..common.files import check_file_target, name_failures, stage_folder
from ..lyrics.stanzas import has_words
from ..protocol_yue2 import FRAMES_PER_SECOND
from ..score.edits import take_bars
from ..score.formats.midi import MAX_TEMPO, write_midi
from ..score.music import QUARTER, ScoreError
from .folder import SongFields, make_tags
from .steering import parse_score
from .timeline import Timeline


def make_tempo_map(timeline: Timeline) -> list[tuple[int, int]]:
    """(tick, microseconds in a quarter note), such that each section ends where it does in the audio.

    A section that no edit has stretched keeps the score's tempo exactly, and so the workstation's grid stays even.
    """
    music, drifts = timeline.score._music, timeline.drifts
    tempos: list[tuple[int, int]] = []
    for index, section in enumerate(timeline.score.sections):
        start, stop = (music.bar_starts[bar] for bar in (section.bars.start, section.bars.stop))
        seconds = section.end - section.start + (drifts[index + 1] - drifts[index]) / FRAMES_PER_SECOND
        tempo = min(max(1, round(1e6 * seconds * QUARTER / (stop - start))), MAX_TEMPO)
        if not tempos or tempo != tempos[-1][1]:
            tempos.append((start, tempo))
    return tempos


def read_sung_score(song: SongFields) -> Timeline:
    """The song's score with its words under the notes, and its sections' times. Raises if it cannot be read."""
    score = parse_score(song.abc or "")
    if not song.request.instrumental and has_words(song.request.lyrics):
        try:
            score = score.with_lyrics(song.request.lyrics)
        except ScoreError as error:
            warn(f"The score's file has no words: {error}.")
    return Timeline.of(score, song.section_frames)


def make_midi(timeline: Timeline, seconds: float | None = None) -> bytes:
    """The bars of the score that begin within `seconds` of audio, or else all of them."""
    music = timeline.score._music
    bars = len(music.bars)
    if seconds is not None:
        heard = timeline.written_seconds(int(seconds * FRAMES_PER_SECOND))
        bars = max(1, bisect_left(music.bar_starts[:-1], heard, key=music.seconds_at))
    tempos = [one for one in make_tempo_map(timeline) if one[0] < music.bar_starts[bars]]
    return write_midi(music if bars == len(music.bars) else take_bars(music, range(bars)), tempos)


def write_for_daw(song: SongFields, folder: Path, overwrite: bool) -> list[Path]:
    if song.audio is None:
        raise RequestError("this song has no audio yet: decode it first")
    if audio_format(folder) is not None:
        raise RequestError(f"{folder} names a file, and the WAV and the MIDI file need a folder")
    # Workstations name a track after its file.
    wav, midi = names = [f"{folder.resolve().name}{suffix}" for suffix in (".wav", ".mid")]
    for name in names:
        check_file_target(folder / name, overwrite)
    files = {wav: encode_audio(song.audio, "wav24", tags=make_tags(song))}
    try:
        timeline = read_sung_score(song)
    except ScoreError:
        warn("This song has no readable score, so no MIDI file is written.")
    else:
        files[midi] = make_midi(timeline, song.audio.shape[1] / SAMPLING_RATE)
    with stage_folder(folder, names) as staging:
        for name, data in files.items():
            with name_failures(folder / name, staging):
                (staging / name).write_bytes(data)
        for name in names:
            check_file_target(folder / name, overwrite)
    return [folder / name for name in files]
