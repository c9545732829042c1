import random
import subprocess
import sys
from fractions import Fraction

import pytest
from score_support import random_music

from yue2_hf.score.formats.reading import read_any_abc, read_score
from yue2_hf.score.music import WHOLE, ScoreError
from yue2_hf.score.reader import read_abc
from yue2_hf.score.writer import VOICE_LINES, write_abc

DIALECT = "\n".join(["X:1", "T:", "M:4/4", "L:1/16", "Q:1/4=96", *VOICE_LINES, "K:G", ""]) + (
    '% verse\nV: Vocal\n"G"G8A8|"D"d16|\nV: Ins\nZ|z8f8|\n% chorus\nV: Vocal\n"C"c16|"G"B16|\nV: Ins\nZ|Z|\n'
)
JIG = """X:7
T:A Jig
R:jig
M:6/8
L:1/8
Q:3/8=100
K:Ador
P:A
|:E|"Am"~A3 {c}BAG|"G9"(3GAB d !trill!f>ed|1 "Am"[Ace]3 A2:|2 "Am"A3-A2||
w: la la la
P:B
e|a2^g =g/f/ed|e3 z2|]
"""


def tune(body, key="C", meter="4/4", unit="1/4"):
    return f"X:1\nM:{meter}\nL:{unit}\nQ:1/4=100\nK:{key}\n{body}\n"


def letters(text, track=None):
    return "".join("C.D.EF.G.A.B"[note.pitch % 12] for note in read_any_abc(text, track)[0].vocal)


def music_lines(text):
    lines = write_abc(read_any_abc(text)[0]).splitlines()[8:]
    return "".join(line for line in lines[: lines.index("V: Ins")] if "|" in line)


def test_the_dialect_keeps_its_text_however_it_was_saved(tmp_path):
    clean = (read_abc(DIALECT).music, DIALECT, ())
    for text in (
        DIALECT,
        DIALECT.rstrip(),
        "\ufeff" + DIALECT.replace("\n", "\r\n"),
        DIALECT.replace("\n", "\r"),
        "\n  " + DIALECT.replace("\n", " \t\n\n").replace("|", " | ").replace("K:", "K: "),
        f"Here it is:\n```abc\n{DIALECT}```\nEnjoy!",
    ):
        assert read_any_abc(text) == clean
    (tmp_path / "a.ABC").write_text(DIALECT, encoding="utf-16")
    assert read_score(tmp_path / "a.ABC") == clean
    assert letters(DIALECT, "ins") == "."


def test_a_cut_off_score_is_mended():
    music, text, warnings = read_any_abc(DIALECT[:-16])
    assert (len(music.bars), text) == (2, None)
    assert "cut off" in warnings[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("d16", "d12", "line 11, voice Vocal, bar 2: its lengths add up to 12"),
        ("G8A8", "A8", "line 11, voice Vocal, bar 1: its lengths add up to 8"),
        ("B16", "B8", "line 16, voice Vocal, bar 4: its lengths add up to 8"),
        ("G8A8", "G8-A8", "line 11, voice Vocal, bar 1: a tie"),
        ("G8A8", "G8?8", "line 11, voice Vocal, bar 1: '.8"),
        ("Z|z8f8|", "Z|", "line 13, voice Ins, bar 1: this line has 1 bars"),
        ('% chorus\nV: Vocal\n"C"c16', '\n\n% chorus\nV: Vocal\n"C"c8', "line 18, voice Vocal, bar 3"),
    ],
)
def test_a_real_fault_in_the_dialect_is_an_error(old, new, message):
    for title in ("T:", "T:Named"):
        with pytest.raises(ScoreError, match=message if title == "T:" else "line|bars"):
            read_any_abc(DIALECT.replace(old, new).replace("T:", title))


def test_the_dialect_with_ordinary_features_is_imported():
    loose = DIALECT.replace("T:", "T:Song").replace("4/4", "C").replace("G8A8", "(G8 [FA]8)").replace('"D"', '"Dadd9"')
    music, text, report = read_any_abc(loose)
    assert (music, text) == (read_abc(DIALECT).music, None)
    assert report[0].startswith("read as ordinary ABC")


def test_both_readers_find_the_same_notes():
    for seed in range(60):
        music = random_music(random.Random(seed))
        if music.vocal:
            found = read_any_abc(write_abc(music).replace(" clef=treble", ""))[0]
            octaves = found.vocal[0].pitch - music.vocal[0].pitch
            assert octaves % 12 == 0
            if music.unit <= 32:
                assert [note._replace(pitch=note.pitch - octaves) for note in found.vocal] == list(music.vocal), seed
                assert found.ins == music.ins, seed


def test_a_tune_book_jig():
    music, _, report = read_any_abc(JIG)
    assert (music.bpm, music.bars[0].key, {str(bar.meter) for bar in music.bars}) == (150, "Am", {"6/8"})
    assert music_lines(JIG) == 'z16z4E4|"Am"A12B4A4G4|"G7"G3A2B3d4^f6e2d4|"Am"e12A8E4|'
    assert [bar.labels for bar in music.bars if bar.labels] == [("verse",), ("chorus",)]
    assert len(music.bars) == 9
    assert {"grace notes are left out", "ornaments are left out", "chords rewritten: G9 as G7"} < set(report)


@pytest.mark.parametrize(
    ("body", "played"),
    [
        ("C4|D4:|E4|]", "CDCDE"),
        ("C4|:D4:|E4:|", "CDDEE"),
        ("|:C4::D4:|:E4:||:F4:|", "CCDDEEFF"),
        ("|:C4|1D4:|2E4||F4:|", "CDCEFF"),
        ("|:C4|[1 D4|E4:|\n[2 F4|:G4|1A4:|2B4|]", "CDECFGAGB"),
        ("|:C4|1,2D4:|3E4|]", "CDCDCE"),
        ("|:C4|1D4:|2E4:|3F4|]", "CDCECF"),
        ("|:C4|1D4:|2E4|F4|1G4:|2A4|]", "CDCEFGFA"),
        ("|:C4|1D4:|2E4|F4:|", "CDCEFF"),
        ("kC4| : UD2 [E2z2]:|", "CDEDE"),
        ("C4|\n: D4:|", "CDD"),
        ("|:C4::|D4|", "CCCD"),
    ],
)
def test_repeats_are_unrolled(body, played):
    assert letters(tune(body)) == played


def test_parts_follow_the_headers_order():
    assert letters("P:A2(BA)2\n" + tune("P:A\nC4|\nP:B\nD4:|")) == "CCDDCDDC"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (tune("^F f =f F|^F4-|F2 F2|"), "^F4f4=f4F4|^F16-|^F8=F8|"),
        (tune("C>D E<F|G3/2A/ B//c//d/ z|"), "C6D2E2F6|G6A2Bcd2z4|"),
        (tune("(3:2:2 C D/ E2 z|"), "C4-CD3E16z8|"),
        (tune("FBce|", "D Mixolydian"), "F4B4=c4e4|"),
        (tune("FBce|", "D phr ^f"), "^F4B4c4_e4|"),
        (tune("F2[K:F]B2|[L:1/8]c8|", "G"), "F8[K:F]B8|c16|"),
        (tune("CD|EFGA|B|", meter="C|"), "z8C4D4|E4F4G4A4|B4z12|"),
        (tune("CDE|FGA|", meter="none"), "C4D4E4|F4G4A4|"),
        ("K:C\nCDEFGABc cB", "C2D2E2F2G2A2B2c2|c2B2z12|"),
        (tune("c4 & E2G2|Z2|x2 C2|"), "c16|Z2|z8C8|"),
    ],
)
def test_notation(text, lines):
    assert music_lines(text) == lines


def test_pitches_and_times_agree_with_music21():
    from music21 import converter

    for key in ("Eb", "F#m", "Ddor", "Amix"):
        text = tune("G>A B<c d3/2e/ f2|[CEg]4 z2 a/b/c'|F2-F^G _B,2 =C2|", key, unit="1/8")
        theirs = converter.parse(text, format="abc").stripTies().flatten().notes
        expected = [(Fraction(one.offset), Fraction(one.quarterLength), max(one.pitches).midi) for one in theirs]
        ours = read_any_abc(text)[0].vocal
        assert [(Fraction(4 * at, WHOLE), Fraction(4 * size, WHOLE), pitch) for at, size, pitch in ours] == expected


def test_a_chat_answer_with_voices_a_wrong_bar_and_a_second_tune():
    body = 'V:1 name="Bass" clef=bass\nV:2 name="Lead"\n\n% Verse 1\n[V:1] C,4|G,3|C,4|\n[V:2] cdef|gag|c4|\n\nA bed'
    text = f"Sure! A tune:\n\n```abc\n{tune(body)}```\nAnd:\n```\n{tune('D4|')}```\nK: is the key."
    music, _, report = read_any_abc(text)
    assert (letters(text), letters(text, "bass")) == ("CDEFGAGC", "CGC")
    assert ([str(bar.meter) for bar in music.bars], music.bars[0].labels) == (["4/4", "3/4", "4/4"], ("verse",))
    assert {"only the first of 2 tunes is read", "bars that do not fit the meter get one of their own: 2"} < set(report)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no K: line"),
        (tune(""), "no pitched notes"),
        (tune("C4|D#4|"), "line 6, bar 2: '#4|' is not ABC"),
        (tune("C4|", key="H"), "line 5: 'H' is not a key"),
        pytest.param(tune("CDEF|" * 400_000), "the limit is 2,000,000", id="huge"),
        (tune("C/0|"), "zero"),
        (tune("c''''''''|"), "MIDI range"),
        (tune("C4|Z999999|"), "20,000 bars"),
        (tune("C9999|", unit="9999/1"), "20,000 bars"),
        ("P:((A999)999)999\n" + tune("P:A\nC4|"), "bars when it is unrolled"),
        ("P:(A999)19\n" + tune("P:A\nC4::::|"), "bars when it is unrolled"),
    ],
)
def test_refusals_name_their_cause(text, message):
    with pytest.raises(ScoreError, match=message.replace("|", r"\|")):
        read_any_abc(text)


def test_damaged_text_is_refused_or_gives_a_valid_score():
    refused = 0
    for seed in range(600):
        rng = random.Random(seed)
        text = list(rng.choice((JIG, DIALECT)))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(3)] = rng.choice('|:[]()"-<>&/0139^_zZAc,\n %KV²')
        try:
            music = read_any_abc("".join(text))[0]
        except ScoreError as error:
            assert "\n" not in str(error)
            refused += 1
        else:
            assert read_abc(write_abc(music)).music == music, seed
    assert 0 < refused < 600


def test_reading_abc_imports_nothing_heavy():
    code = (
        f"import sys; from yue2_hf.score.formats.reading import read_any_abc; read_any_abc({JIG!r}); "
        "print({'torch', 'numpy', 'transformers', 'mido', 'music21'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
