"""A file opens as the song that it holds, or not at all; and saves at the same moment leave one song whole."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image
from support import ROOT
from tinytag import TinyTag

from yue2_hf import RequestError, Song, list_songs
from yue2_hf.common.audio_input import read_audio
from yue2_hf.song.request import Request

FORMATS = ("flac", "wav", "mp3", "m4a", "ogg")


def make_song(seed, seconds=1.0):
    generator, time = np.random.default_rng(seed), np.arange(round(48000 * seconds)) / 48000
    audio = np.sin(2 * np.pi * np.outer(generator.uniform(100, 1500, 6), time)).reshape(2, 3, -1).mean(1) / 2
    latents = generator.normal(size=(25, 64)).astype("float32")
    return Song(Request("folk", "la", seed=seed), latents=latents, audio=audio.astype("float32"))


def save_with_take(song, path, **options):
    song.save(f"{path}.take")
    return song.save(path, **options)


def retag(path):
    """As `ffmpeg -i path -c copy -metadata artist=...` would."""
    copy = path.with_stem("copy")
    with av.open(path) as source, av.open(copy, "w") as target:
        stream = target.add_stream_from_template(source.streams.audio[0])
        (stream if path.suffix == ".ogg" else target).metadata["artist"] = "Another"
        for packet in source.demux(audio=0):
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    copy.replace(path)
    if path.suffix == ".mp3":
        path.write_bytes(path.read_bytes() + b"TAG" + b"Of version 1".ljust(125, b"\0"))
    assert TinyTag.get(path).artist == "Another"


def assert_is_not_opened(path, seed):
    with pytest.raises(RequestError, match=f"was replaced.*{path.name}.take"):
        Song.load(path)
    assert [song.path.name for song in list_songs(path.parent)] == [f"{path.name}.take"]
    assert Song.load(f"{path}.take").request.seed == seed


def test_a_save_over_a_file_replaces_its_take_and_keeps_the_old_one(tmp_path):
    path = save_with_take(make_song(1), tmp_path / "one.mp3")
    (tmp_path / "one.mp3.take/notes.txt").write_text("mine")
    make_song(1).save(path, overwrite=True, bitrate=64)
    assert (tmp_path / "one.mp3.take/notes.txt").exists()
    make_song(2).save(path, overwrite=True)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["one.mp3", "one.mp3.take", "one.mp3.take-2"]
    assert {song.path.name: song.seed for song in list_songs(tmp_path)} == {"one.mp3": 2, "one.mp3.take-2": 1}
    assert Song.load(path).request.seed == 2
    make_song(3).save(tmp_path / "one.mp3.take", overwrite=True)
    with pytest.raises(RequestError, match="was replaced"):
        Song.load(path)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "as in 0.1"])
def test_a_retagged_file_keeps_its_take_and_a_replaced_one_does_not(tmp_path, name, has_record):
    song, path = make_song(1, 2), tmp_path / f"songs/one.{name}"
    save_with_take(song, path, fade_out=1, loudness=-20)
    if not has_record:
        song.save(f"{path}.take", overwrite=True)
    retag(path)
    assert Song.load(path).request.seed == 1 and list_songs(path.parent)[0].path == path
    assert Song.load(path).tags == {"artist": "Another"}

    retaken = song.audio.copy()
    retaken[:, 24000:48000] = make_song(2).audio[:, :24000]
    replace(song, audio=retaken).save(tmp_path / f"other.{name}").replace(path)
    assert_is_not_opened(path, 1)
    for junk in (b"", b"not audio"):
        path.write_bytes(junk)
        assert_is_not_opened(path, 1)


@pytest.mark.parametrize("name", FORMATS)
def test_a_tiny_file_behind_a_large_cover_opens(tmp_path, name):
    Image.new("RGB", (1000, 1000)).save(tmp_path / "front.png", compress_level=0)
    path = save_with_take(make_song(1, 0.04), tmp_path / f"one.{name}", cover_art=tmp_path / "front.png")
    assert len(Song.load(path).tags["cover_art"]) > 3e6
    assert np.array_equal(read_audio(path), read_audio(make_song(1, 0.04).save(tmp_path / f"plain.{name}")))


def test_an_mp3_that_begins_with_padding_is_known_by_its_sound(tmp_path):
    make_song(1).save(tmp_path / "one.mp3", bitrate=32)
    make_song(1).save(tmp_path / "one.mp3.take")
    assert Song.load(tmp_path / "one.mp3").request.seed == 1


def test_a_released_take_opens_with_its_own_file_alone(tmp_path):
    song = Song.load(shutil.copytree(ROOT / "tests/released/song-v1", tmp_path / "one.mp3.take"))
    song.save(tmp_path / "elsewhere.mp3", album="Harbour", track=3).replace(path := tmp_path / "one.mp3")
    assert (Song.load(path).request.seed, Song.load(path).tags) == (5, {"album": "Harbour", "track": 3})
    make_song(1, song.audio.shape[1] / 48000).save(tmp_path / "elsewhere.mp3").replace(path)
    assert_is_not_opened(path, 5)


@pytest.mark.parametrize("name", ["song", "song.wav"])
def test_of_two_saves_at_one_moment_one_wins_whole(tmp_path, name):
    songs, start = [make_song(seed, 0.01) for seed in range(3)], threading.Barrier(3)

    def assert_whole(path):
        found = Song.load(path)
        assert np.array_equal(found.latents, (saved := songs[found.request.seed]).latents)
        assert np.abs(found.audio - saved.audio).max() < 1e-6

    def save(song, path):
        start.wait()
        song.save(path, overwrite=True)

    with ThreadPoolExecutor(2) as pool:
        for trial in range(8):
            path = tmp_path / str(trial) / name
            folder = songs[0].save(path if name == "song" else f"{path}.take")
            saves = [pool.submit(save, song, path) for song in songs[1:]]
            start.wait()
            while not all(one.done() for one in saves):
                assert_whole(path)
            assert [one.result() for one in saves] == [None, None]
            assert_whole(path)
            assert Song.load(path).request.seed and not list(folder.parent.rglob(".*"))


def test_without_overwrite_the_second_of_two_saves_is_refused(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        for trial in range(8):
            saves = [pool.submit(make_song(seed, 0.01).save, tmp_path / str(trial)) for seed in (0, 1)]
            errors = [one.exception() for one in saves]
            assert errors.pop(Song.load(tmp_path / str(trial)).request.seed) is None
            assert "already exists" in str(errors[0])
