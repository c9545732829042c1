"""The real whisper-tiny, on synthesized speech over chords."""

import random
import re
import shutil
import weakref
from dataclasses import replace
from functools import partial

import hub
import numpy as np
import pytest
import torch
from huggingface_hub import constants
from speech import RATE, recording
from support import QUICK_FLAGS, assert_refused
from transformers import pipeline

from yue2_hf import Song, Yue2Pipeline
from yue2_hf.common.audio_input import read_audio
from yue2_hf.common.errors import RequestError
from yue2_hf.lyrics.words import languages_by_script
from yue2_hf.song.request import Request
from yue2_hf.workflows import recognition
from yue2_hf.workflows.recognition import ForcedLine, Recognizer, TimedText, language_code
from yue2_hf.workflows.takes import Judge, lyric_error
from yue2_hf.workflows.timed_lyrics import TimedLyrics, align, time_lines

TINY = "openai/whisper-tiny"
VERSE = ["The morning light is on the water", "I walk along the empty street"]
DROPPED, BRIDGE = "My brother sold his yellow bicycle", "The children play behind the school"
CHORUS = ["Take me home before the winter", "Every window has a story"]
LYRICS = "\n".join(["[Verse]", *VERSE, "", "[Chorus]", *CHORUS, "[Verse 2]", DROPPED, BRIDGE, "[Chorus]", *CHORUS])
SUNG = dict(zip([4, 8.5, 14, 18, 28.5, 34, 38.5], [*VERSE, *CHORUS, BRIDGE, *CHORUS], strict=True))
needs_speech = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


@pytest.fixture(scope="module")
def whisper():
    return pipeline("automatic-speech-recognition", TINY, device="cpu")


def take(audio, seed=0, lyrics=LYRICS, **fields):
    return Song(Request("pop", lyrics, seed=seed), audio=audio, **fields)


def heard(*lines):
    """Line n starts at 10 n seconds."""
    starts = [(word, 10 * n + at / 2) for n, line in enumerate(lines) for at, word in enumerate(line.split())]
    return [TimedText(word, start, start + 0.5) for word, start in starts]


@needs_speech
def test_lines_start_within_half_a_second_and_one_block_is_held_at_a_time(whisper, monkeypatch):
    generate, lengths, maps = Recognizer._generate, [], []

    def watched(self, audio, *rest, **options):
        assert all(held() is None for held in maps)
        segments = generate(self, audio, *rest, **options)
        assert not any(one["result"].get("encoder_attentions") for one in segments)
        maps.extend(weakref.ref(one["result"]["cross_attentions"][0][0]) for one in segments)
        lengths.append(len(audio) / recognition.RATE)
        return segments

    monkeypatch.setattr(Recognizer, "_generate", watched)
    monkeypatch.setattr(recognition, "BLOCK", 42 * recognition.RATE)
    attention, state = whisper.model.config._attn_implementation, torch.get_rng_state()
    result = align(take(recording(SUNG, 44)), recognizer=whisper)
    assert [line.text for line in result.lines] == list(SUNG.values())
    assert [line.start for line in result.lines] == pytest.approx(list(SUNG), abs=0.5)
    assert (result.unsung, result.language) == ([DROPPED], "en")
    assert len(lengths) == 2 and max(lengths) == 42
    assert whisper.model.config._attn_implementation == attention
    assert torch.equal(torch.get_rng_state(), state)


@needs_speech
def test_the_take_that_sings_the_lyrics_wins(whisper):
    whole = recording(SUNG, 44)
    early = recording({at: line for at, line in SUNG.items() if at < 30}, 44)  # The same in the first window.
    takes = [take(0 * whole, 0), take(whole[:, : 8 * RATE], 1, truncated=("semantic",)), take(early, 2), take(whole, 3)]
    ranked = Judge(whisper).rank(takes)
    assert [song.request.seed for song in ranked] == [3, 2, 1, 0]
    assert [song.ranking["last_because"] for song in ranked] == [None, None, "truncated", "silent"]
    assert ranked[0].ranking["error"] < 0.25 < ranked[1].ranking["error"]
    assert ranked[0].ranking["language"] == "en"
    assert "morning light" in ranked[0].ranking["transcript"]


@needs_speech
def test_an_instrumental_is_better_without_words(whisper):
    takes = [take(recording(lines, 6), seed, "[Intro]") for seed, lines in enumerate([{1: VERSE[0]}, {}])]
    assert [song.request.seed for song in Judge(whisper, "English").rank(takes)] == [1, 0]


@needs_speech
def test_the_command_times_a_recording_and_a_folder(cli, tmp_path):
    song = take(recording({2: VERSE[0], 7: VERSE[1]}, 11), lyrics="\n".join([VERSE[0], DROPPED, VERSE[1]]))
    (words := tmp_path / "words.txt").write_text(song.request.lyrics, "utf-16", newline="\r\n")
    options = "--recognizer", TINY, "--language", "en", "--device", "cpu"
    code, _, errors = cli("align", song.save(tmp_path / "a.mp3"), words, *options)
    assert code == 0 and f"Not sung: {DROPPED}" in errors
    rows = re.findall(r"\[00:(.*)\](.+)", (tmp_path / "a.lrc").read_text())
    assert {text: float(at) for at, text in rows} == pytest.approx({VERSE[0]: 2, VERSE[1]: 7}, abs=0.5)
    assert "already exists" in cli("align", tmp_path / "a.mp3", words, *options)[2]
    assert "give a file with its lyrics" in cli("align", tmp_path / "a.mp3")[2]
    song.save(tmp_path / "a.mp3.take")
    assert "already exists" in cli("align", tmp_path / "a.mp3", *options)[2]
    assert cli("align", song.save(tmp_path / "song"), "-o", tmp_path / "b.srt", *options)[0] == 0
    assert (tmp_path / "b.srt").read_text().splitlines()[2::4] == VERSE


def test_offline_asks_the_hub_for_nothing(cli, checkpoint, tokenizer, tmp_path, monkeypatch):
    folder = take(np.ones((2, 999), np.float32)).save(tmp_path / "song")
    pipe = Yue2Pipeline.from_pretrained(checkpoint(), tokenizer=tokenizer, local_files_only=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    hub.start_a_new_day(monkeypatch, tmp_path)
    options = "--recognizer", "someone/whisper", "--offline"
    best_of = "generate", "--model", "TINY", "--style", "pop", *QUICK_FLAGS, "--best-of", "2", "-o", tmp_path / "a"
    with hub.serve_here({}) as (_, asked):
        assert_refused(cli("align", folder, *options), "already downloaded")
        assert_refused(cli(*best_of, *options), "already downloaded")
        with pytest.raises(OSError, match="already downloaded"):
            pipe("pop", LYRICS, best_of=2, recognizer="someone/whisper")
    assert asked == []


def test_what_whisper_says_over_voiceless_music_does_not_count():
    for transcript in ("Thank you.", "Thank you. Thank you. Thanks for watching!", "you you you", "謝謝觀看", "♪♪"):
        assert lyric_error("[Intro]", transcript) == {"score": 0}
    assert lyric_error("[Intro]", "Thank you. I thank you for the rain.") == {"score": 6}
    assert (
        lyric_error("one two", "Thank you. One two.")["error"] == 0 == lyric_error("Thank you", "Thank you.")["error"]
    )


def test_a_users_function_ranks_and_the_ranking_is_saved(tmp_path):
    takes = [take(np.full((2, 99), level, np.float32), seed) for seed, level in enumerate([0.5, 0, 0.25, 0.125])]
    takes[3] = replace(takes[3], truncated=("semantic",))
    ranked = Judge(rank=lambda song: song.audio.max()).rank([take(None, 4), *takes])
    assert [song.request.seed for song in ranked] == [2, 0, 3, 1, 4]
    assert Song.load(ranked[0].save(tmp_path)).ranking == {"place": 1, "score": 0.25, "last_because": None}
    for value in (None, "1", float("nan")):
        with pytest.raises(RequestError, match="rank must return"):
            Judge(rank=lambda song, value=value: value).rank(takes)


def test_bad_settings_are_refused_at_once(checkpoint, tmp_path):
    for settings, message in [
        ({"language": "Klingon"}, "no language 'Klingon'"),
        ({"rank": 3}, "must be a function"),
        ({"rank": len, "language": "en"}, "rank replaces"),
        ({"recognizer": 3}, "recognizer must be"),
        ({"recognizer": tmp_path}, "cannot load the recognizer"),
        ({"recognizer": checkpoint() / "YuE2-Vae"}, "cannot load the recognizer"),
    ]:
        with pytest.raises((OSError, TypeError, ValueError), match=message):
            Judge(**settings)
    with pytest.raises(ValueError, match="no words"):
        align(b"", "[Intro]\n")
    assert [language_code(name) for name in (" EN ", "Japanese", "zh-CN")] == ["en", "ja", "zh"]


def test_pickled_weights_are_not_loaded(whisper, tmp_path):
    for part in (whisper.model.config, whisper.tokenizer, whisper.feature_extractor):
        part.save_pretrained(tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        Judge(tmp_path)


@pytest.mark.parametrize(
    ("lyrics", "transcript", "error", "unit"),
    [
        ("[Verse 1]\r\nDon’t go, my LOVE!", "don't go my love", 0, "word"),
        ("one two three four", "one too four", 0.5, "word"),
        ("【副歌】\n我们的爱，很远", "我們的愛 很近", 1 / 6, "character"),
        ("サクラが咲く", "さくらは咲く。", 1 / 6, "character"),
        ("नमस्ते दुनिया", "नमस्ते", 0.5, "word"),
    ],
)
def test_errors(lyrics, transcript, error, unit):
    assert lyric_error(lyrics, transcript) == {"error": error, "unit": unit}


def test_the_script_narrows_the_language():
    texts = "[Verse]\n我们的爱", "桜が咲く", "사랑해 오늘 baby", "my love 爱"
    assert [languages_by_script(text) for text in texts] == [("zh", "yue"), ("ja",), ("ko",), ()]


def test_characters_are_put_together_from_their_bytes(whisper):
    tokens = whisper.tokenizer.encode("鬱蒼的森林 (music) hello", add_special_tokens=False)
    segment = {"start": 0, "tokens": torch.tensor(tokens), "token_timestamps": torch.arange(len(tokens)) + 1.0}
    words = Recognizer(whisper)._words_of(segment)
    assert "".join(word.text for word in words) == "鬱蒼的森林 hello"
    assert time_lines(["郁苍", "的森林"], words, "zh", 99).lines[1].start == words[2].start > 2


@pytest.mark.parametrize(
    ("written", "sung", "unsung"),
    [
        ([*CHORUS, BRIDGE], [*CHORUS, BRIDGE, *CHORUS, *CHORUS], []),
        ([*CHORUS, *VERSE, *CHORUS, BRIDGE], [*VERSE, *CHORUS, BRIDGE], CHORUS),
        ([*VERSE, *CHORUS], [*CHORUS, *VERSE], []),
        ([CHORUS[0]] * 3, [CHORUS[0]] * 2, [CHORUS[0]]),
        (["I love you so", "I need you so", "I miss you so"], ["I love you so", "I miss you so"], ["I need you so"]),
        (VERSE, [], VERSE),
    ],
)
def test_repeated_moved_and_dropped_lines(written, sung, unsung):
    result = time_lines(written, heard(*sung), "en", 999)
    assert [(line.text, line.start) for line in result.lines] == [(line, 10 * n) for n, line in enumerate(sung)]
    assert result.unsung == unsung


@needs_speech
def test_known_words_place_a_missed_line_and_not_one_that_was_left_out(whisper):
    sung = {1: VERSE[0], 6: VERSE[1], 16: CHORUS[0], 24: CHORUS[1]}
    audio = read_audio((recording(sung, 28), RATE), recognition.RATE, 1)[0]
    words = [word for word in heard(*sung.values()) if word.start // 10 != 1]
    words = [TimedText(text, at := [*sung][int(start // 10)] + start % 10 * 0.6, at + 0.3) for text, start, _ in words]
    force = partial(Recognizer(whisper).force_lines, audio, "en")
    result = time_lines([*VERSE, CHORUS[0], DROPPED, CHORUS[1]], words, "en", 28, force)
    assert [line.text for line in result.lines] == list(sung.values()) and result.unsung == [DROPPED]
    assert [line.start for line in result.lines] == pytest.approx(list(sung), abs=0.5)


def test_a_long_gap_is_searched_window_by_window():
    starts = {"first": 5, "b": 12, "c": 31, "d": 70, "last": 95}

    def force(lines, start, end):
        assert 0 < end - start <= 30
        times = [starts[line] if start <= starts.get(line, -1) < end else end for line in lines]
        return [ForcedLine(TimedText(line, at, min(at + 4, end)), -1) for line, at in zip(lines, times, strict=True)]

    words = [TimedText(line, starts[line], starts[line] + 4) for line in ("first", "last")]
    result = time_lines([*starts, "never"], words, "en", 150, force)
    assert {line.text: line.start for line in result.lines} == starts and result.unsung == ["never"]


def test_a_line_that_is_misheard_as_another_keeps_its_place():
    def force(lines, start, end):
        return [ForcedLine(TimedText(line, 10, 13), -1 if line == "ah ah ah" else -9) for line in lines]

    written = [VERSE[0], "ah ah ah", VERSE[1], "oh oh oh"]
    result = time_lines(written, heard(VERSE[0], "oh oh oh", VERSE[1]), "en", 30, force)
    assert ([line.text for line in result.lines], result.unsung) == (written[:3], written[3:])


def test_a_loop_is_stopped_and_what_it_covered_is_heard_again(whisper):
    """A processor stands in for the model's choices: it loops in the first window, and hears a line in the next."""
    encode, zero = partial(whisper.tokenizer.encode, add_special_tokens=False), 50364
    scripts = [[zero, *encode(" Hold on tight.") * 99], [zero, *encode(" The morning light"), zero + 100, 50257]]
    lengths = []

    def follow_script(_, args, kwargs, output):
        if kwargs["decoder_input_ids"].shape[1] > 1:
            lengths.append(0)
        output.logits[0, -1, scripts[len(lengths) - 1][lengths[-1]]] = 1e4
        lengths[-1] += 1

    with whisper.model.register_forward_hook(follow_script, with_kwargs=True):
        text = Recognizer(whisper).text(np.random.default_rng(0).normal(0, 0.1, 20 * 16000).astype(np.float32), "en")
    assert lengths == [1 + 64 + 3, 6] and text.endswith("The morning light")
    assert lyric_error("Hold on tight\nThe morning light", text)["error"] == 0


@pytest.mark.parametrize(("copies", "kept"), [(4, 4), (17, 1)])
def test_a_loop_is_no_repeat(whisper, copies, kept):
    tokens = torch.tensor(whisper.tokenizer.encode(f" {CHORUS[0]}." * copies, add_special_tokens=False))
    segment = {"start": 0, "end": 30, "tokens": tokens, "token_timestamps": torch.linspace(1, 29, len(tokens))}
    words = Recognizer(whisper)._words_in_window([segment])
    assert [line.text for line in time_lines(CHORUS, words, "en", 30).lines] == CHORUS[:1] * kept


def test_a_loop_does_not_cost_the_best_take_its_place():
    lyrics = " ".join([*VERSE, *CHORUS])
    looped, short = f"{lyrics} {'No te preocupes. ' * 40}", " ".join([*VERSE, CHORUS[0]])
    assert lyric_error(lyrics, looped)["error"] < lyric_error(lyrics, short)["error"]
    assert lyric_error("la " * 24, "la " * 24)["error"] == 0


def test_other_words_are_not_taken_for_a_line():
    assert time_lines(VERSE, heard(BRIDGE, DROPPED, *CHORUS), "en", 99).lines == []
    assert time_lines(VERSE[:1], heard("thanks", "morning light is on the water"), "en", 99).lines[0].start == 10
    assert time_lines(VERSE[:1], heard("the", "morning light is on the water"), "en", 99).lines[0].start == 10


@pytest.mark.parametrize("seed", range(20))
def test_any_lines_may_be_dropped_and_any_word_misheard(seed):
    draw, written = random.Random(seed), [*VERSE, *CHORUS, DROPPED, BRIDGE, *CHORUS]
    sung = [line for line in written if draw.random() < 0.7]
    result = time_lines(
        written, heard(*(line.replace(draw.choice(line.split()), "zzz", 1) for line in sung)), "en", 999
    )
    assert [(line.text, line.start) for line in result.lines] == [(line, 10 * n) for n, line in enumerate(sung)]
    assert sorted(result.unsung + sung) == sorted(written)


def test_the_files(tmp_path):
    lyrics = TimedLyrics(
        [TimedText("月亮", 1.5, 3), TimedText("<i> --> b", 59.999, 61), TimedText("c", 62, 63.25)], [], "zh"
    )
    assert lyrics.save(tmp_path / "a.LRC").read_text("utf-8") == (
        "[00:01.50]月亮\n[00:03.00]\n[01:00.00]<i> --> b\n[01:02.00]c\n[01:03.25]\n"
    )
    assert lyrics.save(tmp_path / "a.srt").read_text("utf-8").split("\n\n")[:2] == [
        "1\n00:00:01,500 --> 00:00:03,000\n月亮",
        "2\n00:00:59,999 --> 00:01:01,000\n‹i> → b",
    ]
    with pytest.raises(FileExistsError):
        lyrics.save(tmp_path / "a.srt")
    with pytest.raises(ValueError, match="lrc or"):
        lyrics.save(tmp_path / "a.txt")
