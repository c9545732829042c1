import doctest
import random
import re
from pathlib import Path

import numpy as np
import pytest
from support import QUICK_FLAGS, ROOT, STYLE

from yue2_hf import RequestError, Score, Song, check_lyrics, tidy_lyrics
from yue2_hf.app.commands import generate
from yue2_hf.common.errors import collect_warnings
from yue2_hf.lyrics import tidying
from yue2_hf.lyrics.stanzas import stanzas
from yue2_hf.lyrics.tidying import clean_lyrics
from yue2_hf.lyrics.words import lyric_lines
from yue2_hf.score.lyrics_fit import fit_warnings
from yue2_hf.song import spans
from yue2_hf.song.arguments import make_request
from yue2_hf.song.request import read_request_file

KETTLE, FERRY = "The kettle hums", "Hold the last ferry"
VERSE, CHORUS = f"[Verse]\n{KETTLE}\n", f"[Chorus]\n{FERRY}\n"
CHORD_SHEET = f"Capo 2\n\nVerse:\nG       D\n{KETTLE}\n\nChorus:\nC   G   D\n{FERRY}\n\n(Repeat chorus)\n"
# The text, the lines that are named, and the text tidied.
PASTED = {
    "chord sheet": (CHORD_SHEET, [1, 3, 4, 7, 8, 11], f"{VERSE}\n{CHORUS}\n{CHORUS}"),
    "chords in the line": ("{title: Ferry}\n{soc}\n[G]Hold the [D/F#]last fer[Em7]ry\n{eoc}", [1, 2, 3, 4], CHORUS),
    "chords after a heading": (f"Intro: G D Em C x2\n{CHORUS}", [1], f"[Intro]\n\n{CHORUS}"),
    "lrc": (f"[ti:Ferry]\n[00:10.00]{KETTLE}\n[00:14.00]{FERRY}", [1, 2, 3], f"{VERSE}{FERRY}\n"),
    "lrc with shared lines": (
        f"[00:05.00][00:20.00]{FERRY}\n[00:09.00][00:19.00]\n[00:10.5]The <00:11.00>kettle hums",
        [1, 2, 3],
        f"{CHORUS}\n{VERSE}\n{CHORUS}",
    ),
    "subtitles": (
        f"1\n00:00:10,000 --> 00:00:14,000\n{KETTLE}\n\n2\n00:00:14,000 --> 00:00:18,000\n<i>{FERRY}</i>\n",
        [1, 2, 5, 6, 7],
        f"{VERSE}{FERRY}\n",
    ),
    "transcript": (f"0:10\n{KETTLE}\n0:14 {FERRY}\n0:20", [1, 3, 4], f"{VERSE}{FERRY}\n"),
    "lyrics site": (
        f"12 Contributors\nFerry Lyrics\n[Verse: Ann]\n{KETTLE}\nYou might also like\n[Chorus]\n{FERRY}3Embed",
        [1, 2, 5, 7],
        f"{VERSE}\n{CHORUS}",
    ),
    "credits": (f"作词 : 某人\n{VERSE}Writer(s): Someone\nLyrics © A Publisher", [1, 4, 5], VERSE),
    "chat model": (
        f"Sure! Here's a song about ferries:\n\n# Ferry\n\n**[Verse]**\n*{KETTLE}*  \n---\n### Chorus\n{FERRY}\n\n"
        "Let me know if you'd like any changes!",
        [1, 3, 5, 6, 7, 8, 11],
        f"{VERSE}\n{CHORUS}",
    ),
    "html": ("[Verse]<br>Rock &amp; roll<br/>", [1], "[Verse]\nRock & roll\n"),
    "escaped breaks": (rf"[Verse]\n{KETTLE}\n\n[Chorus]\n{FERRY}", [1], f"{VERSE}\n{CHORUS}"),
    "rtf": ("{\\rtf1\\ansi{\\fonttbl\\f0 Arial;}\\f0 Verse:\\\nCaf\\'e9 au lait}", [], "[Verse]\nCafé au lait\n"),
    "no tags": (f"{FERRY}\n\n{KETTLE}\n\n\n{FERRY}", [], f"{CHORUS}\n{VERSE}\n{CHORUS}"),
    "words before the first tag": (f"{KETTLE}\n{CHORUS}", [1], f"{VERSE}\n{CHORUS}"),
    "counts": (f"[Verse]\n{KETTLE} (x2)\n{CHORUS}x2", [2, 5], f"{VERSE}{KETTLE}\n\n{CHORUS}\n{CHORUS}"),
    "a bare chorus tag": (f"{CHORUS}[Bridge]\n[Chorus]", [4], f"{CHORUS}\n[Bridge]\n\n{CHORUS}"),
    "a stanza after a repeat": (f"{CHORUS}Repeat chorus\n\n{KETTLE}", [3], f"{CHORUS}\n{CHORUS}\n{VERSE}"),
}
HEADINGS = {
    "[Chorus]": [
        "Chorus:",
        "(Chorus)",
        "**Chorus**",
        "【副歌】",
        "CHORUS",
        "## Chorus",
        "**Chorus:**",
        "副歌：",
        "サビ",
    ],
    "[Verse 2]": [
        "Verse 2",
        "verse two:",
        "Verse II.",
        "（主歌2）",
        "Verse 2 (softly)",
        "**Verse 2: Ann**",
        "Куплет 2:",
    ],
    "[Pre-Chorus]": ["Pre-Chorus:", "(pre chorus)", "--- Prechorus ---"],
    "[Solo]": ["Solo:", "(Guitar solo)"],
}
SUNG = [
    *(
        "Break",
        "(silence)",
        "Solo",
        "Bridge over the water",
        "The last bridge",
        "Verse after verse",
        "Break (my heart)",
    ),
    *("A", "Do Do Do", "Go", "Am I late", "5:15 and the kettle hums", "Think twice", "I called 3 times", "(ooh, ooh)"),
    *(
        "Chorus of the gulls",
        "Written by the rain",
        "Here is my song",
        "Let me know if you love me",
        "Words by the sea",
    ),
    *("F*** the r*in", "Me & you", "啦啦啦", "She said: hold on", "1, 2, 3, 4", "Hook, line and sinker", "My 4x4"),
    *("我抱着吉他：唱首歌", "和声：啦啦啦", "Love and repeat (repeat)"),
    *("Music: my first love", "Style: I have none", "G6", "A B C\nD E F\nG", "Think twice (twice)", "C-A-F-E"),
    *("My heart, all rights reserved", "Written By The Rain", "Would you like me to adjust my dreams?"),
    "5:15 I wake\nand wait\nand wait\n6:30 I leave\nand walk\nand walk\n9:00 I sit\nand sit\nand sit",
]


def named_lines(messages):
    return sorted({int(found[1]) for message in messages if (found := re.match(r"line (\d+) ", message))})


@pytest.mark.parametrize("kind", PASTED)
def test_pasted_lyrics_are_named_and_tidied(kind):
    text, lines, tidy = PASTED[kind]
    for typed in (text, "\ufeff" + text.replace("\n", "\r\n"), re.sub("(?<= ) ", "\u00a0", text)):
        assert check_lyrics(typed) and named_lines(check_lyrics(typed)) == lines
        assert tidy_lyrics(typed) == tidy
    assert check_lyrics(tidy) == []


@pytest.mark.parametrize("kind", PASTED)
def test_cleaning_does_what_is_certain_and_guesses_nothing(kind):
    text, _, tidy = PASTED[kind]
    untagged = f"{KETTLE}\n{FERRY}\n"
    wanted = {
        **dict.fromkeys(("no tags", "words before the first tag", "a bare chorus tag"), text),
        **dict.fromkeys(("lrc", "subtitles", "transcript"), untagged),
        "lrc with shared lines": f"{FERRY}\n\n{KETTLE}\n\n{FERRY}\n",
        "lyrics site": tidy.replace("[Verse]", "[Verse: Ann]"),
    }.get(kind, tidy)
    clean, warnings = clean_lyrics(text)
    assert clean == wanted == clean_lyrics(clean).text and tidy_lyrics(clean) == tidy
    assert ("cleaned up" in warnings[0]) == (clean != text) and not re.search(r"--|\(\)", " ".join(warnings))


def test_clean_lyrics_keep_their_bytes():
    text = f"\ufeff[verse - soft]  \r\n  {KETTLE}\r\n\r\n\r\n[Chorus x2] {FERRY}"
    assert clean_lyrics(text) == (text, [])
    assert clean_lyrics(f"Capo 2\n{text}").text == f"[verse - soft]\n{KETTLE}\n\n[Chorus x2]\n{FERRY}\n"


def test_a_request_is_cleaned_unless_it_is_verbatim():
    fields = {"style": STYLE, "lyrics": CHORD_SHEET}
    with collect_warnings() as warnings:
        request, verbatim = make_request(fields), make_request(fields | {"verbatim": True})
    assert (request.lyrics, request.typed_lyrics) == (PASTED["chord sheet"][2], CHORD_SHEET)
    assert (verbatim.lyrics, verbatim.typed_lyrics) == (CHORD_SHEET, None)
    assert warnings == [
        "The lyrics were cleaned up: headings made tags (lines 3, 7); repeated sections written out (line 11); "
        "chords taken out (lines 4, 8); credits or notes taken out (line 1)."
    ]
    assert make_request(fields | {"lyrics": VERSE}).typed_lyrics is None
    assert make_request(fields | {"lyrics": "words.txt", "verbatim": True}).lyrics == "words.txt"
    for lyrics, message in (("words.txt", "file name"), ("G  D  Em", "no line")):
        with pytest.raises(RequestError, match=message):
            make_request(fields | {"lyrics": lyrics})


@pytest.mark.parametrize("verbatim", [False, True])
def test_the_new_lyrics_of_an_edit_are_cleaned(verbatim):
    abc = Score.load(ROOT / "examples/score.abc").to_abc()
    request = make_request({"style": STYLE, "lyrics": f"{VERSE}\n{CHORUS}", "abc": abc, "verbatim": verbatim})
    song = Song(request, abc=abc, prompt_ids=[1], codes=np.zeros(2000, int), latents=np.zeros((2000, 64)))
    typed, chords = "G    D\nThe lamp is lit", "G    D\n" * verbatim
    for edit, given, sung in (
        (spans.retake(song, None, None, "verse", 0, 1, typed), f"[Verse]\n{typed}\n\n{CHORUS}", None),
        (spans.retake(song, None, None, None, 0, 1, whole := f"[Verse]\n{typed}\n\n{CHORUS}"), whole, None),
        (spans.extension(song, 5, "(Repeat chorus)", None, 0, 1), f"{request.lyrics}\n(Repeat chorus)", CHORUS),
    ):
        clean = f"{request.lyrics}\n{sung}" if sung else f"[Verse]\n{chords}The lamp is lit\n\n{CHORUS}"
        assert (edit.request.lyrics, edit.request.typed_lyrics) == ((given, None) if verbatim else (clean, given))


@pytest.mark.parametrize(("tag", "heading"), [(tag, one) for tag, forms in HEADINGS.items() for one in forms])
def test_a_heading_becomes_a_tag_and_is_not_a_line_to_time(tag, heading):
    text = f"{heading}\n{FERRY}"
    assert [heading in message for message in check_lyrics(text)] == [True]
    assert tidy_lyrics(text) == f"{tag}\n{FERRY}\n" and lyric_lines(text) == [FERRY]


@pytest.mark.parametrize("line", SUNG)
def test_words_that_look_like_something_else_stay(line):
    text = f"[Verse 1]\n{line}\n\n[Drop]\n\n[Outro]\n"
    assert check_lyrics(text) == [] and tidy_lyrics(text) == text and clean_lyrics(text) == (text, [])


@pytest.mark.parametrize("tag", ["[Chorus x2]", "[Chorus] (2x)", "[Final Chorus]", "[Chorus - soft]", "[Hook: both]"])
def test_a_tag_with_more_in_it_gives_no_warning(tag):
    score = Score.load(ROOT / "examples/score.abc")
    plain = "\n".join(f"[{one.label}]\n{'la ' * one.vocal_notes}" for one in score.sections)
    text = plain.replace("[chorus]", tag)
    assert text != plain and check_lyrics(text) == [] and fit_warnings(text, score._music) == []
    assert [one.label for one in stanzas(text)] == [one.label for one in stanzas(plain)]
    assert tidy_lyrics(f"{tag}\n{FERRY}") == (f"{CHORUS}\n{CHORUS}" if "2" in tag else CHORUS)


def test_a_score_may_have_a_repeated_chorus_twice():
    score = Score.load(ROOT / "examples/score.abc")
    text = "\n".join(f"[{one.label} x3]\n{'la ' * (one.vocal_notes // 3)}" for one in score.sections)
    assert fit_warnings(text, score._music) == [] and fit_warnings(text.replace(" x3", ""), score._music)


def test_many_lines_with_one_fault_share_a_message():
    text = "[Verse]\n" + "".join(f"[00:{n:02}.00]la\n" if n != 8 else "la\n" for n in range(20))
    assert named_lines(check_lyrics(text)) == [2, 3, 4, 5, 6] and "lines 7-9, 11-21 has" in check_lyrics(text)[-1]


def test_what_cannot_be_tidied_is_refused():
    assert "file name" in check_lyrics("~/my song.txt")[0]
    for text, message in (
        ("~/my song.txt", "file name"),
        ("G  D  Em", "no line that could be sung"),
        ("la\n" * 200_000, "the limit is"),
        ("[Chorus]\n" + "la" * 9000 + "\n[Chorus]" * 100, "repeats written out"),
    ):
        with pytest.raises(ValueError, match=message):
            tidy_lyrics(text)


def test_the_example_is_tidy_and_the_docstrings_run():
    lyrics = read_request_file(ROOT / "examples/song.json")["lyrics"]
    assert check_lyrics(lyrics) == [] and tidy_lyrics(lyrics) == lyrics
    assert doctest.testmod(tidying, verbose=False) == (0, 2)


def test_tidying_loses_no_sung_line_and_is_final():
    headings = [*(one for forms in HEADINGS.values() for one in forms), "[Chorus x2]", "(Repeat chorus)", "[Drop]"]
    added = ["", "", "G    D", "Capo 3", "You might also like", "[ar:Someone]", "---", "x2", "e|--0--2--3--|"]
    marks = ["{}", "{}", "  {} ", "[00:10.00]{}", "{} (x2)", "[G]{}", "<i>{}</i>", "Chorus: {}", "> {}"]
    for seed in range(300):
        rng = random.Random(seed)
        sung = [
            f"{rng.choice(SUNG).splitlines()[-1]} la {rng.choice(['away', 'tonight', '啦'])}"
            for _ in range(rng.randint(1, 12))
        ]
        lines = []
        for words in sung:
            lines += [*rng.choices(headings + added, k=rng.randint(0, 3)), rng.choice(marks).format(words)]
        text = rng.choice(["\n", "\r\n", "\\n"]).join(lines)
        tidy, clean = tidy_lyrics(text), clean_lyrics(text).text
        for result in (tidy, clean):
            kept = [line.strip() for line in result.splitlines() if line and not line.startswith("[")]
            remaining = iter(kept)
            assert all(words in remaining for words in sung) and set(kept) == set(sung), seed
        assert clean_lyrics(clean).text == clean, seed
        assert tidy_lyrics(tidy) == tidy and check_lyrics(tidy) == [], seed


def test_any_text_is_tidied_once_and_for_all_or_refused():
    pieces = [
        *"[]()*#:{}\\ \n\n\n",
        "Chorus",
        "Verse",
        " 2",
        "x2",
        "G",
        "Am",
        "00:10",
        "la",
        "repeat ",
        "【",
        "】",
        "<br>",
    ]
    for seed in range(1500):
        rng = random.Random(seed)
        text = "".join(rng.choices(pieces, k=rng.randint(1, 25)))
        check_lyrics(text)
        try:
            tidy, clean = tidy_lyrics(text), clean_lyrics(text).text
        except ValueError as error:
            assert "no line" in str(error)
        else:
            assert tidy_lyrics(tidy) == tidy and clean_lyrics(clean).text == clean, text


def test_the_commands_name_the_lines_and_keep_the_typed_text(pipe, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(generate, "load_pipeline", lambda *_: pipe)
    Path("words.txt").write_text(CHORD_SHEET)
    lyrics, tidy = ["--lyrics-file", "words.txt"], PASTED["chord sheet"][2]
    assert "Line 4 of the lyrics, 'G       D', has chords" in cli("check", *lyrics)[2]
    assert cli("check", *lyrics, "--tidy") == cli("check", "--style", STYLE, *lyrics, "--tidy") == (0, tidy, "")
    assert "--tidy needs lyrics" in cli("check", "--style", STYLE, "--tidy")[2]
    command = ["generate", "--model", "synthetic", "--style", STYLE, *lyrics, *QUICK_FLAGS, "--stop-after", "abc"]
    assert "The lyrics were cleaned up" in cli(*command, "-o", "pasted")[2]
    song = Song.load("pasted")
    assert song.request.typed_lyrics == CHORD_SHEET and tidy in pipe.tokenizer.decode(song.prompt_ids)
    assert cli(*command, "-o", "pasted", "--resume")[0] == 0
