"""`batch --ray` on a real cluster of its own, on loopback."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
from support import LYRICS, STYLE, assert_same_song

from yue2_hf import Song
from yue2_hf.app.batch import cluster as batch_ray
from yue2_hf.app.batch.cluster import RayPool, plan_workers
from yue2_hf.app.batch.worker import BatchSettings, Outcome, Ready, SongRow
from yue2_hf.app.options import Settings

HEAD = """
import sys, ray
from yue2_hf.app.batch.cluster import connect
connect("local", num_cpus=2, num_gpus=0, object_store_memory=2**27, _temp_dir=sys.argv[1], log_to_driver=False)
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
ray.shutdown()
"""


@pytest.fixture
def cluster(tmp_path):
    """(its address, the process that owns it, the environment to reach it with)"""
    home = tmp_path / "home"
    home.mkdir()
    # Should Ray's API server start after all, this file keeps it from asking the clouds' metadata services.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on loopback, on Linux too.
        "OMP_NUM_THREADS": "1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as short,  # For its sockets' paths.
        subprocess.Popen([sys.executable, "-c", HEAD, short], cwd=home, env=environment, **pipes) as head,
    ):
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address, psutil.Process(head.pid), environment


def working(head):
    """The cluster's workers that are in the middle of songs."""
    found = []
    for process in head.children(recursive=True):
        with suppress(psutil.Error):
            if "ray::Worker.step" in " ".join(process.cmdline()):
                found.append(process)
    return found


def test_a_killed_workers_songs_are_made_again_and_equal_one_process(cluster, cli, checkpoint, tmp_path):
    address, head, environment = cluster
    started = [" ".join(process.cmdline()) for process in head.children(recursive=True)]
    assert any("raylet" in words for words in started) and not any("UsageStatsHead" in words for words in started)
    short = {"abc_sampling": {"max_tokens": 6}, "semantic_sampling": {"max_tokens": 8}}
    rows = [{"id": f"s{seed}", "style": STYLE, "lyrics": LYRICS, "seed": seed, **short} for seed in range(12)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    words = ["batch", tmp_path / "rows.jsonl", "--dtype", "float32", "--device", "cpu", "--steps", "2", "--slots", "2"]
    on_ray = ["--model", os.path.relpath(checkpoint(), tmp_path), "-o", "ray", "--ray", address, "--workers", "2"]
    with (tmp_path / "log").open("w") as log:
        driver = subprocess.Popen(
            [sys.executable, "-m", "yue2_hf", *words, *on_ray], cwd=tmp_path, env=environment, stderr=log
        )
    try:
        while not (any(tmp_path.glob("ray/s*")) and (busy := working(head))):
            assert driver.poll() is None, (tmp_path / "log").read_text()
            time.sleep(0.02)
        busy[0].kill()
        assert driver.wait(600) == 0, (tmp_path / "log").read_text()
    finally:
        driver.kill()
    log = (tmp_path / "log").read_text()
    assert "A worker died" in log and "with 0 songs" not in log and "12 made, 0 already done, 0 failed" in log

    assert cli(*words, "--model", "TINY", "-o", tmp_path / "alone")[0] == 0
    for row in rows:
        assert_same_song(Song.load(tmp_path / "ray" / row["id"]), Song.load(tmp_path / "alone" / row["id"]))
    assert "0 made, 12 already done" in cli(*words, "--model", "TINY", "-o", tmp_path / "ray")[2]


def test_one_worker_for_each_gpu():
    nodes = [{"CPU": 8.0}, {"CPU": 16.0, "GPU": 2.0}, {"CPU": 16.0, "GPU": 1.0}]
    assert plan_workers(nodes, None, "auto") == (3, {"num_gpus": 1, "num_cpus": 0})
    assert plan_workers(nodes, 2, "cuda")[0] == 2
    assert plan_workers(nodes, 4, "cpu") == (4, {"num_gpus": 0, "num_cpus": 4})
    with pytest.raises(ValueError, match="3 GPUs"):
        plan_workers(nodes, 4, "auto")
    with pytest.raises(ValueError, match="--workers N"):
        plan_workers(nodes[:1], None, "auto")


class DeathError(Exception):
    pass


def scripted_pool(monkeypatch, load):
    """For faults that would take many real workers. A call runs when it is fetched, and the song "fatal" kills."""

    def actor(args):
        held = []

        def step(rows):
            held.extend(rows)
            if any(row.request == "fatal" for row in held):
                raise DeathError
            return [Outcome(held.pop(0).number, "song", None)] if held else []

        return SimpleNamespace(
            load=SimpleNamespace(remote=lambda: lambda: load()),
            step=SimpleNamespace(remote=lambda rows: lambda: step(rows)),
        )

    ray = SimpleNamespace(
        is_initialized=lambda: True,
        nodes=lambda: [{"Alive": True, "Resources": {"GPU": 2}}],
        remote=lambda kind: SimpleNamespace(options=lambda **options: SimpleNamespace(remote=actor)),
        wait=lambda calls, timeout: (calls[:1], calls[1:]),
        get=lambda call: call(),
        kill=lambda actor: None,
        exceptions=SimpleNamespace(RayTaskError=(), RayError=DeathError),
    )
    monkeypatch.setattr(batch_ray, "require", lambda *names: ray)
    return RayPool(BatchSettings(None, Settings()), None)


@pytest.mark.parametrize("fatal", [{0}, {4, 5}, {11}])
def test_a_song_that_kills_workers_fails_alone(monkeypatch, fatal):
    rows = (SongRow(number, number + 1, "fatal" if number in fatal else "fine") for number in range(12))
    outcomes = [outcome for _, outcome in scripted_pool(monkeypatch, lambda: Ready(("same",), 3, {})).make(rows)]
    assert sorted(outcome.number for outcome in outcomes) == list(range(12))
    assert {outcome.number for outcome in outcomes if outcome.error} == fatal


def test_workers_that_cannot_serve_stop_the_run(monkeypatch):
    def die():
        raise DeathError

    with pytest.raises(OSError, match="die as they start"):
        scripted_pool(monkeypatch, die)
    weights = iter("ab")
    with pytest.raises(ValueError, match="different weights"):
        list(scripted_pool(monkeypatch, lambda: Ready((next(weights),), 3, {})).make(iter([SongRow(0, 1, "fine")])))
