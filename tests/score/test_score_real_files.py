"""Files as people and other programs really write them. Each case stands for a kind of file."""

import io
import zipfile

import pytest
from test_score_abc import DIALECT, letters, tune
from test_score_midi import BEAT, meta, saved, track
from test_score_musicxml import CLOSE, OPEN, document, note

from yue2_hf import Score
from yue2_hf.common.errors import collect_warnings
from yue2_hf.score.formats.reading import read_any_abc, read_score
from yue2_hf.score.music import QUARTER
from yue2_hf.score.writer import VOICE_LINES
from yue2_hf.song.arguments import make_request

HEADER = "\n".join(["X:1", "T:", "M:4/4", "L:1/16", "Q:1/4=90", *VOICE_LINES, "K:C", ""])
MAJOR = (60, 64, 67, 64, 65, 69, 67, 64, 62, 65, 71, 62, 67, 64, 60, 60)
MINOR = (69, 72, 76, 72, 74, 77, 74, 69, 76, 68, 71, 76, 69, 72, 71, 69)


def abc(text):
    return Score(*read_any_abc(text))


def loaded(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return Score.load(tmp_path / name)


def melody(pitches, shift=0):
    return track("Melody", [(index * BEAT, BEAT, pitch + shift) for index, pitch in enumerate(pitches)])


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        *(
            (typed, "Ebm")
            for typed in ("E-flat minor", "E flat Minor", "E♭ minor", "Eb-minor", "E b min", "Eb (minor)")
        ),
        *((typed, "F#") for typed in ("F sharp", "F-sharp major", "F # major", "F#-Dur", "F# clef=treble")),
        *((typed, "Am") for typed in ("A-minor", "A harmonic minor", "a-moll", "A minor.", "Am bass")),
        ("B-flat dorian", "Bbdor"),
        ("D maj=c", "D =c"),
    ],
)
def test_a_key_in_words(typed, clean):
    score, expected = abc(tune("CDEF|GABc|", typed)), abc(tune("CDEF|GABc|", clean))
    assert (score, score.warnings) == (expected, expected.warnings)


def test_the_rest_of_a_key_line_is_never_dropped_unread():
    assert "keys are spelled as the model spells them: Ebm as D#m" in abc(tune("E4|", "E-flat minor")).warnings
    assert "the key is read as G; '(capo 2)' is not understood" in abc(tune("G4|", "G major (capo 2)")).warnings
    for key in ("C major / A minor", "E, flat", "F##", "G blues"):
        with pytest.raises(ValueError, match=r"line 5: .* is not a key"):
            abc(tune("G4|", key))


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "V: Vocal C4 D4 E4 G4 | A8 G8 |\nV: Ins Z | c8 e8 |\n",
        HEADER + 'V:Vocal: "C"C4 D4 E4 G4|\nA8 G8|\nV:Ins|Z|c8 e8|\n',
        tune('V:1 name="Lead" clef=treble C D E G | A2 G2 |'),
        tune("V:1 C D E G\n| A2 G2 |"),
        tune("V:1 Fiddle\nC D E G | A2 G2 |"),
        tune("", "C C D E G | A2 G2 |"),
        tune("", "C major | C D E G | A2 G2 |"),
        tune("P:A C D E G |\nM:C| A2 G2 |"),
        tune("Q:1/4=90 C D E G |\nM:4/4 A2 G2 |"),
    ],
)
def test_notes_on_a_fields_line_are_read(text):
    assert letters(text) == "CDEGAG" and abc(text).key == "C"


def test_notes_that_cannot_be_placed_are_reported():
    assert "begins with B:" in abc(tune("C4|\nB: D E F G|")).warnings[0]
    assert abc("C D E F|\n" + tune("C4|")).warnings == ("notes before the K: line are left out",)


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "V: Vocal % verse\nC16|\nV: Ins\nZ|\nV: Vocal % chorus\nc16|\nV: Ins % chorus\nZ|\n",
        tune("V:1 [Verse 1]\nC4|\nV:1 (Chorus)\nc4|"),
        tune("C4| % Verse\nc4| % Chorus"),
        tune("C4|\nM:4/4 % chorus\nc4|", "C % verse"),
    ],
)
def test_a_label_beside_a_line_names_its_section(text):
    assert [(one.label, one.bars) for one in abc(text).sections] == [("verse", range(1)), ("chorus", range(1, 2))]


@pytest.mark.parametrize(
    ("body", "played"),
    [
        ("|:C4|D4[|]:|", "CDCD"),
        ("|:C4|D4|]:|E4|", "CDCDE"),
        ("|:C4|D4:]", "CDCD"),
        ("C4[|]:D4:|", "CDD"),
        ("C4|D4|:|", "CD"),
        ("|:C4|1D4[|]E4[|]:|2F4|]", "CDECF"),
        ("|:C4|1D4||E4:|2F4|]", "CDECF"),
    ],
)
def test_unusual_barlines_keep_their_repeats(body, played):
    assert letters(tune(body)) == played


@pytest.mark.parametrize(
    "body", ['"C"z4|"Am"z4|"F"z2"G"z2|', '"C"Z|"Am"x4|"F"x2"G"x2|]', '|"C"|"Am"|"F" "G"|', '"C"|"Am"|\n|"F""G"']
)
def test_a_chord_sheet_keeps_its_rests_bar_by_bar_through_any_reading_or_edit(body, tmp_path):
    score = abc(tune(body))
    assert score.to_abc().endswith('V: Vocal\n"C"z16|"Am"z16|"F"z8"G"z8|\nV: Ins\nz16|z16|z16|\n')
    assert "Z" not in Score.from_abc(score.to_abc()).transpose(2).without_chords().to_abc()
    assert Score.load(score.save(tmp_path / "a.mid")) == score


def test_chord_sheets_of_other_formats(tmp_path):
    harmony = "<harmony><root><root-step>{}</root-step></root><kind>major</kind></harmony>"
    rest = "<note><rest/><duration>12</duration></note>"
    sheet = loaded(tmp_path, "a.xml", document(*(harmony.format(root) + rest for root in "GCDG")))
    markers = [meta(4 * BEAT * bar, "text", text=root) for bar, root in enumerate("GCDG")]
    assert sheet == Score.load(saved(tmp_path, markers)) == abc(tune('"G"|"C"|"D"|"G"|', "G")).with_tempo(120)


@pytest.mark.parametrize(("key", "usual"), [("A#m", "Bbm"), ("C#", "Db"), ("Cb", "B")])
def test_a_key_that_the_model_spells_otherwise_is_warned_of_once(key, usual, tmp_path):
    text = HEADER.replace("K:C", f"K:{key}") + "V: Vocal\nA8e8|\nV: Ins\nZ|\n"
    score = loaded(tmp_path, "a.abc", text.encode())
    assert score.to_abc() == text and f"asking for the key {usual}" in score.warnings[0]
    assert (score.with_key(usual).key, score.with_key(usual)._music.vocal) == (usual, score._music.vocal)
    for given, steering, count in ((text, {}, 1), (tmp_path / "a.abc", {}, 1), (tmp_path / "a.abc", {"key": usual}, 0)):
        with collect_warnings() as warnings:
            make_request({"style": "folk", "lyrics": "la la", "abc": given, **steering})
        assert sum(f"is now {usual}," in warning for warning in warnings) == count


@pytest.mark.parametrize("text", [DIALECT.replace("\n", "\r\n"), DIALECT.replace("\n", "\r"), "\ufeff" + DIALECT])
def test_a_string_with_an_editors_line_ends(text):
    assert (Score.from_abc(text).to_abc(), Score.from_abc(text).warnings) == (DIALECT, ())
    with collect_warnings() as warnings:
        assert make_request({"style": "folk", "abc": text, "lyrics": "la"}).abc == DIALECT
        assert make_request({"style": "folk", "abc": text, "lyrics": "la", "verbatim": True}).abc == text
        assert make_request({"style": "folk", "abc": text, "lyrics": "la", "bpm": 96}).abc == DIALECT
    assert sum("line ends" in one for one in warnings) == 1 and not any("cut off" in one for one in warnings)


def test_ordinary_abc_has_the_limit_of_all_abc():
    assert letters(tune("C4|\n" + f"%{'.' * 999}\n" * 1990 + "D4|")) == "CD"


@pytest.mark.parametrize(
    ("pitches", "shift", "stated", "key"),
    [
        (MAJOR, 4, "C", "E"),
        (MAJOR, 7, "C", "G"),
        (MINOR, 5, "C", "Dm"),
        (MINOR, 0, "C", "Am"),
        (MINOR, 7, "G", "Em"),
        (MAJOR, 1, "D", "Db"),
        (MAJOR, 0, "C", "C"),
        (MINOR, 0, "Am", "Am"),
        (MAJOR[:-2], 7, "G", "G"),
        (MAJOR[:4], 4, "C", "C"),
    ],
)
def test_a_stated_key_is_checked_against_the_notes(tmp_path, pitches, shift, stated, key):
    score = Score.load(saved(tmp_path, [meta(0, "key_signature", key=stated)], melody(pitches, shift)))
    assert score.key == key
    assert (f"the key is taken from the notes: {key}, not {stated} as the file says" in score.warnings) == (
        key != stated
    )


@pytest.mark.parametrize("mode", ["", "<mode>major</mode>"])
def test_musicxml_with_only_the_signature_right(tmp_path, mode):
    key = f"<attributes><key><fifths>0</fifths>{mode}</key></attributes>"
    bars = ["".join(note(step, 3) for step in bar) for bar in ("ACEC", "DFDA", "EDCB", "AAAA")]
    assert loaded(tmp_path, "a.xml", document(key + bars[0], *bars[1:])).with_key("Em").key == "Em"


def test_bars_of_one_beat_become_a_usual_meter(tmp_path):
    conductor = [meta(0, "time_signature", numerator=1, denominator=4)]
    score = Score.load(saved(tmp_path, conductor, melody(MAJOR)))
    assert (score.meter, len(score._music.bars), score._music.vocal[0].start) == ("4/4", 4, 0)
    assert "the file's meter of 1/4 marks only the beats; the notes suggest 4/4" in score.warnings
    waltz = [(BEAT * (3 * bar + at), BEAT * (1 + at), 67 + at) for bar in range(6) for at in (0, 1)]
    score = Score.load(saved(tmp_path, conductor, track("", waltz)))
    assert (score.meter, score._music.vocal[1].start) == ("3/4", 3 * QUARTER)


def test_midi_with_other_chunks_wrappers_and_suffixes(tmp_path):
    data, other = saved(tmp_path, melody(MAJOR)).read_bytes(), b"XFIH\0\0\0\4data"
    clean = loaded(tmp_path, "a.mid", data)
    for name, variant in (
        ("a.KAR", data),
        ("a.rmi", b"RIFF\0\0\0\0RMIDdata\0\0\0\0" + data + b"LIST\4\0\0\0INFO"),
        ("a.mid", data[:14] + other + data[14:]),
        ("a.mid", data[:11] + b"\2" + data[12:14] + other + data[14:]),
        ("a.mid", bytes(128) + data + b"\x1a" * 50),
    ):
        assert loaded(tmp_path, name, variant) == clean


def test_karaoke_words_mark_the_melody(tmp_path):
    sung = [(index * 2 * BEAT + BEAT // 2, BEAT, 62) for index in range(4)]
    words = [meta(0, "text", text="@KMIDI KARAOKE FILE"), *(meta(start, "text", text="A") for start, *_ in sung)]
    music = read_score(saved(tmp_path, words, melody(MAJOR), track("", sung, 3)))[0]
    assert [one.pitch for one in music.vocal] == [62] * 4 and not any(bar.chords for bar in music.bars)


def bracket(number, *edges, text=""):
    edges = edges or ("start", "stop")
    return "".join(f'<barline><ending number="{number}" type="{edge}">{text}</ending></barline>' for edge in edges)


@pytest.mark.parametrize(
    ("signs", "played"),
    [
        ((OPEN, "", bracket(1), CLOSE, bracket(2)), "CDEFCDG"),
        (("", bracket(1, "start", "discontinue"), "", CLOSE, ""), "CDEFCG"),
        ((OPEN, bracket(1), CLOSE, "", bracket(2)), "CDECFG"),
        ((OPEN, bracket("1-2"), CLOSE, bracket(3), ""), "CDECDECFG"),
        ((OPEN, bracket("", text="1."), CLOSE, bracket("", text="2."), ""), "CDECFG"),
        ((OPEN, bracket(1), "", bracket(2), ""), "CDECFG"),
        ((OPEN, "", bracket(1) + CLOSE, bracket(1), ""), "CDECDFG"),
        ((OPEN, bracket(1) + CLOSE, OPEN + bracket(2), CLOSE, ""), "CDCEFEFG"),
        ((OPEN, bracket(1) + CLOSE, bracket(2), "", CLOSE), "CDCEFGFG"),
    ],
)
def test_loosely_drawn_endings(tmp_path, signs, played):
    score = loaded(tmp_path, "a.xml", document(*(sign + note(step) for sign, step in zip(signs, "CDEFG", strict=True))))
    assert letters(score.to_abc()) == played


@pytest.mark.parametrize("path", ["'Otter's Waltz.xml'", '"Otter & Co.xml"', '"Otter%27s%20Waltz.xml"'])
def test_an_archives_only_score_is_read_whatever_its_container_says(tmp_path, path):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("META-INF/container.xml", f"<container><rootfile full-path={path}/></container>")
        archive.writestr("Otter's Waltz.xml", document(note("E")))
    assert letters(loaded(tmp_path, "a.mxl", buffer.getvalue()).to_abc()) == "E"
