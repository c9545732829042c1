"""The page of `doctor --report`: every backend of this device against the plain one, timed and compared."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ...common.backends import YUE2_BACKEND
from ...common.errors import logger
from ...common.local_paths import hide_paths

FAST = "fast mode"
COMMAND = [sys.executable, "-m", f"{__package__}.trials"]
# A process that has said nothing for this long is taken to hang.
PATIENCE_SECONDS = {"cuda": 180, "other": 1800}
STAGE_NAMES = {"abc": "score", "semantic": "codec tokens", "acoustic": "flow", "vae": "VAE"}


@dataclass
class Trial:
    """What became of one backend. The dicts have an entry for each stage."""

    backend: str
    cold: dict[str, dict[str, float]] = field(default_factory=dict)
    warm: dict[str, dict[str, float]] = field(default_factory=dict)
    execution: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    failure: str | None = None


def run_process(arguments: Sequence[str], patience: float) -> Iterator[Trial]:
    """Yields each trial as it begins, with no figures, and again as it ends."""
    environment = {name: value for name, value in os.environ.items() if name != YUE2_BACKEND}
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, text=True, env=environment) as process:
        assert process.stdout is not None
        watchdog = threading.Timer(patience, process.kill)
        watchdog.start()
        try:
            for line in process.stdout:
                if line.startswith('{"backend"'):  # Compilers and drivers print too.
                    watchdog.cancel()
                    watchdog = threading.Timer(patience, process.kill)
                    watchdog.start()
                    yield Trial(**json.loads(line))
        finally:
            watchdog.cancel()
            process.kill()


def run_trials(device: str, dtype: str, size: str) -> list[Trial]:
    """After a backend has crashed its process or its GPU, a new process goes on with the next one."""
    trials: dict[str, Trial] = {}
    patience = PATIENCE_SECONDS["cuda" if device.startswith("cuda") else "other"]
    while FAST not in trials:
        known = len(trials)
        for trial in run_process([device, dtype, size, *trials], patience):
            if trial.backend not in trials:
                logger.info(f"Trying {trial.backend}.")
                trial.failure = "its process crashed or hung"
            trials[trial.backend] = trial
        if len(trials) == known:
            return [
                *trials.values(),
                Trial("setting up", failure="the synthetic weights could not be made on the device"),
            ]
    return list(trials.values())


def format_rows(trial: Trial) -> Iterator[str]:
    for stage, warm in trial.warm.items():
        error = f"{trial.errors[stage]:.1e}" if stage in trial.errors else ""
        figures = (trial.cold[stage]["total_s"], warm["total_s"], warm["peak_gib"])
        cells = (trial.backend, STAGE_NAMES[stage], trial.execution[stage], *(f"{one:.2f}" for one in figures), error)
        yield f"| {' | '.join(cells)} |"


def format_report(facts: Mapping[str, str], trials: Sequence[Trial]) -> str:
    problems = [f"- **{trial.backend} failed:** {trial.failure}" for trial in trials if trial.failure]
    problems += [f"- {trial.backend}: {note}" for trial in trials for note in trial.notes]
    lines = [
        "# yue2-hf doctor",
        "",
        *(f"- {name}: {value}" for name, value in facts.items()),
        "",
        "## Problems",
        "",
        *(problems or ["None."]),
        "",
        "## Backends",
        "",
        "A short song on synthetic weights, made twice. The error is the relative root-mean-square difference from the",
        "plain backend on the same inputs. Rounding gives a few hundredths in 16 bits, and a wrong kernel about 1.",
        "",
        "| Asked for | Stage | Ran on | Cold, s | Warm, s | Peak, GiB | Error |",
        "| --- | --- | --- | --: | --: | --: | --: |",
        *(row for trial in trials for row in format_rows(trial)),
    ]
    # Error messages name files, and the page is meant to be shared.
    return hide_paths("\n".join(lines)) + "\n"
