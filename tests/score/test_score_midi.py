import random
from fractions import Fraction

import mido
import pytest
import symusic
from score_support import random_music

from yue2_hf.lyrics.headings import read_label
from yue2_hf.score.chords import reduce_chord
from yue2_hf.score.formats.midi import read_midi, write_midi
from yue2_hf.score.formats.reading import read_score, write_score
from yue2_hf.score.formats.reduction import ImportedNote, ImportedScore, Part, reduce
from yue2_hf.score.music import QUARTER, Note, ScoreError
from yue2_hf.score.reader import read_abc
from yue2_hf.score.writer import write_abc

BEAT = 480
SCALE = [(index * BEAT, BEAT, pitch) for index, pitch in enumerate((67, 69, 71, 72, 74, 72, 71, 67))]


def meta(time, kind, **values):
    return time, mido.MetaMessage(kind, **values)


def track(name, notes, channel=0):
    events = [meta(0, "track_name", name=name)]
    for start, length, pitch in notes:
        events.append((start, mido.Message("note_on", note=pitch, channel=channel)))
        events.append((start + length, mido.Message("note_on", note=pitch, channel=channel, velocity=0)))
    return events


def saved(folder, *tracks, **options):
    file = mido.MidiFile(**{"ticks_per_beat": BEAT, **options})
    for events in tracks:
        messages, now = file.add_track(), 0
        for time, message in sorted(events, key=lambda event: event[0]):
            messages.append(message.copy(time=time - now))
            now = time
    file.save(folder / "song.MID")
    return folder / "song.MID"


def pitches(notes):
    return [note.pitch for note in notes]


def test_round_trip_gives_equal_music_and_loses_nothing():
    for seed in range(150):
        music = random_music(random.Random(seed))
        assert reduce(read_midi(write_midi(music))) == (music, None, ()), seed


def test_an_independent_reader_hears_the_same_pitches_at_the_same_seconds():
    for seed in range(30):
        music = random_music(random.Random(seed))
        heard = {one.name: one.notes for one in symusic.Score.from_midi(write_midi(music), "second").tracks}
        for name, notes in (("Vocal", music.vocal), ("Ins", music.ins)):
            found = [value for note in heard.get(name, ()) for value in (note.pitch, note.start, note.end)]
            times = [(note.pitch, music.seconds_at(note.start), music.seconds_at(note.end)) for note in notes]
            assert found == pytest.approx([value for note in times for value in note], abs=1e-3), seed


def test_the_melody_is_chosen_reported_and_can_be_picked(tmp_path):
    bass = track("Bass", [(index * BEAT, BEAT, 43) for index in range(8)], 1)
    piano = track("Piano", [(bar * 4 * BEAT, 4 * BEAT, pitch) for bar in range(2) for pitch in (67, 71, 74)], 2)
    path = saved(tmp_path, bass, track("Flûte", SCALE), piano, track("Kit", [(0, 10, 36)], 9))
    music, text, report = read_score(path)
    assert (pitches(music.vocal), music.ins, text) == ([pitch for *_, pitch in SCALE], (), None)
    assert "track 2 'Flûte' is taken as the melody; give another track if it is not" in report
    assert {"percussion is left out", "tracks left out: 1 'Bass', 3 'Piano'"} < set(report)
    assert music.bars[0].key == "G"
    assert pitches(read_score(path, "PIANO")[0].vocal) == [74, 74]
    music, _, report = read_score(path, 1)
    assert pitches(music.vocal) == [67] * 8
    assert "the melody is moved up 2 octaves, to where the model writes a voice" in report
    for unknown in (0, 4, "harp"):
        with pytest.raises(ScoreError, match=r"there is no track .*1 'Bass', 2 'Flûte', 3 'Piano'"):
            read_score(path, unknown)


def test_channels_of_one_track_are_parts_and_words_mark_the_melody(tmp_path):
    low = [(index * 2 * BEAT + BEAT // 2, BEAT, 62) for index in range(4)]
    words = [meta(start, "lyrics", text="la") for start, *_ in low]
    music = read_score(saved(tmp_path, track("", SCALE) + track("", low, 3) + words, type=0)).music
    assert pitches(music.vocal) == [62] * 4
    assert [syllable.text for syllable in music.verses[0]] == ["la ", "la ", "la ", "la\n"]


def test_a_played_line_lands_on_sixteenths_and_triplets_on_thirty_seconds(tmp_path):
    jitter = random.Random(0).randint
    played = [(start + jitter(0, 40), length + jitter(-50, 15), pitch) for start, length, pitch in SCALE]
    music = read_score(saved(tmp_path, track("", played)))[0]
    assert music.unit == 16
    assert music.vocal == tuple(Note(index * QUARTER, QUARTER, note[2]) for index, note in enumerate(SCALE))
    music = read_score(saved(tmp_path, track("", [(index * 160, 160, 70 + index) for index in range(3)])))[0]
    assert [note.length // 32 for note in music.vocal] == [3, 2, 3]


def test_tempos_meters_upbeat_markers_and_chords(tmp_path):
    conductor = [
        meta(0, "set_tempo", tempo=1_000_000),
        meta(4 * BEAT, "set_tempo", tempo=500_000),
        meta(0, "time_signature", numerator=1, denominator=4),
        meta(BEAT, "time_signature", numerator=3, denominator=4),
        meta(0, "key_signature", key="A#m"),
        meta(BEAT, "marker", text="Verse 1"),
        meta(4 * BEAT, "marker", text="Verse 2"),
        meta(7 * BEAT, "marker", text="REFRAIN"),
        meta(BEAT, "text", text="C9"),
    ]
    path = saved(tmp_path, conductor, track("", SCALE))
    music = read_score(path)[0]
    assert 8 * 60 / music.bpm == pytest.approx(symusic.Score(path, "second").end())
    assert [(str(bar.meter), bar.key) for bar in music.bars] == [("3/4", "Bbm")] * 4
    assert [bar.labels for bar in music.bars] == [(), ("verse",), (), ("chorus",)]
    assert [bar.chords for bar in music.bars] == [(), *[((0, "C7"),)] * 3]
    assert music.vocal[0] == Note(2 * QUARTER, QUARTER, 67)


def test_any_material_reduces_to_a_valid_score():
    for seed in range(150):
        rng = random.Random(seed)

        def time(rng=rng):
            return Fraction(rng.randrange(1, 200), rng.choice((16, 24, 32, 35, 64, 480)))

        imported = ImportedScore(
            [
                Part(name, [ImportedNote(time(), time(), rng.randrange(128)) for _ in range(20)])
                for name in ("Vocal", "Ins")
            ],
            meters=[(time(), (rng.randrange(40), rng.choice((1, 2, 3, 4, 8, 64)))) for _ in range(rng.randrange(4))],
            keys=[(time(), rng.choice(("Cb", "Am", "E"))) for _ in range(3)],
            chords=[(time(), rng.choice(("C13", "N.C.", "?", "F#m"))) for _ in range(5)],
            markers=[(time(), rng.choice(("Verse", "B", "x\ny"))) for _ in range(3)],
            pickup=rng.choice((Fraction(0), time())),
            unit=rng.choice((None, None, 4, 16)),
        )
        music = reduce(imported)[0]
        assert read_abc(write_abc(music)).music == music, seed


def test_chords_and_labels_are_put_in_the_models_words():
    pairs = "C9=C7 Cadd9=C Cm11=Cm7 CM7=Cmaj7 B♭Δ=Bbmaj7 F#ø7=F#m7b5 C-7=Cm7 C6/9=C6 G7(b9)/b=G7/B Dsus=Dsus4 E5=E"
    for pair in (pairs + " CmM7=Cm(maj7) C+=Caug Co7=Cdim7 A9sus4=A7sus4 Amin=Am Cmadd9=Cm Cmaj9=Cmaj7").split():
        assert reduce_chord(pair.split("=")[0]) == pair.split("=")[1]
    assert [reduce_chord(text) for text in ("Chorus", "Fine", "Bass", "")] == [None] * 4
    texts = ("[Verse 2]", "Pre Chorus", "2nd verse", "Chorus (x2)", "Universe")
    assert list(map(read_label, texts)) == ["verse", "pre-chorus", "verse", "chorus", None]


def test_damaged_files_are_refused_or_give_a_valid_score():
    refused = 0
    for seed in range(300):
        rng = random.Random(seed)
        data = bytearray(write_midi(random_music(random.Random(seed % 5))))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice((1, 1, 1, 9))] = rng.randbytes(1)
        try:
            music = reduce(read_midi(bytes(data)))[0]
        except ScoreError as error:
            assert "\n" not in str(error)
            refused += 1
        else:
            assert read_abc(write_abc(music)).music == music, seed
    assert 0 < refused < 300


def test_refusals_name_their_cause(tmp_path):
    for tracks, options, message in (
        ([track("", [(0, 2**27, 60)])], {"ticks_per_beat": 1}, "limit of 20,000 bars"),
        ([track("", [(0, 2**26, 60)])], {}, "limit of 20,000 bars"),
        ([track("", SCALE)], {"ticks_per_beat": -6360}, "SMPTE"),
        ([track("", SCALE)] * 2, {"type": 2}, "type 2"),
        ([track("", SCALE, 9)], {}, "no pitched notes"),
    ):
        with pytest.raises(ScoreError, match=message):
            read_score(saved(tmp_path, *tracks, **options))
    path = saved(tmp_path, track("", SCALE))
    good = path.read_bytes()
    for data, message in (
        (b"", "not a MIDI file"),
        (good[:-9], "cut off"),
        (good[:10] + b"\0\1" + good[12:22] + b"\xff" * 2**20, "cut off"),
        (good[:10] + b"\0\1" + good[12:18] + (2**20).to_bytes(4) + b"\xff" * 2**20, "never ends"),
        (good + bytes(2**21), "larger than the limit"),
    ):
        path.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            read_score(path)


def test_saving_goes_by_suffix_and_overwrites_only_when_asked(tmp_path):
    music = random_music(random.Random(1))
    for name in ("a.MIDI", "a.Txt", "a.mxl"):
        write_score(music, write_abc(music), tmp_path / name, False)
        assert read_score(tmp_path / name)[0] == music
        with pytest.raises(FileExistsError):
            write_score(music, "", tmp_path / name, False)
    with pytest.raises(ScoreError, match=r"suffix must be one of .*\.svg"):
        write_score(music, "", tmp_path / "a.pdf", False)
    (tmp_path / "a.pdf").write_text("%PDF-1.7")
    with pytest.raises(ScoreError, match=r"cannot read .* by its suffix: \.abc"):
        read_score(tmp_path / "a.pdf")
