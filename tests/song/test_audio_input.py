import io

import numpy as np
import pytest
import soundfile
import torch

from yue2_hf.song.audio_input import MAX_SECONDS, read_audio


def tones(rate, pitches=(440, 660)):
    return 0.5 * np.sin(2 * np.pi * np.outer(pitches, np.arange(rate) / rate))


def assert_close(audio, wanted, tolerance):
    assert (audio.dtype, audio.shape, audio.flags.c_contiguous) == (np.float32, wanted.shape, True)
    assert np.abs(audio - wanted)[:, 2000:-2000].max() < tolerance


@pytest.mark.parametrize("rate", [8000, 22050, 44100, 48000, 96000])
def test_any_rate_and_axis_order_gives_the_same_tones(rate):
    for array in (tones(rate), tones(rate).T, torch.tensor(tones(rate), requires_grad=True)):
        assert_close(read_audio((array, rate)), tones(48000), 1e-4)


def test_what_the_new_rate_cannot_hold_is_filtered_out():
    assert_close(read_audio((tones(48000, [12000]), 48000), 16000, 1), np.zeros((1, 16000)), 1e-4)


def test_mono_is_doubled_and_stereo_is_averaged():
    assert_close(read_audio((tones(48000)[0], 48000)), tones(48000, (440, 440)), 1e-6)
    assert_close(read_audio((tones(48000), 48000), channels=1), tones(48000).mean(0, keepdims=True), 1e-6)


@pytest.mark.parametrize(("dtype", "scale", "zero"), [("int16", 2**15, 0), ("int32", 2**31, 0), ("uint8", 128, 128)])
def test_integers_are_scaled(dtype, scale, zero):
    array = np.round(tones(48000) * scale + zero).astype(dtype)
    assert_close(read_audio((array, 48000)), tones(48000), max(1 / scale, 1e-6))


@pytest.mark.parametrize(("kind", "tolerance"), [("WAV", 1e-3), ("FLAC", 1e-3), ("OGG", 0.05), ("MP3", 0.05)])
def test_files_are_read_by_their_content(tmp_path, kind, tolerance):
    path = tmp_path / "歌 1.raw"
    soundfile.write(buffer := io.BytesIO(), tones(44100).T, 44100, format=kind)
    path.write_bytes(buffer.getvalue())
    for source in (path, str(path), path.read_bytes()):
        assert_close(read_audio(source), tones(48000), tolerance)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (b"", ValueError, "cannot read the audio"),
        ("missing.wav", FileNotFoundError, "missing.wav"),
        (np.zeros(9), TypeError, "array, rate"),
        ((48000, np.zeros(9)), TypeError, "not .rate, array"),
        ((np.zeros(9), 0), ValueError, "sampling rate"),
        ((np.zeros((2, 0)), 48000), ValueError, "no samples"),
        ((np.zeros((0, 2)), 48000), ValueError, "no samples"),
        ((np.zeros((6, 99)), 48000), ValueError, "6 channels"),
        ((np.zeros((1, 2, 9)), 48000), ValueError, "must be .samples"),
        ((np.zeros(9, np.int64), 48000), TypeError, "int64"),
        ((np.full(9, np.nan), 48000), ValueError, "NaN"),
        ((np.zeros(MAX_SECONDS * 1000 + 1), 1000), ValueError, "30 minutes"),
    ],
)
def test_bad_audio_is_named(source, error, message):
    with pytest.raises(error, match=message):
        read_audio(source)


def test_a_small_file_that_unpacks_past_the_limit_is_refused():
    soundfile.write(buffer := io.BytesIO(), np.zeros(MAX_SECONDS * 1000 + 1), 1000, format="FLAC")
    with pytest.raises(ValueError, match="30 minutes"):
        read_audio(buffer.getvalue())


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG"])
def test_a_damaged_file_gives_audio_or_a_value_error(kind):
    soundfile.write(buffer := io.BytesIO(), tones(8000).T, 8000, format=kind)
    random, refused = np.random.default_rng(0), 0
    for _ in range(60):
        data = bytearray(buffer.getvalue()[: random.integers(60, len(buffer.getvalue()))])
        data[random.integers(60)] = random.integers(256)
        try:
            assert np.isfinite(read_audio(data, 8000)).all()
        except ValueError:
            refused += 1
    assert refused
