"""What users have stored with a release keeps opening. The samples in released/ are never changed."""

import json
import shutil
from contextlib import closing

import pytest
from support import LYRICS, QUICK, ROOT, STYLE

from yue2_hf import Score, Song, Yue2Pipeline
from yue2_hf.app.server.store import JobStore
from yue2_hf.workflows.covering import prepare_cover
from yue2_hf.workflows.recordings import RecordingReader

RELEASED = ROOT / "tests/released"


def test_a_song_folder_of_version_1():
    song = Song.load(RELEASED / "song-v1")
    request = song.request
    assert (request.style, request.seed, request.cfg_scale, request.bpm) == ("slow folk", 5, 1.5, 100)
    assert (request.num_inference_steps, request.semantic_sampling.max_tokens) == (2, 3)
    assert (Score.from_abc(song.abc).bpm, len(song.abc_ids), song.codes.tolist()) == (100, 544, [17920, 29696, 21504])
    assert (song.latents.sum(), abs(song.audio).sum()) == pytest.approx((12.2764, 2029.66), abs=0.01)
    assert (song.truncated, song.ranking["place"], song.execution["vae"]) == (("semantic",), 1, "tuned")


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_pipeline(checkpoint, tokenizer, load, tmp_path, version):
    """The samples leave out the weights and the vocabulary, whose formats are not ours, and the copies of the code."""
    folder = shutil.copytree(RELEASED / f"pipeline-v{version}", tmp_path / "saved")
    for part, name in (("model", "YuE2-3B"), ("vae", "YuE2-Vae")):
        shutil.copy(checkpoint() / name / "model.safetensors", folder / part)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    pipes = Yue2Pipeline.from_pretrained(folder), load(dtype="bfloat16")
    saved, usual = (pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0] for pipe in pipes)
    assert saved.codes.tolist() == usual.codes.tolist() and abs(saved.audio - usual.audio).max() < 1e-4


@pytest.mark.parametrize("sample", ["batch-v1", "batch-0.2"])
def test_a_batch_is_still_done(cli, tmp_path, sample):
    folder = shutil.copytree(RELEASED / sample, tmp_path / "batch")
    assert cli("batch", folder / "songs.jsonl", "-o", folder / "out", "--model", "synthetic", "--steps", "1")[0] == 0
    assert json.loads((folder / "out/_summary.jsonl").read_bytes())["status"] == "kept"


def test_a_servers_job_of_version_1_is_still_waiting(tmp_path):
    with closing(JobStore(shutil.copytree(RELEASED / "jobs-v1", tmp_path / "jobs"), 2**30)) as store:
        (job,) = store.jobs.values()
        assert (job.status, job.seed, Song.load(store.folder(job)).request.bpm) == ("queued", 5, 100)


def test_a_file_with_its_take_of_release_0_2():
    song = Song.load(RELEASED / "take-0.2/one.mp3")
    request = song.request
    assert request.lyrics == "[Chorus]\nLeave the lamp on\n"
    assert request.typed_lyrics == "Capo 2\n[Chorus]\nLeave the lamp on"
    assert (request.verbatim, request.seamless, request.fixed_caps, request.seed) == (False, True, ("abc",), 6)
    assert (song.tags, song.section_frames) == ({"artist": "The Kettles", "track": 3}, [0, 60])
    assert (len(song.codes), song.audio.shape, song.origin["operation"]) == (4, (2, 7616), "retake")


def test_a_servers_job_of_version_2_is_still_completed(tmp_path):
    with closing(JobStore(shutil.copytree(RELEASED / "jobs-v2", tmp_path / "jobs"), 2**30)) as store:
        (job,) = store.jobs.values()
        assert (job.status, job.fetched, job.truncated, len(job.warnings)) == ("completed", False, True, 1)
        assert Song.load(store.folder(job)).audio.shape == (2, 3776)


def test_training_of_release_0_2_goes_on_from_its_checkpoint(cli, tmp_path):
    folder = shutil.copytree(RELEASED / "training-0.2", tmp_path / "lora")
    flags = ["--model", "synthetic", "--dtype", "float32", "--rank", 1, "--path", "tokens", "--steps", 3]
    code, _, err = cli("train", RELEASED / "song-v1", "-o", folder, *flags, "--resume")
    assert code == 0 and "step 3: loss" in err and "step 2" not in err
    assert (folder / "adapter_model.safetensors").exists()


def test_a_covers_draft_of_release_0_2_is_read_and_not_made_again(tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / "draft-0.2", tmp_path / "draft")
    monkeypatch.setattr(RecordingReader, "hear", None)
    hum, given = ROOT / "tests/score/inputs/hum-memo.caf", {"style": STYLE, "lyrics": "Leave the lamp on"}
    fields, _ = prepare_cover(hum, given, RecordingReader(), draft_folder=folder)
    assert fields["lyrics"] == "[Verse]\nLeave the lamp on\n" and "D4E4G4E4|" in fields["abc"].to_abc()
    assert len(list(folder.iterdir())) == 3
