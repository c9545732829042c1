"""Audio files, through soundfile. Audio is float32 [channels, samples]."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
import numpy.typing as npt
import soundfile

Floats = npt.NDArray[np.float32]

SAMPLING_RATE = 48000
FORMATS = {
    ".flac": ("FLAC", "PCM_24"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
    ".ogg": ("OGG", "VORBIS"),
    ".wav": ("WAV", "FLOAT"),
}
# Named so that song.m4a is an error rather than a folder.
OTHER_FORMATS = (".aac", ".aif", ".aiff", ".m4a", ".mp4", ".opus", ".webm", ".wma")
# libsndfile's Vorbis encoder overflows the stack when it is handed a whole song.
BLOCK_SAMPLES = 2**15


def is_audio_path(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix.strip() in FORMATS and suffix not in FORMATS:
        raise ValueError(f"the name {path.name!r} ends in a space")
    if suffix in OTHER_FORMATS or (suffix in FORMATS and not soundfile.check_format(*FORMATS[suffix])):
        known = [name for name, kind in FORMATS.items() if soundfile.check_format(*kind)]
        raise ValueError(f"cannot write {suffix} files; use {', '.join(known)}")
    return suffix in FORMATS


def write_audio(target: Path | BinaryIO, audio: Floats, kind: tuple[str, str], rate: int = SAMPLING_RATE) -> None:
    """`kind` is soundfile's format and subtype."""
    try:
        with soundfile.SoundFile(target, "w", rate, len(audio), format=kind[0], subtype=kind[1]) as file:
            for start in range(0, audio.shape[1], BLOCK_SAMPLES):
                file.write(audio[:, start : start + BLOCK_SAMPLES].T)
    except soundfile.LibsndfileError as error:
        raise OSError(f"cannot write the audio: {error.error_string} Is the disk full?") from error
