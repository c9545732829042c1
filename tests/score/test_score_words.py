import random
import re

import mido
import pytest
from score_support import EXAMPLE, INPUTS, random_music
from test_score_fit import SHORT, list_pitches, list_sections, sing, write_lyrics
from test_score_midi import BEAT, meta, saved, track

from yue2_hf import RequestError, Score
from yue2_hf.app.server.bodies import read_song_fields
from yue2_hf.app.studio.form import Form
from yue2_hf.app.studio.imports import import_file
from yue2_hf.common.errors import collect_warnings
from yue2_hf.score.formats.reading import read_any_abc
from yue2_hf.score.music import QUARTER
from yue2_hf.song.arguments import make_request
from yue2_hf.song.request import request_fields, require_texts

WORDS = {
    "words.musicxml": "[Verse]\nMorning over the harbour wall\nEvening under the willow tree\n\n"
    "[Chorus]\nCarry me home again\n",
    "words.kar": "[Verse]\nPaper lanterns\nFloating away\n\nFollow them home\n",
    "words-lyric-events.mid": "[Verse]\nSilver river\nRunning along\n",
}
HEADER = "X:1\nM:4/4\nL:1/4\nQ:100\nK:C\n"
HYMN = HEADER + "CDEG|AGz2|\nw:1.~Rain on the roof all night\nw:2.~Salt on the rope and hands\n"


def read(text):
    return Score(*read_any_abc(text))


def list_syllables(score):
    return [(start // QUARTER, text.strip()) for start, text in score._music.verses[0]]


@pytest.mark.parametrize("name", WORDS)
def test_a_files_words_are_read_sung_and_written(name, tmp_path):
    score = Score.load(INPUTS / name)
    assert score.lyrics == WORDS[name] and not any("words" in one for one in score.warnings)
    request, sung, warnings = sing({"style": "folk", "abc": INPUTS / name})
    assert request.lyrics.split("[Verse]")[1].startswith(WORDS[name][7:30]) and not request.instrumental
    assert sung._music.vocal == score._music.vocal and "syllables" not in warnings
    for suffix in (".mid", ".musicxml"):
        again = Score.load(score.save(tmp_path / f"again{suffix}"))
        assert (again, again._music.verses) == (score, score._music.verses)


def test_the_users_choice_comes_first():
    fields = {"style": "folk", "abc": INPUTS / "words.kar"}
    request, score, _ = sing(fields, instrumental=True)
    assert request.instrumental and not score._music.vocal
    request, score, _ = sing(fields, lyrics=SHORT["lyrics"])
    assert request.lyrics == SHORT["lyrics"] and [label for label, _ in list_sections(score)] == ["verse", "chorus"]


def test_every_door_sings_them():
    require_texts(request_fields({"style": "folk", "abc_path": "words.kar"}, "the row", INPUTS), "the row")
    with pytest.raises(RequestError, match="has no lyrics"):
        require_texts(request_fields({"style": "folk", "abc_path": "bad-key.mid"}, "the row", INPUTS), "the row")
    assert "Salt on the rope" in make_request(read_song_fields({"style": "folk", "abc": HYMN}, "the body")).lyrics
    assert import_file(Form(), INPUTS / "words.kar").lyrics == WORDS["words.kar"]
    assert import_file(Form(lyrics="mine"), INPUTS / "words.kar").lyrics == "mine"


def test_melismas_and_edits():
    score = Score.load(INPUTS / "words.musicxml")
    assert list_syllables(score)[-4:] == [(18, "me"), (20, "home"), (21, "a"), (22, "gain")]
    assert score.with_key("D").with_tempo(80).harmonize().lyrics == score.lyrics
    assert score.arrange(["chorus"]).lyrics == "[Chorus]\nCarry me home again\n"
    assert score.instrumental().lyrics is score.with_lyrics(None).lyrics is None


def test_verses_without_a_repeat_are_all_sung():
    score = read(HYMN)
    assert score.lyrics == "[Verse]\nRain on the roof all night\n\nSalt on the rope and hands\n"
    _, sung, warnings = sing({"style": "folk", "abc": HYMN})
    assert list_pitches(sung) == list_pitches(score) * 2 and "once for each verse" in warnings


@pytest.mark.parametrize(
    ("body", "syllables"),
    [
        ("CDEF|GzAB|\nw:hel-lo_ * my~own dar-", [(0, "hel"), (1, "lo"), (4, "my own"), (6, "dar")]),
        ('C{E}D-DF|GABc|\nw:a--way | sch\\"on % soft', [(0, "a"), (1, "way"), (4, "schön")]),
        ("CDEF|\nGABc|\nw:one two\n+:three", [(4, "one"), (5, "two"), (6, "three")]),
        ("CD\\\nEF|\nw:one two three", [(0, "one"), (1, "two"), (2, "three")]),
        ("C2D2|\nw:one two three", [(0, "one"), (2, "two three")]),
        ("|:C4|1D4:|2E4|\nw:one two\nw:three * four", [(0, "one"), (4, "two"), (8, "three"), (12, "four")]),
    ],
)
def test_abc_words_follow_their_notes(body, syllables):
    assert list_syllables(read(f"{HEADER}{body}\n")) == syllables


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("C4|D4!fine!|E4|!D.C.!|]\nw:one two three", "one two three one two"),
        ('C4|SD4|"^Fine"E4|"D.S. al Fine"F4|]\nw:one two three four\nw:* five six', "one two three four five six"),
    ],
)
def test_words_follow_a_jump(body, words):
    assert read(f"{HEADER}{body}\n").lyrics.split()[1:] == words.split()


def test_words_under_the_tune_are_laid_out():
    text = f"{HEADER}CDEG|AGz2|\nW:1. Rain on the roof all night\nW:2. Salt on the rope and hands\n"
    assert read(text).lyrics == "Rain on the roof all night\n\nSalt on the rope and hands\n"
    assert len(list_pitches(sing({"style": "folk", "abc": text})[1])) == 12


def load_karaoke(tmp_path, texts, rest=0):
    notes = [(index * BEAT, BEAT, 60 + index % 5) for index in range(rest + len(texts))]
    events = [meta(start, "lyrics", text=text) for (start, *_), text in zip(notes[rest:], texts, strict=True)]
    return Score.load(saved(tmp_path, track("", notes) + events))


@pytest.mark.parametrize(
    ("line", "encoding"),
    [
        ("夜空の星を見上げて表に出る", "cp932"),  # The second byte of 表 is a backslash.
        ("纸船漂过小石桥灯笼照着旧街角", "gbk"),
        ("紙船漂過小石橋燈籠照著舊街角", "big5"),
        ("아 리 랑 고 개 로 넘 어 간 다", "euc-kr"),
        ("Über die Brücke gehen wir", "cp1252"),
        ("Über die Brücke gehen wir", "utf-8"),
    ],
)
def test_karaoke_in_old_encodings(tmp_path, line, encoding):
    pieces = re.findall(r"\S+ ?" if " " in line else ".", line)
    score = load_karaoke(tmp_path, [piece.encode(encoding).decode("latin-1") for piece in pieces])
    assert "".join(score.lyrics.split()) == "[Verse]" + line.replace(" ", "")
    assert any("not in UTF-8" in one for one in score.warnings) == (encoding != "utf-8")


def test_a_melody_tracks_intro_is_not_sung(tmp_path):
    score = load_karaoke(tmp_path, ["Sil-", "ver", "riv-", "er"], rest=8)
    request, sung, _ = sing({"style": "folk", "abc": score})
    assert "Silver river" in request.lyrics
    assert list_sections(sung) == [("intro", 0), ("verse", 4)] and len(sung._music.ins) == 8


def test_lyrics_go_under_the_notes(tmp_path):
    score = Score.from_abc(SHORT["abc"]).fit(SHORT["lyrics"]).with_lyrics(SHORT["lyrics"])
    assert score.lyrics == SHORT["lyrics"]
    assert [start for start, _ in score._music.verses[0]] == [note.start for note in score._music.vocal]
    events = [one.text for one in mido.MidiFile(score.save(tmp_path / "a.mid")).tracks[1] if one.type == "lyrics"]
    assert events[4:7] == ["all ", "night\r", "Salt "]
    assert ">Gulls<" in score.save(tmp_path / "a.svg").read_text()
    # The verse's upbeat lies in the intro, and the text keeps its spelling.
    worded = Score.from_abc(EXAMPLE).with_lyrics("[Verse]\nThe kettle hums at half past five\n[Chorus]\nGood morning")
    assert worded.to_abc() == EXAMPLE and worded._music.verses[0][0] == (worded._music.vocal[0].start, "The ")
    assert list_syllables(worded)[-3:] == [(22, "Good"), (23, "mor"), (24, "ning")]


def test_no_word_is_lost_under_any_tune(tmp_path):
    chance = random.Random(1)
    for _ in range(15):
        music, lyrics = random_music(chance), write_lyrics(chance).replace(" x2", "")
        if music.vocal:
            with collect_warnings():
                score = Score(music).with_lyrics(lyrics)
                again = Score.load(score.save(tmp_path / "a.musicxml", overwrite=True))
            assert score._music == music and score.lyrics.count("la") >= lyrics.count("la")
            assert again.lyrics.split().count("la") == score.lyrics.split().count("la")


def test_any_w_line_is_read():
    chance = random.Random(2)
    for _ in range(200):
        line = "".join(chance.choices(["la", "é", "1.", "\\u0000", "\\ud800", "[", "]", *"  -_*|~\\&%"], k=9))
        with collect_warnings():
            lyrics = read(f"{HEADER}|:CDEF|GABc:|\nw:{line}\n").lyrics
        assert lyrics is None or lyrics.replace("\n", "").isprintable()


def test_an_unknown_meta_event_keeps_its_time():
    score = Score.load(INPUTS / "unknown-meta.mid")
    assert [note.start / QUARTER for note in score._music.vocal] == [0, 1, 2, 4, 5, 6, 8, 9, 10]
    assert list_pitches(score) == [60, 62, 64, 65, 67, 69, 67, 64, 60]
    assert not any("rounded" in one for one in score.warnings)


@pytest.mark.parametrize("signature", [None, b"\xf8\x00", b"\x02\x02"])
def test_an_impossible_key_signature_is_left_out(tmp_path, signature):
    data = (INPUTS / "bad-key.mid").read_bytes()
    at = data.index(b"\xff\x59\x02") + 3
    (tmp_path / "a.mid").write_bytes(data[:at] + (signature or data[at : at + 2]) + data[at + 2 :])
    score = Score.load(tmp_path / "a.mid")
    assert list_pitches(score) == [62, 64, 66, 67, 69, 71, 73, 74, 69, 66, 64, 62, 62] and score.key == "D"
    assert "stands for no key" in score.warnings[0] and "no key is given; the notes suggest D" in score.warnings
