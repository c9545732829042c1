"""The WAV and MIDI files for a workstation, read back with symusic, which the product does not use."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import symusic
from support import ROOT, assert_refused
from tinytag import TinyTag

from yue2_hf import Score, Song
from yue2_hf.song.request import Request
from yue2_hf.song.timeline import move_frames, written_frames

SCORE = Score.load(ROOT / "examples/score.abc")
LYRICS = json.loads((ROOT / "examples/song.json").read_bytes())["lyrics"]


def make_song(frames=None, section_frames=None):
    frames = frames or (section_frames or written_frames(SCORE))[-1]
    audio = np.zeros((2, 1920 * frames), "float32")
    audio[:, :1000] = np.linspace(-1, 1, 1000)
    request, codes = Request("pop", LYRICS), np.zeros(frames, "int32")
    return Song(
        request, SCORE.to_abc(), codes=codes, audio=audio, section_frames=section_frames, tags={"artist": "Zoë"}
    )


def read_midi(path):
    return symusic.Score(path, ttype="second")


def list_words(midi):
    return [one for track in midi.tracks for one in track.lyrics]


def find_letters(text):
    return re.sub(r"\[.*?\]|\W", "", text)


def test_notes_words_and_markers_follow_a_section_that_an_edit_made_longer(tmp_path):
    written = written_frames(SCORE)
    song = make_song(section_frames=move_frames(written, written[1], written[2], written[2] + 37))
    wav, path = song.save_for_daw(tmp_path / "ferry")
    assert (wav.name, path.name, soundfile.info(wav).subtype) == ("ferry.wav", "ferry.mid", "PCM_24")
    assert np.abs(soundfile.read(wav)[0].T - song.audio).max() <= 2**-23 and TinyTag.get(wav).artist == "Zoë"

    midi, half_frame = read_midi(path), 0.021
    assert [one.text for one in midi.markers] == [one.label for one in song.sections]
    assert [one.time for one in midi.markers] == pytest.approx([one.start for one in song.sections], abs=half_frame)
    assert [round(one.qpm, 2) == SCORE.bpm for one in midi.tempos] == [True, False, True]
    edges = [[*(one.start for one in sections), sections[-1].end] for sections in (SCORE.sections, song.sections)]
    starts = np.interp([SCORE._music.seconds_at(note.start) for note in SCORE._music.vocal], *edges)
    vocal = next(track for track in midi.tracks if track.name == "Vocal")
    assert [note.time for note in vocal.notes] == pytest.approx(starts, abs=half_frame)
    assert find_letters("".join(one.text for one in list_words(midi))) == find_letters(LYRICS)
    assert {one.time for one in list_words(midi)} <= {note.time for note in vocal.notes}


def test_the_midi_of_a_song_that_was_cut_ends_with_its_audio(tmp_path):
    midi = read_midi(make_song(frames=written_frames(SCORE)[2] - 1).save_for_daw(tmp_path)[1])
    assert (len(midi.markers), len(midi.tempos)) == (2, 1) and midi.end() <= SCORE.sections[1].end + 0.001
    words = find_letters("".join(one.text for one in list_words(midi)))
    assert words and find_letters(LYRICS).startswith(words) and words != find_letters(LYRICS)


def test_the_command_overwrites_nothing_unasked_and_leaves_no_other_songs_midi(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_song(frames=50).save("plain")
    song = Song.load(ROOT / "tests/released/song-v1")
    song.save("one.mp3.take")
    song.save("one.mp3")
    assert cli("daw", "one.mp3")[:2] == (0, "one-daw/one-daw.wav\none-daw/one-daw.mid\n")
    assert_refused(cli("daw", "one.mp3"), "already exists")
    assert_refused(cli("daw", "one.mp3", "-o", "a.wav"), "need a folder")
    code, _, err = cli("daw", "plain", "-o", "one-daw", "--overwrite")
    assert code == 0 and "no MIDI file" in err and [path.name for path in tmp_path.glob("one-daw/*")] == ["one-daw.wav"]
    replace(song, audio=None).save("unfinished")
    assert_refused(cli("daw", "unfinished"), "no audio yet")
