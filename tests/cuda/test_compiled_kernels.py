import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
# For each compute capability, the most shared memory that a block may have, in KiB.
SHARED = {80: 163, 89: 99, 90: 227, 120: 99}


def test_every_kernel_compiles_for_each_card_without_a_spill(tmp_path):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *map(str, SHARED)]
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    binaries = list(map(json.loads, subprocess.check_output(command, env=environment, text=True).splitlines()))
    for capability, most in SHARED.items():
        ours = [binary for binary in binaries if binary["capability"] == capability]
        assert len({binary["kernel"] for binary in ours}) == 12
        assert not [binary for binary in ours if binary["spilled"] or binary["shared"] > most * 1024]
