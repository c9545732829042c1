import io
import signal
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
import soundfile
from PIL import Image
from tinytag import TinyTag

from yue2_hf import Song
from yue2_hf.common.audio import SOUNDFILE_FORMATS, encode_audio
from yue2_hf.common.audio_input import read_audio
from yue2_hf.song.request import Request

FORMATS = ("flac", "wav", "mp3", "m4a", "ogg")
LYRICS = "[Verse]\nThe kettle hums; a=b\n啦啦啦 🎵\n\n[Chorus]\nHold the last ferry"


def music(seconds, level=0.05):
    time = np.arange(round(seconds * 48000)) / 48000
    noise = np.random.default_rng(0).normal(0, 0.1, (2, len(time)))
    return (level * (np.sin(2 * np.pi * np.outer((220, 330), time)) + noise)).astype("float32")


@pytest.fixture
def song():
    return Song(Request("folk", LYRICS, seed=7), audio=music(1.2345))


def measured(path):
    """The loudness and the true peak in dB, by FFmpeg's meter, which the product does not use."""
    with av.open(path) as file:
        graph = av.filter.Graph()
        source = graph.add_abuffer(template=file.streams.audio[0])
        graph.link_nodes(source, graph.add("ebur128", "metadata=1:peak=true"), graph.add("abuffersink")).configure()
        for frame in [*file.decode(audio=0), None]:
            graph.push(frame)
        readings = {}
        with pytest.raises(EOFError):
            while True:
                readings |= graph.pull().metadata
    return float(readings["lavfi.r128.I"]), 20 * np.log10(float(readings["lavfi.r128.true_peak"]))


@pytest.mark.parametrize("name", FORMATS)
def test_another_program_reads_the_tags(song, tmp_path, name):
    tags = TinyTag.get(song.save(tmp_path / f"a.{name}", title="末班 ferry", artist="Zoë", album="Harbour"))
    assert (tags.title, tags.artist, tags.album, tags.comment) == ("末班 ferry", "Zoë", "Harbour", "YuE2, seed 7")
    assert tags.other["lyrics"] == [LYRICS]
    assert tags.duration == pytest.approx(1.2345, abs=0.06)


@pytest.mark.parametrize("name", ["flac", "wav", "mp3", "ogg"])
@pytest.mark.parametrize("seconds", [0.04, 1.2345])
def test_without_options_the_samples_are_libsndfiles(song, tmp_path, name, seconds):
    song, (container, subtype) = replace(song, audio=music(seconds)), SOUNDFILE_FORMATS[name]
    with soundfile.SoundFile(tmp_path / "plain", "w", 48000, 2, subtype, format=container) as file:
        for block in np.split(song.audio.T, [2**15]):  # Vorbis's first samples depend on the size of the first block.
            file.write(block)
    plain, ours = (soundfile.read(path)[0] for path in (tmp_path / "plain", song.save(tmp_path / f"a.{name}")))
    assert np.array_equal(ours, plain)


@pytest.mark.parametrize("name", FORMATS)
def test_long_lyrics_fit_in_the_tags(song, tmp_path, name):
    lyrics = "\n".join(["啦" * 20] * 2500)
    path = replace(song, request=Request("folk", lyrics)).save(tmp_path / f"a.{name}")
    assert TinyTag.get(path).other["lyrics"] == [lyrics] and read_audio(path).shape[1] >= song.audio.shape[1]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_other_programs_read_the_track_and_the_cover(song, tmp_path, name, kind):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 333, 3), "uint8")).save(tmp_path / "front", kind)
    path, data = (
        song.save(tmp_path / f"a.{name}", track=12, cover_art=tmp_path / "front"),
        (tmp_path / "front").read_bytes(),
    )
    tags = TinyTag.get(path, image=True)
    assert (tags.track, tags.images.front_cover.mime_type, tags.images.front_cover.data) == (12, f"image/{kind}", data)
    with av.open(path) as file:
        assert next(file.decode(video=0)).to_image().size == (333, 301)
    assert np.array_equal(read_audio(path), read_audio(song.save(tmp_path / f"b.{name}")))
    with pytest.raises(ValueError, match="cut off"):
        song.save(tmp_path / f"c.{name}", cover_art=data[: len(data) // 2])


@pytest.mark.parametrize("clip", [(0.25, 0.75), "0.25-0.75", "0:00.25 to 0.75s", ("0.25", "0:00.75")])
def test_a_clip_has_the_samples_between_its_times(song, tmp_path, clip):
    part = song.audio[:, 12000:36000]
    assert np.array_equal(read_audio(song.save(tmp_path / "a.wav", clip=clip, fade_in=0, fade_out=0)), part)
    audio = read_audio(song.save(tmp_path / "b.wav", clip=clip))
    assert np.array_equal(audio[:, 480:-480], part[:, 480:-480]) and not audio[:, [0, -1]].any()


def test_a_clip_fades_at_its_own_ends_and_stops_with_the_song(song, tmp_path, caplog):
    song = replace(song, audio=np.full((2, 48000), 0.5, "float32"))
    audio = read_audio(song.save(tmp_path / "a.wav", clip="0.5-9", fade_in=0.2))[0]
    assert len(audio) == 24000 and audio[4800] == pytest.approx(0.25, abs=1e-3) and (audio[9600:] == 0.5).all()
    assert "ends at 1.0 s" in caplog.text


@pytest.mark.parametrize(
    ("name", "bitrate"), [("mp3", 64), *((one, None) for one in ("mp3", "m4a", "ogg", "opus", "aac"))]
)
def test_a_lossy_file_of_loud_music_stays_within_full_scale(name, bitrate):
    loud = music(1, level=3).clip(-1, 1)
    assert 0.85 < np.abs(read_audio(encode_audio(loud, name, bitrate=bitrate))).max() <= 1


def test_an_m4a_is_in_time_with_the_song(song, tmp_path):
    audio = read_audio(song.save(tmp_path / "a.m4a"))
    assert 0 <= audio.shape[1] - song.audio.shape[1] < 1024
    assert np.std(audio[:, : song.audio.shape[1]] - song.audio) < 0.1 * np.std(song.audio)


def test_the_title_is_the_requests_and_an_instrumental_has_no_lyrics(song, tmp_path):
    song = replace(song, request=replace(song.request, title="Kettle", instrumental=True))
    tags = TinyTag.get(song.save(tmp_path / "a.mp3"))
    assert tags.title == "Kettle" and "lyrics" not in tags.other
    assert Song.load(Song(song.request).save(tmp_path / "folder", title="Ferry")).request.title == "Ferry"


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("level", "loudness"), [(0.05, -14), (0.7, "-23 LUFS")])
def test_another_meter_finds_the_loudness(song, tmp_path, name, level, loudness):
    path = replace(song, audio=music(2, level)).save(tmp_path / f"a.{name}", loudness=loudness, fade_out=0.5)
    assert measured(path)[0] == pytest.approx(-14 if loudness == -14 else -23, abs=0.3)


def test_the_gain_stops_before_a_peak_between_the_samples_clips(song, tmp_path, caplog):
    # At a quarter of the sampling rate and this phase, the samples lie 3 dB below the wave's crest.
    song.audio[:, 9000:9200] = 0.5 * np.hanning(200) * np.sin(np.pi * (np.arange(200) / 2 + 0.25))
    loudness, peak = measured(song.save(tmp_path / "a.wav", loudness=-8))
    assert peak == pytest.approx(-1, abs=0.1)
    assert float(caplog.text.split("loudness is ")[1].split()[0]) == pytest.approx(loudness, abs=0.3)


@pytest.mark.parametrize("audio", [np.zeros((2, 48000), "float32"), music(0.2)], ids=["silent", "short"])
def test_a_song_without_a_loudness_is_still_saved(song, tmp_path, caplog, audio):
    path = replace(song, audio=audio).save(tmp_path / "a.wav", loudness=-14)
    assert np.array_equal(read_audio(path), audio) and "level is unchanged" in caplog.text


def test_a_fade_changes_only_the_end_of_the_file(song, tmp_path, caplog):
    song = replace(song, audio=np.full((2, 48000), 0.5, "float32"))
    audio = read_audio(song.save(tmp_path / "a.wav", fade_out="0.5s"))
    assert (audio[:, :24000] == 0.5).all() and (song.audio == 0.5).all() and (np.diff(audio) <= 0).all()
    assert audio[0, 36000] == pytest.approx(0.25, abs=1e-3) and not audio[:, -1].any()
    assert read_audio(song.save(tmp_path / "b.wav", fade_out=5))[0, 24000] == pytest.approx(0.25, abs=1e-3)
    assert "less than the fade" in caplog.text


@pytest.mark.parametrize(
    ("name", "bitrate", "tolerance"),
    [("mp3", 32, 0.03), ("mp3", 192, 0.03), ("mp3", 320, 0.03), ("m4a", 128, 0.15), ("ogg", 128, 0.35)],
)
def test_the_bitrate_is_the_one_asked_for(song, tmp_path, name, bitrate, tolerance):
    with av.open(replace(song, audio=music(2)).save(tmp_path / f"a.{name}", bitrate=f"{bitrate}k")) as file:
        assert sum(packet.size for packet in file.demux()) * 8 / 2000 == pytest.approx(bitrate, rel=tolerance)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.mp3", {"loudness": 14}, "loudness must be from -40 to -5"),
        ("a.mp3", {"loudness": float("nan")}, "loudness must be from"),
        ("a.mp3", {"loudness": "loud"}, "not a loudness"),
        ("a.mp3", {"fade_out": -1}, "fade_out must be from 0 to 60"),
        ("a.mp3", {"fade_out": True}, "fade_out must be a number"),
        ("a.mp3", {"bitrate": 192000}, "bitrate must be from 32 to 320"),
        ("a.mp3", {"bitrate": 200}, "one of 32, 40"),
        ("a.ogg", {"bitrate": 32}, "from 64 to 320"),
        ("a.flac", {"bitrate": 192}, "lossless"),
        ("a.mp3", {"artist": " "}, "artist must have"),
        ("a.mp3", {"album": 7}, "album must be"),
        ("a.mp3", {"track": "3/12"}, "track must be"),
        ("a.mp3", {"cover_art": b"GIF89a"}, "no JPEG or PNG"),
        ("a.mp3", {"cover_art": 7}, "must be a path"),
        ("a.mp3", {"clip": "30"}, "not two times"),
        ("a.mp3", {"clip": (1, 0.5)}, "clip's end must be"),
        ("a.mp3", {"clip": (2, 3)}, "song lasts 1.2 s"),
        ("folder", {"loudness": -14}, "loudness is for an audio file"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_written(song, tmp_path, name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        song.save(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_without_the_extra_a_song_is_still_saved_and_tagged(song, tmp_path, monkeypatch):
    for module in ("av", "pyloudnorm", "soxr"):
        monkeypatch.setitem(sys.modules, module, None)
    for name in ("flac", "wav", "mp3", "ogg"):
        tags = TinyTag.get(song.save(tmp_path / f"a.{name}", artist="Zoë", fade_out=1))
        assert (tags.artist, tags.comment, tags.other["lyrics"]) == ("Zoë", "YuE2, seed 7", [LYRICS])
    for name, options in (("b.m4a", {}), ("b.wav", {"loudness": -14})):
        with pytest.raises(ImportError, match=r"\.\[audio\]"):
            song.save(tmp_path / name, **options)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("missing", [1, 1000])
def test_a_disk_that_fills_in_the_last_bytes_is_an_error(song, tmp_path, name, missing):
    resource = pytest.importorskip("resource")
    path = song.save(tmp_path / f"a.{name}")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - missing, limits[1]))
    try:
        with pytest.raises(OSError, match=f"a.{name}"):
            song.save(path, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


class Interrupting(io.BytesIO):
    """Ctrl-C arrives while the C library is calling back into Python."""

    def write(self, data):
        signal.raise_signal(signal.SIGINT)
        return super().write(data)

    def read(self, size=-1):
        signal.raise_signal(signal.SIGINT)
        return super().read(size)


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


@pytest.mark.parametrize("name", FORMATS)
def test_ctrl_c_stops_encoding_and_decoding(song, tmp_path, monkeypatch, ctrl_c, name):
    data = encode_audio(song.audio, name)
    monkeypatch.setattr(io, "BytesIO", Interrupting)
    with pytest.raises(KeyboardInterrupt):
        song.save(tmp_path / f"a.{name}")
    with pytest.raises(KeyboardInterrupt):
        read_audio(data)
    assert not list(tmp_path.iterdir())


def test_a_handler_that_raises_nothing_leaves_the_audio_whole(song, monkeypatch, ctrl_c):
    whole, calls = encode_audio(song.audio, "flac"), []
    monkeypatch.setattr(io, "BytesIO", Interrupting)
    previous = signal.signal(signal.SIGINT, lambda *_: calls.append(1))
    data = encode_audio(song.audio, "flac")
    signal.signal(signal.SIGINT, previous)
    assert calls and data == whole
