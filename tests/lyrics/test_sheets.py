"""Lyric sheets as people write them for song generators, and as Chinese players store them."""

import numpy as np
import pytest
from score_support import INPUTS

from yue2_hf import Song, check_lyrics, tidy_lyrics
from yue2_hf.common.errors import collect_warnings
from yue2_hf.lyrics.stanzas import stanzas
from yue2_hf.lyrics.tidying import clean_lyrics
from yue2_hf.lyrics.words import lyric_lines
from yue2_hf.song import spans
from yue2_hf.song.arguments import make_request
from yue2_hf.song.request import read_request_file

DIRECTIONS = read_request_file(INPUTS / "directions.json")
SHEET = DIRECTIONS["lyrics"]
ROOF, ROPE = "Rain on the tin roof all night long", "Salt on the rope and on my hands"


def test_directions_change_no_line_and_give_no_warning():
    sung = [line for line in SHEET.splitlines() if line and not line.startswith("[")]
    assert len(sung) == 6 and lyric_lines(SHEET) == lyric_lines(tidy_lyrics(SHEET)) == sung
    assert tidy_lyrics(SHEET) == SHEET.replace("[Guitar solo]", "[Solo]")
    with collect_warnings() as warnings:
        assert make_request(DIRECTIONS).lyrics == SHEET
    assert warnings == check_lyrics(SHEET) == []


@pytest.mark.parametrize(
    ("section", "new", "wanted"),
    [
        (None, SHEET.replace("rope", "sail"), SHEET.replace("rope", "sail")),
        ("verse", SHEET.replace("rope", "sail"), SHEET.replace("rope", "sail")),
        ("verse", f"{ROPE}\n{ROOF}", SHEET.replace(f"{ROOF}\n[softly]\n{ROPE}", f"{ROPE}\n{ROOF}")),
        ("verse", f"[Male vocal]\n{ROOF}", f"[Verse]\n[Male vocal]\n{ROOF}" + SHEET.split("[Build-up]")[1]),
    ],
    ids=["changed words", "whole lyrics", "plain words", "new directions"],
)
def test_a_retake_changes_only_the_section_with_the_new_words(section, new, wanted):
    request = make_request(DIRECTIONS)
    song = Song(request, abc=request.abc, prompt_ids=[1], codes=np.zeros(700, int), latents=np.zeros((700, 64)))
    retake = spans.retake(song, None, None, section, 0, 1, new)
    assert (retake.request.lyrics, retake.changed) == (wanted, ("verse",))


@pytest.mark.parametrize(
    ("lyrics", "labels"),
    [
        ("[Verse]\nla\n[Guitar solo]\nla\n\n[Instrumental break]\n\nla\n\n[whispered]\nla", ["verse"]),
        ("[Verse]\n[Rap]\nla\n[Rap]\nla\n[Interlude]\nla", ["verse", "rap", "interlude"]),
        ("[Intro]\n[Verse 1] [Singer 2]\n[zh]啦\n\n[Voice 2]\nla", ["verse"]),
        ("[Epic Final Chorus]\nla\n[Build into chorus]\nla\n[Soft pre-chorus]\nla", ["chorus", "pre-chorus"]),
        ("[Verse]\nla\n[Drop]\nla\n\n[Drop]\nla\n\n[Solo]\nla\n\n[B]\nla", ["verse", "drop", "solo", "b"]),
        (f"\ufeff[Verse 1: {'breathy voice, ' * 9}]\r\nla\r\n\r\n[Outro]\r\n[fades away]", ["verse"]),
    ],
)
def test_which_tags_open_a_section(lyrics, labels):
    for text in (lyrics, tidy_lyrics(lyrics)):
        assert [one.label for one in stanzas(text)] == labels


@pytest.mark.parametrize("later", ["[Chorus]\n[Chorus, with a choir]\nho", "[Chorus]\n[Instrumental]"])
def test_tidying_adds_no_words_to_a_chorus_that_has_its_own_or_is_played(later):
    assert tidy_lyrics(text := f"[Chorus]\nla\n\n{later}\n") == text


def test_a_chinese_players_file_leaves_only_what_is_sung():
    text = (INPUTS / "credits-zh.lrc").read_text(encoding="utf-8")
    sung = "纸船漂过小石桥\n灯笼照着旧街角\n晚风慢慢吹\n晚风慢慢吹\n我说：明天还来\n"
    assert clean_lyrics(text).text == sung and tidy_lyrics(text) == f"[Verse]\n{sung}"


@pytest.mark.parametrize(
    ("typed", "sung"),
    [
        ("作曲：甲\n男：风吹\n女：雨落\n混音：乙", "男：风吹\n女：雨落\n"),
        ("[00:01]作曲：甲\n[00:09]男：风吹\n[00:12]女：雨落\n[00:15]混音：乙", "男：风吹\n女：雨落\n"),
        ("[00:01]作曲：甲\n[00:02]冬不拉：丙\n[00:03]混音：乙\n[00:09]风吹", "风吹\n"),
        ("[00:12]Hold on - hold on\n[00:15]风吹（重复三次）", "Hold on - hold on\n风吹\n风吹\n风吹\n"),
        ("副歌：\n风吹\n\n（重复副歌）", "[Chorus]\n风吹\n\n[Chorus]\n风吹\n"),
        ("la\n\nho\n(Repeat)\n\nhey", "la\n\nho\n\nho\n\nhey\n"),
    ],
)
def test_credits_and_repeats_are_told_from_sung_lines(typed, sung):
    assert clean_lyrics(typed).text == sung
