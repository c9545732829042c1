import io

import av
import numpy as np
import pytest
import soundfile
import torch

from yue2_hf import RequestError
from yue2_hf.common.audio_input import MAX_SECONDS, read_audio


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
    # Three seconds, since FFmpeg drops the last 128 samples of an Ogg file that is short enough for one page.
    soundfile.write(buffer := io.BytesIO(), np.tile(tones(44100), 3).T, 44100, format=kind)
    path.write_bytes(buffer.getvalue())
    for source in (path, str(path), path.read_bytes()):
        assert_close(read_audio(source), np.tile(tones(48000), 3), tolerance)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        (b"", RequestError, "cannot read the audio"),
        ("missing.wav", FileNotFoundError, "missing.wav"),
        (np.zeros(9), RequestError, "array, rate"),
        ((48000, np.zeros(9)), RequestError, "not .rate, array"),
        (([[0.0], [0.0, 0.0]], 48000), RequestError, "array of numbers"),
        ((np.zeros(9), 0), RequestError, "sampling rate"),
        ((np.zeros((2, 0)), 48000), RequestError, "no samples"),
        ((np.zeros((0, 2)), 48000), RequestError, "no samples"),
        ((np.zeros((6, 99)), 48000), RequestError, "6 channels"),
        ((np.zeros((1, 2, 9)), 48000), RequestError, "must be .samples"),
        ((np.zeros(9, np.int64), 48000), RequestError, "int64"),
        ((np.full(9, np.nan), 48000), RequestError, "NaN"),
        ((np.zeros(MAX_SECONDS * 1000 + 1), 1000), RequestError, "30 minutes"),
    ],
)
def test_bad_audio_is_named(source, error, message):
    with pytest.raises(error, match=message):
        read_audio(source)


def test_a_small_file_that_unpacks_past_the_limit_is_refused():
    soundfile.write(buffer := io.BytesIO(), np.zeros(MAX_SECONDS * 1000 + 1), 1000, format="FLAC")
    with pytest.raises(RequestError, match="30 minutes"):
        read_audio(buffer.getvalue())


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG"])
def test_a_damaged_file_gives_audio_or_a_request_error(kind):
    soundfile.write(buffer := io.BytesIO(), tones(8000).T, 8000, format=kind)
    random, refused = np.random.default_rng(0), 0
    for _ in range(60):
        data = bytearray(buffer.getvalue()[: random.integers(60, len(buffer.getvalue()))])
        data[random.integers(60)] = random.integers(256)
        try:
            assert np.isfinite(read_audio(data, 8000)).all()
        except RequestError:
            refused += 1
    assert refused


def recorded(audio, rate, container, codec, options=None):
    """A file as another program than ours writes it."""
    layout = "mono" if len(audio) == 1 else "stereo"
    with av.open(buffer := io.BytesIO(), "w", container, options=options) as file:
        file.metadata["title"] = "A recording"
        stream = file.add_stream(codec, rate, layout=layout, bit_rate=96000)
        frame = av.AudioFrame.from_ndarray(audio.astype("float32"), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def saved(audio, rate, kind):
    soundfile.write(buffer := io.BytesIO(), audio.T, rate, format=kind)
    return buffer.getvalue()


def pitch(audio):
    """Of half a second at 48 kHz."""
    return 2 * np.abs(np.fft.rfft(audio[0, :24000])).argmax()


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("ipod", "aac", 44100),
        ("ipod", "alac", 44100),
        ("mp4", "aac", 48000),
        ("webm", "libopus", 48000),
        ("caf", "pcm_s16le", 44100),
        ("wv", "wavpack", 48000),
    ],
)
def test_a_phones_or_a_browsers_recording_is_read(tmp_path, container, codec, rate):
    (path := tmp_path / "Voice 001.m4a").write_bytes(recorded(tones(rate, [440]), rate, container, codec))
    audio = read_audio(path)
    assert 48000 <= audio.shape[1] < 49200
    assert_close(audio[:, :48000].copy(), tones(48000, (440, 440)), 0.05)


def test_an_mp3_of_variable_bitrate_without_a_header_is_read_whole():
    # The loud opening makes the first frames large, so that a length guessed from them is too short.
    audio = np.concatenate([np.random.default_rng(0).normal(0, 0.2, (2, 24000)), *[tones(48000)] * 4], axis=1)
    data = saved(audio, 48000, "MP3")
    data = data[data.index(b"\xff\xfb", data.index(b"LAME")) :]
    assert soundfile.info(io.BytesIO(data)).duration < 3
    assert 4.5 <= read_audio(data).shape[1] / 48000 < 4.6


@pytest.mark.parametrize(
    ("write", "rate", "pitches"),
    [
        (lambda audio, rate: saved(audio, rate, "MP3"), 48000, (880, 880)),
        (lambda audio, rate: saved(audio, rate, "OGG"), 48000, (880, 880)),
        (lambda audio, rate: recorded(audio, rate, "mp3", "libmp3lame"), 48000, (880, 880)),
        (lambda audio, rate: recorded(audio, rate, "mp3", "libmp3lame"), 44100, (880,)),
    ],
    ids=["mp3", "ogg", "tagged", "another rate"],
)
def test_two_joined_files_are_read_whole(write, rate, pitches):
    audio = read_audio(write(tones(48000), 48000) + write(tones(rate, pitches), rate))
    assert 1.97 < audio.shape[1] / 48000 < 2.12
    assert (pitch(audio), pitch(audio[:, -30000:])) == (440, 880)


@pytest.mark.parametrize(
    "text",
    [
        "ffconcat version 1.0\nfile other.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.mp3\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp3").write_bytes(saved(tones(48000), 48000, "MP3"))
    with pytest.raises(RequestError, match="cannot read"):
        read_audio(text.encode())


def test_a_cut_or_overlong_m4a_is_refused(monkeypatch):
    data = recorded(np.tile(tones(48000), 2), 48000, "ipod", "aac")
    with pytest.raises(RequestError, match="cannot read"):
        read_audio(data[: len(data) // 2])
    monkeypatch.setattr("yue2_hf.common.audio_input.MAX_SECONDS", 1)
    with pytest.raises(RequestError, match="longer than the limit"):
        read_audio(data)
