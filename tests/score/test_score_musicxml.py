"""MusicXML out and in, with music21 as the independent reader, and the engraving."""

import io
import random
import re
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction
from xml.etree import ElementTree

import music21
import pytest
from score_support import random_music
from support import ROOT

from yue2_hf.score import edits
from yue2_hf.score.formats.musicxml import read_musicxml
from yue2_hf.score.formats.musicxml_file import MAX_XML_BYTES
from yue2_hf.score.formats.musicxml_writer import write_musicxml
from yue2_hf.score.formats.reduction import reduce
from yue2_hf.score.formats.svg import engrave
from yue2_hf.score.music import QUARTER, WHOLE, Bar, Meter, Music, Note, ScoreError
from yue2_hf.score.reader import read_abc
from yue2_hf.score.theory import QUALITIES

EXAMPLE = read_abc((ROOT / "examples/score.abc").read_text()).music
OPEN, CLOSE = (
    '<barline location="left"><repeat direction="forward"/></barline>',
    '<barline><repeat direction="backward"/></barline>',
)
OPENING = "<attributes><divisions>3</divisions><time><beats>4</beats><beat-type>4</beat-type></time></attributes>"


def note(step, duration=12, more="", octave=4):
    return (
        f"<note><pitch><step>{step}</step><octave>{octave}</octave></pitch><duration>{duration}</duration>{more}</note>"
    )


def ending(number):
    return "".join(f'<barline><ending number="{number}" type="{edge}"/></barline>' for edge in ("start", "stop"))


def sound(name):
    return f'<direction><sound {name}="yes"/></direction>'


def document(*measures):
    body = "".join(f"<measure>{OPENING * (not index)}{text}</measure>" for index, text in enumerate(measures))
    listing = '<part-list><score-part id="P"><part-name>Flûte</part-name></score-part></part-list>'
    return f'<score-partwise>{listing}<part id="P">{body}</part></score-partwise>'.encode()


def zipped(data, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        archive.writestr("META-INF/container.xml", '<container><rootfile full-path="a.xml"/></container>')
        archive.writestr("a.xml", data)
    return buffer.getvalue()


def read(data):
    return read_musicxml(data)


@pytest.mark.parametrize("seed", range(40))
def test_an_export_reads_back_equal(seed):
    music = random_music(random.Random(seed))
    assert reduce(read(write_musicxml(music))) == (music, None, ())


@pytest.mark.parametrize("seed", range(8))
def test_music21_reads_the_same_pitches_and_times(seed):
    music = random_music(random.Random(seed)) if seed else EXAMPLE
    parts = music21.converter.parseData(write_musicxml(music).decode(), format="musicxml").parts
    for part, notes in zip(parts, (music.vocal, music.ins), strict=True):
        found = []
        for one in part.flatten().getElementsByClass("Note"):
            if one.tie and one.tie.type != "start":
                assert (found[-1].end, found[-1].pitch) == (one.offset * QUARTER, one.pitch.ps)
                found[-1] = found[-1]._replace(length=found[-1].length + one.quarterLength * QUARTER)
            else:
                found.append(Note(one.offset * QUARTER, one.quarterLength * QUARTER, one.pitch.ps))
        assert tuple(found) == notes
        assert [bar.offset * QUARTER for bar in part.getElementsByClass("Measure")] == list(music.bar_starts[:-1])
    assert parts[0].flatten().getElementsByClass("MetronomeMark")[0].number == music.bpm


def test_music21_reads_every_chord_quality():
    tones = "047 037 036 048 027 057 0479 0379 047a 047b 037a 036a 0369 057a 037b"
    music = Music(90, 16, tuple(Bar(Meter(4, 4), "C", chords=((0, f"Eb{one}"),)) for one in QUALITIES))
    found = music21.converter.parseData(write_musicxml(music).decode(), format="musicxml")[music21.harmony.ChordSymbol]
    assert " ".join("".join(sorted(f"{(p.midi - 3) % 12:x}" for p in one.pitches)) for one in found) == tones


@pytest.mark.parametrize(
    ("marks", "played"),
    [
        (["", CLOSE, ""], "ABABC"),
        (["", OPEN, CLOSE, ""], "ABCBCD"),
        ([CLOSE, CLOSE.replace("/>", ' times="3"/>')], "AABBB"),
        ([OPEN, ending(1) + CLOSE, ending(2), ""], "ABACD"),
        ([OPEN, ending("1, 2") + CLOSE, ending(3), OPEN + CLOSE], "ABABACDD"),
        ([CLOSE + sound("fine"), "", sound("dacapo")], "AABCA"),
        (["", sound("segno"), sound("tocoda"), sound("dalsegno"), sound("coda")], "ABCDBCE"),
        (
            ["", ending(1) + CLOSE, ending(2) + sound("fine"), "<direction><words>D.C. al Fine</words></direction>"],
            "ABACDAC",
        ),
    ],
)
def test_repeats_and_jumps_are_played_out(marks, played):
    tones = read(document(*(note(step) + mark for step, mark in zip("ABCDE", marks, strict=False)))).parts[0].tones
    pitches = dict(zip("ABCDE", (69, 71, 60, 62, 64), strict=True))
    assert tones == [(start, 1, pitches[step]) for start, step in enumerate(played)]


def test_a_clarinet_lead_sheet_comes_in_at_concert_pitch():
    imported = read(
        document(
            "<attributes><key><fifths>2</fifths></key><transpose><chromatic>-2</chromatic></transpose></attributes>"
            "<direction><metronome><beat-unit>quarter</beat-unit><beat-unit-dot/><per-minute>c. 60</per-minute>"
            "</metronome></direction>" + note("A", 3, "<lyric><text>la</text></lyric>"),
            "<direction><words>Verse 1</words></direction><harmony><root><root-step>D</root-step></root>"
            "<kind>dominant-ninth</kind><offset>3</offset></harmony><note><grace/></note>"
            + note("D", 1)
            + note("E", 2)
            + note("G", 2, "<chord/>")
            + note("D", 9, '<tie type="start"/>')
            + "<backup><duration>12</duration></backup>"
            + note("D", 12, "<staff>2</staff>", 3),
            note("D", 12, '<tie type="stop"/>'),
        )
    )
    twelfths = [[(tone.start * 12, tone.length * 12, tone.pitch) for tone in part.tones] for part in imported.parts]
    assert twelfths == [[(0, 3, 67), (3, 1, 60), (4, 2, 62), (4, 2, 65), (6, 21, 60)], [(3, 12, 48)]]
    assert [(part.name, part.has_words) for part in imported.parts] == [("Flûte", True), ("Flûte staff 2", False)]
    assert (imported.keys, imported.tempos, imported.chords) == ([(0, "C")], [(0, 90)], [(Fraction(1, 2), "C9")])
    assert (imported.pickup, imported.markers) == (Fraction(1, 4), [(Fraction(1, 4), "Verse 1")])
    assert imported.losses == ["grace notes are dropped (1)"]


def test_a_bar_split_by_a_repeat_sign_is_one_bar_and_a_short_bar_stays_short():
    music, *_ = reduce(read(document(note("C", 3), note("D"), note("E", 9) + CLOSE, note("F"))))
    assert [str(bar.meter) for bar in music.bars] == ["4/4", "4/4", "4/4", "4/4", "3/4", "4/4"]


def test_a_long_measure_gets_a_meter_of_its_own():
    music, _, report = reduce(read(document(note("C"), note("D", 18), note("E"))))
    assert [str(bar.meter) for bar in music.bars] == ["4/4", "6/4", "4/4"]
    assert "bars that do not fit the meter get one of their own: 2" in report


def test_every_way_of_saving_reads_the_same():
    text = document(note("C"), note("D")).decode()
    declared = f'<?xml version="1.0" encoding="UTF-8"?>\r\n{text}'
    timewise = re.sub(
        r"<measure>(.*?)</measure>",
        r'<measure><part id="P">\1</part></measure>',
        re.sub(r'<part id="P">|</part>', "", text),
    )
    for data in (
        *(declared.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        declared.replace("UTF-8", "ISO-8859-1").encode("latin-1"),
        f"\n {declared}\n".encode(),
        zipped(declared),
        timewise.replace("partwise", "timewise").encode(),
    ):
        assert read(data) == read(text.encode())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "not readable XML"),
        (lambda: b"<html/>", "not a MusicXML score"),
        (lambda: b"<score-partwise/>", "no measures"),
        (lambda: b'<!DOCTYPE a [<!ENTITY b "c">]>' + document(note("C")), "entities"),
        (lambda: zipped(bytes(MAX_XML_BYTES + 1)), "limit of 32 MiB"),
        (lambda: zipped(document(note("C")), zipfile.ZIP_BZIP2), "Deflate"),
        (lambda: zipped(document(note("C")))[:-30], "damaged"),
        (lambda: b"<a>" * 1_000_001, "XML elements"),
        (lambda: document(note("C") + CLOSE.replace("/>", ' times="999999999"/>')), "20,000 bars"),
        (lambda: document(note("C") * 99 + CLOSE.replace("/>", ' times="9999"/>')), "400,000 notes"),
        (lambda: document(note("C"), note("C", "1e999999")), "part 'Flûte', bar 2: <duration> must be a number"),
        (lambda: document(note("H")), "A to G"),
        (lambda: document(note("C", octave=44)), "MIDI range"),
    ],
)
def test_bad_files_are_refused(make, message):
    with pytest.raises(ScoreError, match=f"{message}"):
        read(make())


def test_damage_gives_a_score_or_a_one_line_error():
    rng, clean, outcomes = random.Random(0), write_musicxml(edits.join_bars(EXAMPLE, [range(4)])), set()
    values = list(re.finditer(rb"(?<=>)[^<\s]+(?=<)", clean))
    for turn in range(300):
        if turn % 2:
            value, other = rng.choice(values), rng.choice([b"", b"0", b"-1", b"0.001", b"7", b"9999999999", b"x\ny"])
            data = clean[: value.start()] + other + clean[value.end() :]
        else:
            data = bytearray(rng.choice([clean, zipped(clean)]))
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            outcomes.add(type(reduce(read(bytes(data)))[0]))
        except ScoreError as error:
            outcomes.add(str(error).count("\n"))
    assert outcomes == {Music, 0}


def classes(svg, name):
    return [one for one in ElementTree.fromstring(svg).iter() if name in one.get("class", "").split()]


def texts(svg, name):
    return ["".join(piece.strip() for piece in one.itertext()) for one in classes(svg, name)]


def test_the_engraving_has_every_bar_note_chord_and_label(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    music = edits.join_bars(EXAMPLE, [range(len(EXAMPLE.bars))] * 6)
    svg = engrave(music)
    assert len(classes(svg, "definition-scale")) > 1, "the test needs more than one page"
    assert len(classes(svg, "measure")) == len(music.bars)
    assert len(classes(svg, "note")) == len(music.vocal) + len(music.ins)
    assert texts(svg, "harm") == [chord.replace("#", "♯") for bar in music.bars for _, chord in bar.chords]
    assert texts(svg, "reh") == ["intro", "verse", "chorus", "outro"] * 6
    assert texts(svg, "tempo") == ["♩=88"]
    assert capfd.readouterr() == ("", "") and not list(tmp_path.iterdir())


def test_a_label_stays_text_and_signs_need_no_music_font():
    chords = tuple((index * QUARTER, chord) for index, chord in enumerate(["Bbm7b5", "F##/C#", "Abb7sus4"]))
    music = Music(90, 16, (Bar(Meter(4, 4), "C", ("<script>&amp;\x01",), chords),), (Note(0, WHOLE, 61),))
    with ThreadPoolExecutor(1) as other_thread:
        svg = other_thread.submit(engrave, music).result()
    assert texts(svg, "reh") == ["<script>&amp;\ufffd"]
    assert texts(svg, "harm") == ["B♭m7b5", "F♯♯/C♯", "A♭♭7sus4"]


def test_a_key_change_inside_a_bar_is_engraved_at_the_barline():
    bars = (Bar(Meter(4, 4), "C", key_changes=((QUARTER, "D"),)), Bar(Meter(4, 4), "D"))
    svg = engrave(Music(90, 16, bars, (Note(QUARTER, QUARTER, 66), Note(WHOLE, QUARTER, 66))))
    assert [len(one) for one in classes(svg, "accid")] == [1, 0]
    assert len(classes(svg, "keyAccid")) == 4


def test_too_long_a_score_is_not_engraved():
    with pytest.raises(ScoreError, match="2,500 bars"):
        engrave(replace(EXAMPLE, bars=EXAMPLE.bars * 200))
