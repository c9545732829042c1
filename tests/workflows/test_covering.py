"""A cover: hearing the words, placing them, the draft, and the two doors."""

import shutil
import weakref
from pathlib import Path

import pytest
import soundfile
from simulated_cuda import H100, T4, simulate
from speech import RATE, recording
from support import QUICK_FLAGS, ROOT, STYLE, assert_refused

from yue2_hf import RequestError, Score, Song
from yue2_hf.common.errors import collect_warnings
from yue2_hf.transcriber import transcribing
from yue2_hf.workflows import recognition
from yue2_hf.workflows.cover_lyrics import break_lines, place_words, spread_lyrics
from yue2_hf.workflows.covering import Draft, prepare_cover
from yue2_hf.workflows.recognition import TimedText
from yue2_hf.workflows.recordings import RecordingReader
from yue2_hf.workflows.takes import lyric_error

# 2 bars of intro, 8 of verse, 4 of chorus and 2 of outro.
SCORE = Score.load(ROOT / "examples/score.abc")
FEW = {"semantic_sampling": {"max_tokens": 3}, "num_inference_steps": 1, "recording_kind": "mix"}
HEARD = "The kettle hums at half past five, The window holds the winter light."


def time_words(text, start=0.0, step=0.4):
    return [TimedText(f" {word}", start + at * step, start + (at + 1) * step) for at, word in enumerate(text.split())]


@pytest.fixture
def mix(transcriber_files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copy(transcriber_files / "short.wav", "my song.wav"))


@pytest.fixture
def models(monkeypatch):
    """Weak references to each transcriber and recognizer that is loaded. The recognizer hears HEARD."""
    made, load = [], transcribing.load_transcriber

    class Recognizer:
        def __init__(self, *_):
            made.append(weakref.ref(self))

        def detect_language(self, recordings):
            return "en"

        def words(self, samples, language):
            return time_words(HEARD)

    def load_transcriber(*arguments):
        made.append(weakref.ref(model := load(*arguments)))
        return model

    monkeypatch.setattr(recognition, "Recognizer", Recognizer)
    monkeypatch.setattr(transcribing, "load_transcriber", load_transcriber)
    return made


@pytest.mark.parametrize(
    ("words", "lengths"),
    [
        (time_words(HEARD), [7, 6]),
        (time_words("hold the last ferry") + time_words("and bring me home", 3), [4, 4]),
        ([*time_words("hold the last"), TimedText(" serenade", 2.2, 2.8)], [4]),
        (time_words("Oh, now I know what I want"), [7]),
        (time_words("la " * 40), [10] * 4),
        (
            [
                TimedText(one, at, at + 1)
                for at, one in enumerate(["月", "亮", "出", "来", "了。", "我", "在", "等", "你"])
            ],
            [5, 4],
        ),
        ([], []),
    ],
)
def test_words_break_into_lines_at_pauses_punctuation_and_capitals(words, lengths):
    lines = break_lines(words)
    assert [len(line) for line in lines] == lengths and [word for line in lines for word in line] == words


def test_lines_go_to_the_section_in_which_they_are_sung():
    _, verse, chorus, outro = (section.bars.start for section in SCORE.sections)
    # The band plays an intro of a minute, so the score's own times would be far off.
    times = [30 * min(bar, verse) + 2 * max(bar - verse, 0) for bar in range(SCORE.sections[-1].bars.stop + 1)]
    words = time_words("Thank you for watching.", 1) + time_words("the kettle hums all day.", times[verse] + 1)
    words += time_words("and hold the last ferry", times[chorus] - 0.5)  # It begins with an upbeat.
    words += time_words("Subtitles by the community", times[chorus] + 5, step=0)
    with collect_warnings() as warnings:
        lyrics = place_words(SCORE, times, words)
    assert lyrics == "[Intro]\n\n[Verse]\nThe kettle hums all day\n\n[Chorus]\nAnd hold the last ferry\n\n[Outro]\n"
    assert len(warnings) == 1 and "Thank you for watching / Subtitles" in warnings[0] and times[outro] > words[-1].end


def test_words_without_times_are_spread_over_the_sung_sections():
    expected = "[Intro]\n\n[Verse]\nla la la\nla la la\n\n[Chorus]\nna na na\nna na na\n\n[Outro]\n"
    assert spread_lyrics(SCORE, "la la la\nla la la\n\nna na na\nna na na\n") == expected
    assert place_words(SCORE, (), time_words("La la la. Na na na.")).split("\n\n")[1:3] == [
        "[Verse]\nLa la la",
        "[Chorus]\nNa na na",
    ]


def test_a_cover_saves_its_draft_first_and_sings_the_corrections(pipe, mix, models):
    def check_at_first_use(*_):
        assert len(models) == 2 and not any(model() for model in models)
        assert {path.name for path in Path("runs").glob("my song-*.draft/*")} >= {"score.abc", "lyrics.txt"}

    song = pipe.cover(mix, STYLE, transcriber="synthetic", seed=1, callback_on_event=check_at_first_use, **FEW)
    assert "The kettle hums at half past five\nThe window holds the winter light\n" in song.request.lyrics
    assert song.audio.size and song.request.cot == "melody" and not song.request.instrumental
    (draft,) = Path("runs").iterdir()
    assert Score.from_abc(song.abc) == Score.load(draft / "score.abc").without_chords().fit(song.request.lyrics)

    (draft / "lyrics.txt").write_bytes("\ufeff[Verse]\r\nThe teapot hums at half past nine\r\n".encode())
    Score.load(draft / "score.abc").with_tempo(77).save(draft / "score.abc", overwrite=True)
    again = pipe.cover(mix, "rock", transcriber="synthetic", cot="full", stop_after="abc")
    assert again.request.lyrics == "[Verse]\nThe teapot hums at half past nine\n" and again.codes is None
    assert "Q:1/4=77" in again.abc and Score.from_abc(again.abc).has_chords and len(models) == 2

    # Given words are not heard, and leave the corrections alone.
    own = pipe.cover(mix, STYLE, "[Chorus]\nHold the last ferry", transcriber="synthetic", stop_after="abc")
    assert own.request.lyrics == "[Chorus]\nHold the last ferry" and "teapot" in (draft / "lyrics.txt").read_text()
    assert pipe.cover(mix, STYLE, instrumental=True, transcriber="synthetic", stop_after="abc").request.instrumental
    for other, message in (
        ({}, r"score\.abc was made with transcriber='synthetic'"),
        ({"transcriber": "synthetic", "language": "Spanish"}, r"lyrics\.txt was made without this language"),
    ):
        with pytest.raises(RequestError, match=message):
            pipe.cover(mix, STYLE, **other)
    soundfile.write(mix, soundfile.read(mix)[0][::-1], 24000)
    with pytest.raises(RequestError, match="draft of another recording"):
        pipe.cover(mix, STYLE, draft=draft)
    assert len(models) == 2


def test_a_hum_gets_the_sections_of_its_stanzas(models, tmp_path):
    hum = SCORE.arrange("chorus").without_chords().with_tempo(150).preview()
    lyrics = "Hold the last ferry home\n\nThe kettle hums at five\n\nHold the last ferry home"
    fields, _ = prepare_cover(hum, {"style": STYLE, "lyrics": lyrics}, RecordingReader("hum"), draft_folder=tmp_path)
    sung = [section.label for section in fields["abc"].sections if section.vocal_notes]
    assert sung == ["chorus", "verse", "chorus"] and fields["lyrics"].count("[Chorus]") == 2 and not models


def test_a_tempo_says_how_fast_a_hum_was_sung_and_leaves_the_draft_of_a_mix_alone(mix):
    fields = {"style": STYLE, "instrumental": True, "bpm": 200}  # Faster than any tempo that is guessed.
    hum = SCORE.arrange("chorus").without_chords().with_tempo(200).preview()
    assert prepare_cover(hum, fields, RecordingReader("hum"))[0]["abc"].bpm == 200
    _, draft = prepare_cover(mix, fields, RecordingReader("mix", "synthetic"))
    assert Score.load(draft / "score.abc").bpm != 200


def test_without_heard_words_a_cover_is_an_instrumental(pipe, mix, models, monkeypatch):
    monkeypatch.setattr(recognition.Recognizer, "words", lambda *_: [])
    with collect_warnings() as warnings:
        song = pipe.cover(mix, STYLE, transcriber="synthetic", recording_kind="mix", stop_after="abc")
    assert song.request.instrumental and any("No sung words are heard" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"abc": "X:1"}, "abc cannot be used"),
        ({"cot": "off"}, "cot 'off'"),
        ({"bpm": 1}, "bpm"),
        ({"sede": 1}, "did you mean 'seed'"),
        ({"language": "Elvish"}, "no language"),
        ({"lyrics": "la", "recognizer": "any"}, "needs none heard"),
        ({"stop_after": "words"}, "stop_after"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_loaded_or_saved(wrong, message, pipe, mix, models):
    with pytest.raises(RequestError, match=message):
        pipe.cover(mix, STYLE, **wrong)
    assert not models and not Path("runs").exists()


def test_the_command_stops_for_corrections_and_goes_on(cli, mix, models):
    command = ["cover", mix, "--style", STYLE, "--transcriber", "synthetic"]
    assert_refused(cli(*command, "-o", "plan.abc"), "--stop-after abc")
    assert_refused(cli("cover", mix), "--style")
    assert not models
    code, out, err = cli(*command, "--stop-after", "draft", "--model", "missing/model")
    assert code == 0 and "taken for a whole mix" in err and len(models) == 2
    lyrics = Path(out.strip(), "lyrics.txt")
    lyrics.write_text(lyrics.read_text().replace("kettle", "teapot"))
    for stage in (["--stop-after", "abc"], ["--resume"]):
        assert cli(*command, "--model", "TINY", "-o", "cover", *QUICK_FLAGS, *stage)[:2] == (0, "cover\n")
    assert "teapot" in (song := Song.load("cover")).request.lyrics and song.audio.size and len(models) == 2
    assert cli("list")[0] == 0


@pytest.mark.parametrize(("spec", "dtype"), [(H100, "bfloat16"), (T4, "float32")], ids=["H100", "T4"])
def test_the_transcriber_runs_on_the_card_and_leaves_it(spec, dtype, mix, models, monkeypatch):
    samples, rate = soundfile.read(mix)
    transcribe_mix, seen = transcribing.transcribe_mix, []

    def note_place(model, *arguments):
        seen.append((model.device.type, str(model.dtype), card.memory.allocated))
        return transcribe_mix(model, *arguments)

    monkeypatch.setattr(transcribing, "transcribe_mix", note_place)
    with simulate(spec) as card:
        prepare_cover((samples[: int(1.2 * rate)], rate), {"style": STYLE}, RecordingReader("mix", "synthetic"))
        assert seen[0][:2] == ("cuda", f"torch.{dtype}") and card.memory.allocated < seen[0][2] / 100


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_whisper_hears_the_words(transcriber, tmp_path):
    lines = {1: "The morning light is on the water", 5: "I walk along the empty street"}
    reader, source = RecordingReader("mix", transcriber, "cpu"), (recording(lines, 9), RATE)
    fields, _ = prepare_cover(source, {"style": STYLE}, reader, "openai/whisper-tiny", "en", tmp_path)
    tag, *heard = fields["lyrics"].splitlines()
    assert tag.startswith("[") and len(heard) == 2
    assert lyric_error("\n".join(lines.values()), " ".join(heard))["error"] < 0.2


def test_a_draft_names_a_local_model_without_its_folders(tmp_path):
    draft, model = Draft(tmp_path / "draft"), tmp_path / "whisper"
    draft.save("lyrics.txt", "la", recognizer=model)
    assert draft.read_record() == {"recognizer": "whisper"} and draft.has("lyrics.txt", recognizer=str(model))
