import hashlib
import json
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
import torch
from support import LYRICS, QUICK, QUICK_FLAGS, ROOT, STYLE, assert_refused, assert_same_song, run_python

from yue2_hf import RequestError, Song, Yue2Config, Yue2Pipeline
from yue2_hf.app import options
from yue2_hf.app.bench.workloads import WORKLOADS, floor_seconds
from yue2_hf.app.cli import parse_arguments
from yue2_hf.app.commands import generate, verify
from yue2_hf.app.commands.request_flags import read_fields
from yue2_hf.app.resuming import inherit_settings, load_to_resume
from yue2_hf.protocol_yue2 import acoustic_prefix
from yue2_hf.song.request import Request
from yue2_hf.workflows.song_task import SongTask

SONG = ["generate", "--model", "TINY", "--dtype", "float32", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def expected(pipe):
    return lambda seed: pipe(STYLE, LYRICS, seed=seed, **QUICK).songs[0]


def test_help_imports_no_torch(tmp_path):
    script = """
        import contextlib, sys
        from yue2_hf.app import cli
        for words in ([], *([name] for name in cli.COMMANDS)):
            with contextlib.suppress(SystemExit), contextlib.redirect_stdout(None):
                cli.main([*words, "--help"])
            assert words or "numpy" not in sys.modules
        print("torch" in sys.modules)
    """
    assert run_python(script, cwd=tmp_path) == "False\n"


def test_a_request_file_draws_its_seed_unless_it_is_verbatim(cli, tmp_path, expected):
    (tmp_path / "r.json").write_text(json.dumps({"id": "kettle", "tags": STYLE, "lyrics": "overridden"}))
    assert cli(*SONG, "r.json", "--verbatim")[:2] == (0, "runs/kettle\n")
    assert_same_song(Song.load("runs/kettle"), expected(831001), atol=0)
    assert cli(*SONG, "r.json", "--stop-after", "abc")[0] == cli(*SONG, "r.json", "--stop-after", "abc")[0] == 0
    seeds = [Song.load(f"runs/kettle-{number}").request.seed for number in (2, 3)]
    assert len({*seeds, 831001}) == 3 and cli(*SONG, "r.json", "--resume")[1] == "runs/kettle-3\n"
    assert_same_song(Song.load("runs/kettle-3"), expected(seeds[1]), atol=0)


def test_a_song_from_before_verbatim_resumes_with_its_old_command(cli, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps({"style": STYLE, "lyrics": "", "abc": "no score"}))
    words = [*SONG, "r.json", "--lyrics", "Capo 2\nla la", "-o", "out"]
    assert_refused(cli(*words), "cannot be read as a score")
    assert_refused(cli("check", "r.json", "--model", "TINY"), "cannot be read as a score")
    assert cli("check", "r.json", "--model", "TINY", "--verbatim")[0] == 0
    assert cli(*words, "--verbatim", "--stop-after", "abc")[0] == 0
    config = json.loads((tmp_path / "out/config.json").read_bytes())
    del config["verbatim"], config["seamless"]
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    assert cli(*words, "--resume")[0] == 0
    song = Song.load("out")
    assert (song.request.seed, song.request.lyrics, song.abc, song.has("vae")) == (
        831001,
        "Capo 2\nla la",
        "no score",
        True,
    )


def test_a_song_resumes_with_the_lyrics_as_they_were_typed(tmp_path):
    folder = Song(Request(STYLE, "as another release cleaned them", typed_lyrics=LYRICS)).save(tmp_path / "out")
    assert load_to_resume(folder, {"lyrics": LYRICS}, options.Settings())[0].request.typed_lyrics == LYRICS
    with pytest.raises(RequestError, match="another lyrics"):
        load_to_resume(folder, {"lyrics": "others"}, options.Settings())


def test_seamless_can_be_turned_off_and_on(cli):
    assert cli(*SONG, "--no-seamless", "-o", "0")[0] == 0
    for number, flags in enumerate(([], ["--seamless"], ["--no-seamless"])):
        assert cli("retake", number, "--noise-only", *flags, "-o", number + 1)[0] == 0
    assert [Song.load(name).request.seamless for name in "0123"] == [False, False, True, False]


def test_synthetic_says_that_it_is_noise(cli):
    code, _, err = cli("generate", ROOT / "examples/song.json", "--model", "synthetic", *QUICK_FLAGS, "-o", "a.mp3")
    assert code == 0 and "noise" in err and soundfile.info("a.mp3").samplerate == 48000


@pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="needs a machine without a GPU"
)
def test_a_missing_gpu_is_warned_of_before_the_download(cli, monkeypatch):
    words = ["generate", "--style", STYLE, "--model", "./absent"]
    assert cli(*SONG, "--stop-after", "abc")[2].count("No GPU was found") == 1
    assert "No GPU was found" in cli(*words)[2] and "No GPU" not in cli(*words, "--device", "cpu")[2]
    assert "pip uninstall torch" in options.describe_missing_gpu("win32", torch_has_gpu_support=False)
    assert "driver" in options.describe_missing_gpu("win32", torch_has_gpu_support=True)


@pytest.mark.parametrize("length", ["150", "150s", "2:30", "2m30s", "2 min 30 sec", " 2.5 MIN"])
def test_lengths_and_tempos_are_read_as_people_type_them(length):
    fields = read_fields(parse_arguments(["generate", "--duration", length, "--bpm", "120 bpm"]))
    assert fields == {"audio_duration": 150, "bpm": 120}
    assert Request("", "", audio_duration=length, bpm="120BPM") == Request("", "", **fields)


def test_plan_then_resume(cli, expected):
    assert cli(*SONG, "--stop-after", "abc", "-o", "out")[0] == 0
    plan = Song.load("out")
    assert plan.abc and plan.codes is None
    assert_refused(cli(*SONG, "-o", "out"), "--resume", "--overwrite")
    assert_refused(cli(*SONG, "-o", "out", "--resume", "--cot", "melody"), "another cot")
    assert_refused(cli("generate", "-o", "out", "--resume", "--dtype", "bfloat16"), "--dtype float32")
    for _ in range(2):
        assert cli("generate", "-o", "out", "--resume")[0] == 0
    assert_same_song(Song.load("out"), expected(plan.request.seed), atol=0)


@pytest.mark.parametrize(
    ("stage", "fault", "words"),
    [
        ("plan", KeyboardInterrupt(), "interrupted"),
        ("music", KeyboardInterrupt(), "interrupted"),
        ("synthesize", torch.OutOfMemoryError("CUDA out of memory.\nTried"), "out of memory; try --offload model"),
        ("decode", MemoryError(), "out of memory"),
    ],
)
def test_resume_after_a_fault_gives_the_same_file(cli, expected, tmp_path, monkeypatch, stage, fault, words):
    def fail(*args):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(SongTask, stage, fail)
        assert_refused(cli(*SONG, "-o", "a.wav"), words, "--resume")
    seed = Song.load("a.wav.partial").request.seed
    (tmp_path / "a.wav").write_text("to be replaced")
    assert cli(*SONG, "-o", "a.wav", "--resume", "--overwrite")[0] == 0
    assert np.array_equal(soundfile.read("a.wav", dtype="float32")[0].T, expected(seed).audio)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.wav", "a.wav.take"]


def test_a_bug_shows_its_traceback_and_a_users_mistake_does_not(cli, monkeypatch):
    for kind in (TypeError, ValueError, RequestError, PermissionError):
        monkeypatch.setattr(generate, "load_pipeline", Mock(side_effect=kind("it went wrong")))
        code, _, err = cli(*SONG)
        assert code == 1 and "it went wrong" in err.splitlines()[-1]
        assert ("Traceback" in err) == (kind in (TypeError, ValueError))


def test_resume_and_edits_keep_the_backend_unless_another_is_named(cli):
    assert cli(*SONG, "--backend", "plain", "--stop-after", "abc", "-o", "out")[0] == 0
    assert cli("generate", "-o", "out", "--resume", "--stop-after", "acoustic")[0] == 0
    assert cli("retake", "out", "--noise-only", "-o", "again")[0] == 0
    assert set(Song.load("again").execution.values()) == {"plain"}
    assert cli("generate", "-o", "out", "--resume", "--backend", "auto")[0] == 0
    assert list(Song.load("out").execution.values()) == ["plain", "plain", "plain", "tuned"]


def test_the_flags_that_an_earlier_version_stored_are_taken_over(tmp_path):
    flags = {"device": "cpu", "plain": True, "revision": "v2", "lora": ["user/a:0.5"]}
    adapters = [{"name": "a", "source": "user/a", "strengths": {"token": 0.5, "acoustic": 0.5}}]
    song = Song(Request("", ""), weights={"model": {"name": str(tmp_path), "adapters": adapters}, "flags": flags})
    expected = options.Settings(str(tmp_path), backend="plain", lora=("user/a:0.5,0.5",))
    assert inherit_settings(song, options.Settings()) == expected


def test_resume_keeps_the_plain_backend_and_remakes_lost_audio(cli, tmp_path):
    assert cli(*SONG, "--plain", "--stop-after", "abc", "-o", "out")[0] == 0
    assert cli("generate", "-o", "out", "--resume")[0] == 0
    song = Song.load("out")
    assert set(song.execution.values()) == {"plain"}
    assert_refused(cli("generate", "-o", "out", "--resume", "--vae", "synthetic"), "yue2-hf decode")
    (tmp_path / "out/audio.flac").unlink()
    assert cli("generate", "-o", "out", "--resume")[0] == 0
    assert_same_song(Song.load("out"), song, atol=0)
    (tmp_path / "out/result.json").unlink()
    assert_refused(cli("generate", "-o", "out", "--resume"), "result.json is missing")


def test_a_users_own_folder_is_never_taken_for_a_song(cli, tmp_path):
    (tmp_path / "request.json").write_text('{"style": "pop", "lyrics": ""}')
    (tmp_path / "config.json").write_text("{}")
    for flag in ("--resume", "--overwrite"):
        assert_refused(cli(*SONG, "-o", ".", flag), "holds other files")


def test_resume_after_a_kill(cli, checkpoint, expected):
    script = (
        "import os, sys, yue2_hf; from yue2_hf.app.cli import main;"
        "yue2_hf.Yue2ForCausalLM.velocity = lambda *_: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    )
    words = [str(checkpoint()) if word == "TINY" else word for word in [*SONG, "-o", "out"]]
    assert subprocess.run([sys.executable, "-c", script, *words], capture_output=True).returncode == -signal.SIGKILL
    assert Song.load("out").has("semantic") and cli(*SONG, "-o", "out", "--resume")[0] == 0
    assert_same_song(Song.load("out"), expected(Song.load("out").request.seed), atol=0)


def test_decode_with_another_vae(cli, checkpoint, load, expected):
    song = expected(1)
    song.save("out")
    assert cli("decode", "out", "--vae", checkpoint("tiny-variant") / "YuE2-Vae", "-o", "a.wav")[0] == 0
    assert np.array_equal(soundfile.read("a.wav", dtype="float32")[0].T, load("tiny-variant").decode(song).audio)
    assert_refused(cli("decode", "out", "--vae", "synthetic", "-o", "a.wav"), "already exists")
    assert_refused(cli("decode", "out", "--vae", checkpoint() / "YuE2-3B", "-o", "b.wav"), "type 'yue2'")
    assert_refused(cli("decode", "nowhere", "-o", "b.wav"), "not a song folder")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--seed", "-1"], "seed must be from 0"),
        (["--seed", "x"], "invalid int"),
        (["--duration", "2:75"], "such as 90, 90s or 2:30"),
        (["--guidance-scale", "21"], "from 0 to 20"),
        (["--semantic-sampling", '{"topk": 3}'], "did you mean 'top_k'"),
        (["--abc-sampling", "{"], "not valid JSON"),
        (["--lyrics", "la " * 30000], "cannot fit"),
        (["--abc-file", "absent.abc"], "absent.abc: No such file"),
        (["typo.json"], "did you mean 'lyrics'"),
        (["-o", "taken.flac"], "already exists"),
        (["-o", "taken.flac/a.flac"], "is not a folder"),
        (["-o", "."], "holds other files"),
        (["-o", "a.aiff"], "use .flac"),
        (["-o", "a.flac", "--stop-after", "abc"], "must be a folder"),
        (["--plain", "--backend", "tuned"], "not allowed with"),
        (["--tile-frames", "0"], "from 1 to 512"),
        (["--device", "cuda:99"], "cannot use the device"),
        (["--model", "./absent"], "--model synthetic"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_one_line_before_the_weights_load(cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.setattr(Yue2Pipeline, "from_pretrained", None)
    (tmp_path / "taken.flac").write_text("mine")
    (tmp_path / "typo.json").write_text('{"style": "", "lyric": ""}')
    assert_refused(cli(*SONG, *flags), words)
    assert {path.name for path in tmp_path.iterdir()} == {"taken.flac", "typo.json"}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a folder that even root cannot write to")
def test_an_unwritable_output(cli):
    assert_refused(cli(*SONG, "-o", "/proc/a.flac"), "cannot write into /proc")


def test_a_cut_off_weights_file(cli, checkpoint, tmp_path):
    path = shutil.copytree(checkpoint(), tmp_path / "weights") / "YuE2-3B/model.safetensors"
    path.write_bytes(path.read_bytes()[: 10**6])
    assert_refused(cli(*SONG, "--model", "weights"), "model.safetensors is cut off")


def test_doctor(cli):
    code, out, _ = cli("doctor", "--device", "cpu")
    assert code == 0 and "GiB free" in out and out.count(" tuned") == 3 and "token loop     tuned-numba" in out
    assert_refused(cli("doctor", "--model", "TINY"), "--model cannot be used")
    result = cli("doctor", "--verify", "--model", "TINY")
    assert_refused(result, "not the released weights")
    assert "ok" in next(line for line in result[1].splitlines() if "qwen.tiktoken" in line)


@torch.no_grad()
def test_verify_passes_on_recorded_weights_and_notices_other_outputs(cli, checkpoint, model, monkeypatch):
    """The release's records, with the tiny checkpoint's values in place of the real ones."""
    records = {name: verify.read_record(name) for name in ("files.json", "real_weights.json")}
    for repo in ("YuE2-3B", "YuE2-Vae"):
        for name in ("config.json", "model.safetensors"):
            data = (checkpoint() / repo / name).read_bytes()
            record = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
            records["files.json"][f"m-a-p/{repo}"]["files"][name] = record
    real = records["real_weights.json"]
    ids = torch.tensor([real["music_prompt"]])
    logits = model(ids).logits[0, -1]
    real["last_logits"]["top3"] = [[int(at), float(logits[at])] for at in logits.topk(3).indices]
    real["last_logits"] |= {
        "text_mean": float(logits[:151643].mean()),
        "codec_mean": float(logits[151853:184621].mean()),
    }
    state = torch.tensor([[0.5 * np.sin(0.21 * (t + 1) + 0.13 * c) for c in range(64)] for t in range(8)]).float()
    prefix = model.acoustic_prefix(acoustic_prefix(real["music_prompt"], real["velocity"]["codes"]), 8, tuned=False)
    for case in real["velocity"]["cases"]:
        found = model.velocity(state, case["raw_time"], prefix).numpy()
        case |= {name: float(getattr(found, name)()) for name in ("mean", "std", "min", "max")}
        case["first4"] = found[0, :4].tolist()
    options = {"semantic_sampling": real["greedy"]["semantic_sampling"], "return_dict_in_generate": True}
    real["greedy"]["codes"] = model.generate(ids, tuned=False, **options).codes[0]
    monkeypatch.setattr(verify, "read_record", lambda name: json.loads(json.dumps(records[name])))

    code, out, _ = cli("doctor", "--verify", "--model", "TINY")
    assert code == 0 and out.count("\nok ") == 19
    real["greedy"]["codes"][40] += 1
    assert "differ from token 40" in cli("doctor", "--verify", "--model", "TINY")[1]


def test_bench_reports_the_plain_backend_when_asked(cli, short_clip):
    code, out, _ = cli("bench", "--plain", "--workload", "clip", "--size", "tiny", "--json", "--device", "cpu")
    report = json.loads(out)
    for side in ("tuned", "plain"):
        assert set(report[side]["execution"].values()) == {side}
        for run in (report[side], report[side]["cold"]):
            assert 0 < sum(run[f"{stage}_s"] for stage in run["execution"]) <= run["total_s"] and run["peak_gib"] > 0
    from yue2_hf.app.commands.bench import format_table

    assert code == 0 and "plain cold" in format_table(report)


def test_the_floor_of_the_reference_song():
    expected = {"abc_s": 2.67, "semantic_s": 6.45, "acoustic_s": 2.60, "vae_s": 0.03, "total_s": 11.75}
    assert floor_seconds(Yue2Config(), WORKLOADS["song"]) == pytest.approx(expected, abs=0.01)
