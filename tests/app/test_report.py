"""`doctor --report`, at a tiny size."""

import sys

import pytest
from support import ROOT, assert_refused

from yue2_hf.app.bench import report

# A 4090 without Triton whose flash kernel crashes the card.
ON_A_FAULTY_CARD = f"""
import dataclasses, sys
sys.path[:0] = [{str(ROOT / "tests/cuda")!r}]
from simulated_cuda import RTX_4090, simulate
from yue2_hf.app.bench import trials
from yue2_hf.engine import token_check
from yue2_hf.engine.cache import SlotCache
from yue2_hf.loaders.synthetic import models as synthetic
synthetic.TINY["num_hidden_layers"], token_check.LONG_PROMPT = 1, 8
with simulate(dataclasses.replace(RTX_4090, triton=False)) as card:
    SlotCache.read_flash = lambda *_: card.fault()
    trials.main([*sys.argv[1:], "tuned", "plain"])
"""


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    monkeypatch.setattr("yue2_hf.app.commands.doctor.REPORT_SIZE", "tiny")


def rows_of(page):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line.startswith("|")]
    return {(path, stage): rest for path, stage, *rest in rows[2:]}


def test_a_report_on_the_cpu(cli, tmp_path):
    target = tmp_path / "report.md"
    assert cli("doctor", "--report", target, "--device", "cpu", "--dtype", "float32")[0] == 0
    page = target.read_text()
    rows = rows_of(page)
    assert {path for path, _ in rows} == {"tuned", "plain", "fast mode"} and "## Problems\n\nNone." in page
    for stage in ("codec tokens", "flow", "VAE"):
        ran_on, *_, peak, error = rows["tuned", stage]
        assert ran_on == "tuned" and float(peak) > 0 and float(error) < 1e-4
    assert_refused(cli("doctor", "--report", target), "already exists")
    assert_refused(cli("doctor", "--report", tmp_path / "other.md", "--fast"), "--fast")


def test_the_report_goes_on_after_a_path_has_faulted_the_card(monkeypatch):
    monkeypatch.setattr(report, "COMMAND", [sys.executable, "-c", ON_A_FAULTY_CARD])
    trials = report.run_trials("cuda:0", "bfloat16", "tiny")
    page = report.format_report({}, trials)
    assert "**tuned-graph-flash failed:** cuda:0 has faulted" in page and "--backend tuned-graph" in page
    ran_on, *_, error = rows_of(page)["tuned-graph", "codec tokens"]
    assert ran_on == "tuned-graph" and float(error) < 0.05


@pytest.mark.parametrize("end", ["import os; os._exit(9)", "import time; time.sleep(600)"])
def test_a_process_that_dies_or_hangs_costs_only_its_path(monkeypatch, end):
    script = f"""
import json, sys
path = "fast mode" if "first" in sys.argv else "first"
print("noise", json.dumps({{"backend": path}}), sep="\\n", flush=True)
if path == "first":
    {end}
print(json.dumps({{"backend": path, "notes": ["it ran"]}}))
"""
    monkeypatch.setattr(report, "COMMAND", [sys.executable, "-c", script])
    monkeypatch.setitem(report.PATIENCE_SECONDS, "cuda", 3)
    first, second = report.run_trials("cuda:0", "bfloat16", "tiny")
    assert (first.failure, second.failure, second.notes) == ("its process crashed or hung", None, ["it ran"])
