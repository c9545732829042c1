import re
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from support import ROOT

SCORE = (ROOT / "examples/score.abc").read_text()
SMALL = {"abc_sampling": {"max_tokens": 10}, "semantic_sampling": {"max_tokens": 40}, "num_inference_steps": 2}
# A flag, a call, a keyword argument or a method.
CODE = re.compile(r"--[a-z]|\w\(\)|\b\w+_\w+\(|[a-z]=|\b(Score|pipe|yue2_hf)\.[a-z]|_sampling max_tokens|`")
MARKUP = '<img src=x onerror="document.title=1"> **b** ${1+1} {{value}} ../up'


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def flow_held(studio):
    """A render waits in its flow until the block ends."""
    held, velocity = SimpleNamespace(reached=threading.Event(), freed=threading.Event()), studio.pipe.model.velocity

    def waiting(*arguments, **options):
        held.reached.set()
        held.freed.wait(600)
        return velocity(*arguments, **options)

    with patch.object(studio.pipe.model, "velocity", waiting):
        try:
            yield held
        finally:
            held.freed.set()
