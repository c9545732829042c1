import hashlib
import itertools
import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from support import GOLDEN, LYRICS, QUICK, ROOT, STYLE, assert_same_song

from yue2_hf import RequestError, Song, list_songs
from yue2_hf.common.files import atomic_file, read_text
from yue2_hf.song.arguments import make_request
from yue2_hf.song.request import read_request_file

OFFICIAL = json.loads((GOLDEN / "saved_run.json").read_bytes())["files"]
CHINESE = "[Verse]\n石桥下的水慢慢流 \n\n"


@pytest.fixture(scope="module")
def song(load):
    return load()(STYLE, LYRICS, seed=1, **QUICK).songs[0]


@pytest.fixture
def official(tmp_path):
    """The folder that saved_run.json describes, with made-up arrays where it gives only their shapes."""
    plan, result = OFFICIAL["plan.json"]["json"], json.loads(json.dumps(OFFICIAL["result.json"]["json"]))
    arrays = {"abc_tokens.npy": plan["abc_ids"], "prefix.npy": plan["prefix"]}
    for name, file in OFFICIAL.items():
        if "json" in file:
            (tmp_path / name).write_text(json.dumps(file["json"]))
        elif "text" in file:
            (tmp_path / name).write_text(file["text"])
        elif "dtype" in file:
            np.save(tmp_path / name, np.array(arrays.get(name, np.ones(file["shape"])), dtype=file["dtype"]))
        else:
            soundfile.write(tmp_path / name, np.full((file["samples"], 2), 0.25), 48000, file["subtype"])
    for name, record in result["artifacts"].items():
        record["sha256"] = hashlib.sha256((tmp_path / name).read_bytes()).hexdigest()
    (tmp_path / "result.json").write_text(json.dumps(result))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "subtype"), [("a.flac", "PCM_24"), ("a.WAV", "FLOAT"), ("a.mp3", "MPEG_LAYER_III"), ("a.ogg", "VORBIS")]
)
def test_audio_formats(song, tmp_path, name, subtype):
    tone = (np.sin(np.arange(48000 * 50) / 20) * [[0.5], [0.1]]).astype(np.float32)
    path = replace(song, audio=tone).save(tmp_path / "new" / name)
    audio, rate = soundfile.read(path, dtype="float32")
    assert (soundfile.info(path).subtype, rate, audio.T.shape) == (subtype, 48000, tone.shape)
    assert np.abs(audio.T - tone).mean() < (1e-6 if subtype in ("PCM_24", "FLOAT") else 0.01)
    with pytest.raises(FileExistsError):
        song.save(path)
    assert list(path.parent.iterdir()) == [path]


def test_a_folder_has_the_official_files_and_round_trips(song, tmp_path):
    loaded = Song.load(song.save(tmp_path))
    assert_same_song(loaded, song, atol=0)
    for name in ("request", "prompt_ids", "timings", "execution", "weights"):
        assert getattr(loaded, name) == getattr(song, name)
    assert {path.name for path in tmp_path.iterdir()} == set(OFFICIAL)
    for name, extra in (
        ("plan.json", set()),
        ("request.json", set()),
        ("result.json", {"format_version", "execution"}),
    ):
        assert set(json.loads((tmp_path / name).read_bytes())) >= set(OFFICIAL[name]["json"]) | extra


def test_official_folders_open(official, pipe):
    song = Song.load(official)
    assert (song.request.id, song.abc, song.truncated) == ("kettle", "lE~x]{xtYf(-hdOT", ("abc", "semantic"))
    assert (song.request.semantic_sampling.max_tokens, song.latents.shape, song.audio.shape) == (6, (6, 64), (2, 11456))
    assert song.timings["acoustic"] == OFFICIAL["result.json"]["json"]["timing"]["nar_seconds"]
    assert len(pipe.generate_codes(song).codes) == 6
    for name in ("result.json", "request.json", "config.json", "semantic.npy", "latent.npy", "audio.flac"):
        (official / name).unlink()
    plan = Song.load(official)
    assert (plan.prompt_ids, plan.truncated, plan.codes) == (song.prompt_ids, ("abc",), None)


def test_overwriting_keeps_other_files_and_drops_stale_stages(song, tmp_path):
    (song.save(tmp_path) / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="already exists"):
        song.save(tmp_path)
    Song(song.request).save(tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "request.json", "config.json", "result.json"}
    (tmp_path / "request.json").unlink()
    with pytest.raises(FileExistsError, match="not a song folder"):
        song.save(tmp_path, overwrite=True)


@pytest.mark.parametrize("fault", ["a kill", "a file in use", "Ctrl-C"])
def test_a_save_that_stops_at_any_rename_leaves_one_song_whole(song, tmp_path, monkeypatch, fault):
    other = make_request({"style": "punk", "lyrics": "oi", "cot": "off"})
    new = Song(other, None, [], song.prompt_ids, song.codes[::-1].copy(), song.latents, song.audio / 2)
    real, opened = Path.rename, []
    for stop in (0, 1, 2, 3, 10, 19, 20, 21):  # The commit, two renames for each of ten files, and the stale score.
        folder, count = song.save(tmp_path / str(stop)), itertools.count()

        def rename(*paths, stop=stop, count=count):
            number = next(count)
            if (fault == "a kill" and number >= stop) or (fault == "a file in use" and number == stop):
                raise PermissionError
            real(*paths)
            if number == stop:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises((PermissionError, KeyboardInterrupt)):
            patch.setattr(Path, "rename", rename)
            new.save(folder, overwrite=True)
        opened.append(new if (found := Song.load(folder)).request == other else song)
        assert_same_song(found, opened[-1], atol=0)
        assert {path.name for path in song.save(folder, overwrite=True).iterdir()} == set(OFFICIAL)
    assert opened[0] is song and opened[-1] is (new if fault == "a kill" else song)


def test_tagged_audio_is_read_and_cut_audio_is_left_out(song, tmp_path, caplog):
    path = song.save(tmp_path) / "audio.flac"
    with soundfile.SoundFile(path, "w", 48000, 2, "PCM_24") as file:
        file.artist = "The Kettles"
        file.write(song.audio.T)
    assert b"The Kettles" in path.read_bytes()
    assert_same_song(Song.load(tmp_path), song, atol=0)
    assert not caplog.text
    whole = path.read_bytes()
    for size in (0, 60, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:size])
        assert (cut := Song.load(tmp_path)).audio is None and np.array_equal(cut.latents, song.latents)
    assert caplog.text.count("can be decoded again") == 4


def test_a_missing_config_is_named(song, tmp_path, caplog):
    (song.save(tmp_path / "done") / "config.json").unlink()
    assert Song.load(tmp_path / "done").has("vae") and "config.json is missing" in caplog.text
    (replace(song, audio=None).save(tmp_path / "unfinished") / "config.json").unlink()
    with pytest.raises(RequestError, match=r"config\.json is missing.*steering"):
        Song.load(tmp_path / "unfinished")


def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(FileExistsError), atomic_file(tmp_path / "a", overwrite=False) as temporary:
        temporary.write_text("ours")
        (tmp_path / "a").write_text("theirs")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("latent.npy", lambda data: data[:-4], "latent.npy is not the file that was saved"),
        ("score.abc", lambda data: data + b"C4|", "score.abc was edited"),
        ("request.json", lambda data: data.replace(b"folk", b"rock"), "request.json was edited"),
        ("result.json", lambda data: data.replace(b'"format_version": 1', b'"format_version": 9'), "needs a newer"),
        ("plan.json", lambda data: data.replace(b'"prefix"', b'"other"'), "lacks 'prefix'"),
        ("config.json", lambda data: b"[]", "one JSON object"),
    ],
)
def test_damage_is_named(song, tmp_path, name, change, message):
    path = song.save(tmp_path) / name
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(RequestError, match=message):
        Song.load(tmp_path)


def test_mangled_records_are_read_or_refused_cleanly(song, tmp_path):
    def places(value):
        for key, item in value.items():
            yield value, key
            yield from places(item) if isinstance(item, dict) else ()

    generator, refused = random.Random(0), 0
    for name in ("request.json", "config.json", "plan.json", "result.json"):
        path = replace(song, audio=None).save(tmp_path, overwrite=True) / name
        for holder, key in list(places(record := json.loads(path.read_bytes()))):
            clean = holder.pop(key)
            for junk in ({}, *({key: value} for value in generator.sample([None, 1.5, "x", [1], {"a": 1}], 2))):
                holder.update(junk)
                path.write_text(json.dumps(record))
                try:
                    list_songs(tmp_path)
                    Song.load(tmp_path)
                except (OSError, RequestError):
                    refused += 1
            holder[key] = clean
    assert refused > 50


def test_a_folder_survives_a_windows_editor(song, tmp_path):
    song = replace(song, abc="X:1\nK:C\n")
    for path in [*song.save(tmp_path).glob("*.json"), tmp_path / "score.abc"]:
        path.write_text(path.read_text(), encoding="utf-16", newline="\r\n")
    assert_same_song(Song.load(tmp_path), song, atol=0)


def test_pickles_are_not_loaded(official):
    np.save(official / "latent.npy", np.array([{}], dtype=object))
    result = json.loads((official / "result.json").read_bytes())
    result["artifacts"]["latent.npy"]["sha256"] = hashlib.sha256((official / "latent.npy").read_bytes()).hexdigest()
    (official / "result.json").write_text(json.dumps(result))
    with pytest.raises(RequestError, match="allow_pickle"):
        Song.load(official)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_text_loses_only_its_mark_and_windows_line_ends(tmp_path, encoding):
    generator = random.Random(encoding)
    for _ in range(100):
        text = "".join(generator.choices("a \t\n石é\u0301🎸\u2028", k=generator.randrange(20)))
        (tmp_path / "a").write_bytes(("\ufeff" + text.replace("\n", generator.choice(["\n", "\r\n"]))).encode(encoding))
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CHINESE.encode("gbk"), r"not UTF-8 \(line 2\).*GBK"),
        ("石桥 la".encode("utf-16-le"), "UTF-16"),
        (b"a" * 2**24, "limit"),
    ],
    ids=["gbk", "no mark", "huge"],
)
def test_other_encodings_are_named(tmp_path, data, message):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(RequestError, match=message):
        read_text(tmp_path / "a")


def test_request_files(tmp_path):
    (tmp_path / "a.abc").write_text("X:1\n")
    values = {"Tags ": "pop", "lyrics": " la\r\n", "cot": "Melody", "abc_path": "a.abc", "lang": "en", "clip_id": 3}
    (tmp_path / "r.json").write_text(json.dumps(values), encoding="utf-16")
    assert read_request_file(tmp_path / "r.json") == {
        "style": "pop",
        "lyrics": " la\r\n",
        "cot": "melody",
        "abc": "X:1\n",
    }


def test_mangled_requests_are_read_or_refused_cleanly(tmp_path):
    generator, clean = random.Random(0), json.loads((ROOT / "examples/song.json").read_bytes())
    keys = [*clean, "cot", "abc", "tags", "prompt", "cfg_scale", "abc_path", "abc_sampling", "semantic_sampling"]
    junk = [True, -1, 10**400, 0.5, float("nan"), "", "off", "\ud800", [], {}, {"top_k": []}, {"max_tokens": 3}]
    read = 0
    for _ in range(600):
        text = json.dumps(clean | {generator.choice(keys): generator.choice(junk)})
        (tmp_path / "r.json").write_text(text[: generator.choice([None, None, generator.randrange(len(text))])])
        try:
            request = make_request(read_request_file(tmp_path / "r.json"))
        except (OSError, RequestError) as error:
            assert "\n" not in str(error) and len(str(error)) < 400
        else:
            read += 1
            assert Song.load(Song(request).save(tmp_path / "song", overwrite=True)).request == request
    assert 20 < read < 300
