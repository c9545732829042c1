import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parent.parent
GOLDEN = Path(__file__).parent / "golden"
CHECKPOINTS = json.loads((GOLDEN / "checkpoints.json").read_bytes())
STYLE, LYRICS = "slow folk, low voice", "[Verse]\nThe kettle hums at half past five"
SHORT = {"abc_sampling": {"max_tokens": 5}, "semantic_sampling": {"max_tokens": 12}}
QUICK = SHORT | {"num_inference_steps": 2}
QUICK_FLAGS = ["--abc-sampling", '{"max_tokens": 5}', "--semantic-sampling", '{"max_tokens": 12}', "--steps", "2"]


def cases(kind):
    """Every golden case of a kind, with its tensors under "tensors"."""
    found = []
    for path in sorted(GOLDEN.glob("*.json")):
        stored = path.with_suffix(".safetensors")
        tensors = load_file(stored) if stored.exists() else {}
        for case in json.loads(path.read_bytes()).get("cases", []):
            if case["kind"] == kind:
                own = {key.split(".")[1]: value for key, value in tensors.items() if key.split(".")[0] == case["name"]}
                marks = [pytest.mark.full] if path.stem == "full" else []
                found.append(pytest.param(case | {"tensors": own}, id=f"{path.stem}-{case['name']}", marks=marks))
    assert found, kind
    return pytest.mark.parametrize("case", found)


def assert_golden(case, **outputs):
    assert set(outputs) == set(case["atol"])
    for name, value in outputs.items():
        found, expected = torch.as_tensor(value).double(), case["tensors"][name].double()
        torch.testing.assert_close(found, expected, atol=case["atol"][name], rtol=0)


def assert_same_song(first, second, atol=1e-4):
    assert (first.abc, first.abc_ids, first.truncated) == (second.abc, second.abc_ids, second.truncated)
    assert first.codes.tolist() == second.codes.tolist()
    np.testing.assert_allclose(first.latents, second.latents, atol=atol, rtol=0)
    np.testing.assert_allclose(first.audio, second.audio, atol=atol + 2**-22, rtol=0)


def assert_refused(result, *words):
    """A command ended with one line of error that has all of `words`."""
    code, _, err = result
    lines = [line for line in err.splitlines() if line.startswith("yue2-hf: error:")]
    assert code != 0 and len(lines) == 1 and err.splitlines()[-1] == lines[0], err
    assert "Traceback" not in err and "YUE2_DEBUG" not in err
    assert all(word in lines[0] for word in words), err


def run_python(code, *arguments, cwd, **environment):
    """Run `code` in a new process with its own Hugging Face folders under `cwd`; returns what it printed."""
    homes = {"HF_HOME": str(cwd / "hf"), "HF_MODULES_CACHE": str(cwd / "hf/modules")}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | homes | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
