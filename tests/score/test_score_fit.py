import random
from dataclasses import replace

import pytest
from score_support import EXAMPLE, INPUTS, random_music

from yue2_hf import RequestError, Score
from yue2_hf.common.errors import collect_warnings
from yue2_hf.lyrics.syllables import count_syllables, detect_language, split_syllables
from yue2_hf.score.edits import set_labels
from yue2_hf.score.lyrics_fit import fit_warnings
from yue2_hf.song.arguments import make_request
from yue2_hf.song.request import Request, read_request_file

HOOK = [60, 62, 64, 67, 69, 67, 64, 67, 64, 62, 62, 60]
SHORT = read_request_file(INPUTS / "tune-too-short.json")


def sing(fields, **changes):
    with collect_warnings() as warnings:
        request = make_request(fields | {"seed": 1} | changes)
    return request, Score.from_abc(request.abc), " ".join(warnings)


def list_sections(score):
    return [(section.label, section.vocal_notes) for section in score.sections]


def list_pitches(score):
    return [note.pitch for note in score._music.vocal]


def test_a_short_tune_is_repeated():
    _, score, warnings = sing(SHORT)
    assert list_sections(score) == [("verse", 24), ("chorus", 12)] and list_pitches(score) == HOOK * 3
    assert "verse has bars 1-4 (2 times); chorus has bars 1-4" in warnings and "syllables" not in warnings
    assert score.sections[-1].bars.stop == 13 and score == Score.from_abc(SHORT["abc"]).fit(SHORT["lyrics"])


def test_riffs_are_passed_over():
    _, score, warnings = sing(read_request_file(INPUTS / "tune-too-long.json"))
    assert list_sections(score) == [("verse", 12)] and list_pitches(score) == HOOK
    assert "verse has bars 1-2, 5-6" in warnings and "syllables" not in warnings


def test_what_is_not_laid_out():
    assert sing(SHORT, verbatim=True)[0].abc == SHORT["abc"]
    assert sing(SHORT, instrumental=True)[1] == Score.from_abc(SHORT["abc"]).instrumental()
    request, _, warnings = sing(SHORT, abc=EXAMPLE, cot="full")
    assert request.abc == EXAMPLE and "syllables" in warnings
    verse = "[Verse]\nRain on the roof all night\nSalt on the rope and hands\n"
    request, score, warnings = sing(SHORT, lyrics=verse)
    assert request.abc == SHORT["abc"] and not warnings and score.fit(verse) is score


def test_stanzas_without_tags_are_sections():
    verse, chorus = "Rain on the roof all night\n\n", "Bring the small boats back home\n\n"
    fitted = Score.from_abc(SHORT["abc"]).fit(verse + chorus + verse.upper() + chorus)
    assert list_sections(fitted) == [("verse", 6), ("chorus", 6)] * 2 and list_pitches(fitted) == HOOK * 2


def test_a_tune_gets_the_chords_that_cot_asks_for():
    request, score, warnings = sing(SHORT, cot="full")
    assert request.cot == "full" and score.has_chords and list_pitches(score) == HOOK * 3 and "suit" not in warnings


def test_the_words_own_tune_only_gets_labels():
    """Its melismas are no reason to move the lines."""
    tune = Score.from_abc(SHORT["abc"])
    fitted = tune.fit("[Verse]\nRain on the roof\n[Chorus]\nSalt on the rope")
    assert list_sections(fitted) == [("verse", 6), ("chorus", 6)]
    assert set_labels(fitted._music, {}) == tune._music


def test_labels_that_the_importer_guessed_give_way():
    tune = "X:1\nM:4/4\nL:1/4\nQ:100\nK:C\nP:A\nCDEG|AGz2|\nP:B\nEGED|DCz2|\n"
    assert list_sections(sing(SHORT, abc=tune)[1]) == [("verse", 24), ("chorus", 12)]
    named = tune.replace("P:A", "P:Verse").replace("P:B", "P:Chorus")
    score = sing(SHORT, abc=named)[1]
    assert list_sections(score) == [("verse", 6), ("chorus", 6)]
    # When it is asked for, a verse keeps to the verse's notes.
    assert list_pitches(score.fit(SHORT["lyrics"])) == HOOK[:6] * 4 + HOOK[6:] * 2


def test_the_same_words_get_the_same_bars_and_a_verse_returns():
    line = "la la la la la la\n"
    tune = Score.from_abc(
        SHORT["abc"].replace("D4C4z8|\nV: Ins\nZ4|", "D4C4z8|\nV: Ins\nZ4|\nV: Vocal\nc4c4c4c4|c4c4z8|\nV: Ins\nZ2|")
    )
    fitted = tune.fit(
        f"[Verse]\n{line}[Chorus]\n{line.replace('l', 'n')}[Verse]\n{line.upper()}[Chorus]\n{line.replace('l', 'n')}"
    )
    assert list_pitches(fitted) == HOOK * 2


@pytest.mark.parametrize("changes", [{}, {"bpm": 140}, {"audio_duration": 20}, {"audio_duration": 96, "bpm": 100}])
def test_the_layout_goes_with_steering_and_is_stable(changes):
    request, score, warnings = sing(SHORT, **changes)
    assert score.bpm == changes.get("bpm", score.bpm)
    assert abs(score.seconds - changes.get("audio_duration", score.seconds)) <= 1.2
    if changes.get("audio_duration") != 20:
        assert list_pitches(score) == HOOK * 3 and "syllables" not in warnings
    assert sing(request.official_fields())[0].abc == request.abc == sing(vars(request))[0].abc


def test_a_short_duration_takes_the_intro_first():
    fields = read_request_file(INPUTS / "long-intro.json")
    _, score, warnings = sing(fields)
    assert score.seconds == 30 and list_sections(score) == [("intro", 0), ("verse", 16), ("outro", 0)]
    assert "syllables" not in warnings
    assert list_sections(sing(fields, audio_duration=10)[1]) == [("verse", 16)]


@pytest.mark.parametrize(
    ("style", "bpm"),
    [
        *((f"house, {one}, piano", 128) for one in ("128 BPM", "BPM: 128", "BPM 128", "bpm=128", "128-bpm", "♩=128")),
        *(
            (one, 128)
            for one in ("电子128BPM女声", "テンポ128", "每分钟128拍", "１２８ＢＰＭ", "tempo: 128", "127.6 bpm")
        ),
        *(
            (one, 128)
            for one in ("128 beats per minute", "808 BPM 128", "80s 128bpm 4/4", "126-130 BPM", "12/8 BPM 128")
        ),
        *(
            (one, None)
            for one in ("mid-tempo 80s pop", "slow tempo 70's soul", "up-tempo 140", "1280 bpm", "blink-182")
        ),
    ],
)
def test_a_tempo_in_the_style(style, bpm):
    assert Request(style, "la").planned_bpm == bpm


def test_the_styles_tempo_gives_way():
    for fields in ({"verbatim": True}, {"cot": "off"}, {"abc": EXAMPLE}, {"abc_prefix": EXAMPLE}):
        assert Request("128 BPM", "la", **fields).planned_bpm is None
    assert Request("128 BPM", "la", bpm=90).planned_bpm == 90
    request, _, warnings = sing(read_request_file(INPUTS / "style-tempo.json"))
    assert "says 128 BPM and the score 88" in warnings and "Q:1/4=88" in request.abc
    assert not sing(read_request_file(INPUTS / "style-tempo.json"), style="80 to 90 bpm")[2]


def write_lyrics(chance):
    tags = ["[Verse]", "[Chorus]", "[Chorus x2]", "[Bridge]", "[Intro]", "[Outro]", "[Drop]", ""]
    sizes = [1, 2, 4, 6, 7, 8, 10, 14, 40]
    return "".join(
        f"{chance.choice(tags)}\n" + "".join("la " * chance.choice(sizes) + "\n" for _ in range(chance.randint(1, 4)))
        for _ in range(chance.randint(1, 4))
    )


def test_any_tune_fits_any_words():
    chance, kept = random.Random(0), 0
    for _ in range(50):
        music, lyrics = random_music(chance, bars=chance.choice([2, 12, 30])), write_lyrics(chance)
        if not music.vocal:
            continue
        score = Score(music if chance.random() < 0.3 else set_labels(music, {}))
        with collect_warnings():
            fitted = score.fit(lyrics)
            assert fitted.fit(lyrics) is fitted
        assert Score.from_abc(fitted.to_abc()) == fitted
        assert fit_warnings(lyrics, fitted._music) == []

        def list_notes(music):
            return {(one.start - music.bar_starts[music.find_bar(one.start)], *one[1:]) for one in music.vocal}

        assert list_notes(fitted._music) <= list_notes(music)
        assert {replace(bar, labels=()) for bar in fitted._music.bars[:-1]} <= set(set_labels(music, {}).bars)
        kept += fitted is score
    assert kept < 20


def test_what_cannot_be_fitted():
    score = Score.from_abc(EXAMPLE)
    for tune, lyrics, message in [
        (score, "[Verse]\n", "no words"),
        (score, None, "as a string"),
        (score, "la " * 5001, "5,000 syllables"),
        (score.instrumental(), "la", "no sung notes"),
    ]:
        with pytest.raises(RequestError, match=message):
            tune.fit(lyrics)


@pytest.mark.parametrize(
    ("pieces", "language"),
    [
        ("The |lit|tle |ro|ses |wai|ted, |and |you're |cry|ing |lone|ly |eyes", "en"),
        ("Quie|ro |el |dí|a |y |la |no|che |muy |fe|a", "es"),
        ("Je |chante |pour |qu'elle |aime |l'an|née", "fr"),
        ("Ich |lie|be |die |Bäu|me |und |das |Feu|er", "de"),
        ("我|说：|明|天|还|来", "en"),
        ("きょ|う|は |ラー|メ|ン", "ja"),
        ("노|래|를 |불|러", "en"),
    ],
)
def test_syllables_in_seven_languages(pieces, language):
    line = pieces.replace("|", "")
    assert detect_language(line) == language and split_syllables(line, language) == pieces.split("|")
    assert count_syllables(f"[softly] {line}", language) == pieces.count("|") + 1


def test_a_kanji_counts_for_more_than_a_chinese_character():
    assert count_syllables("夜空の星") == 6  # yo-zo-ra no ho-shi
