import copy
import ctypes
import functools
import gc
import os
import platform
import re
import shutil
import tempfile
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

# Before transformers is imported: remote code is copied into this folder.
os.environ["HF_MODULES_CACHE"] = tempfile.mkdtemp(prefix="yue2-modules-")
# The index of local weights, which is the user's own.
os.environ["HF_ASSETS_CACHE"] = tempfile.mkdtemp(prefix="yue2-assets-")
# And before Triton is, which decides then.
os.environ.setdefault("TRITON_INTERPRET", "0" if shutil.which("nvidia-smi") else "1")

import pytest
import torch
from checkpoints import make_checkpoint
from filelock import FileLock
from support import CHECKPOINTS
from transcriber_support import SINGLE, write_transcriber

from yue2_hf import FlowMatchMidpointScheduler, Yue2ForCausalLM, Yue2Pipeline, Yue2Tokenizer, Yue2Vae
from yue2_hf.app.bench.workloads import WORKLOADS, Workload
from yue2_hf.engine.cuda import decode
from yue2_hf.loaders import pretrained
from yue2_hf.modeling.checkpoint import get_place, remember_place
from yue2_hf.transcriber.modeling_sheetsage2 import SheetSage2ForConditionalGeneration

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

# transformers compiles a pattern for each tensor that it loads, and the two models have more than re remembers.
re._MAXCACHE = 4096
# Building a vocabulary or a model makes many objects, and the collector would run after every 700.
gc.set_threshold(50_000)


def pytest_collection_finish():
    """Spares each garbage collection a walk through all of the imported libraries."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()


def pytest_runtest_setup(item):
    """A full-size model does not fit beside the last test's, whose freed memory glibc would keep."""
    if item.get_closest_marker("full"):
        gc.collect()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)


@pytest.fixture(scope="session")
def vocabulary():
    return Path(metadata.distribution("dashscope").locate_file("dashscope/resources/qwen.tiktoken"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, vocabulary):
    """name -> the folder with YuE2-3B and YuE2-Vae, made once for all workers."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def folder(name="tiny"):
        if name == "full" and "YUE2_FULL_CHECKPOINT" in os.environ:
            return Path(os.environ["YUE2_FULL_CHECKPOINT"])
        with FileLock(base / f"{name}.lock"):
            if not (base / name).exists():
                make_checkpoint(base / name, **CHECKPOINTS[name]["arguments"], tiktoken=vocabulary)
        return base / name

    return folder


@pytest.fixture
def release(checkpoint, tmp_path):
    """A copy of the tiny release to damage, with the code files that must never run."""
    folder = shutil.copytree(checkpoint(), tmp_path / "release")
    (folder / "YuE2-3B/custom_generate").mkdir()
    for name in ("YuE2-3B/modeling_yue2.py", "YuE2-3B/custom_generate/generate.py", "YuE2-Vae/modeling_vae.py"):
        (folder / name).write_text("raise SystemExit('the checkpoint ran its own code')")
    return folder


@pytest.fixture(scope="session")
def tokenizer(checkpoint):
    return Yue2Tokenizer.from_pretrained(checkpoint() / "YuE2-3B")


@pytest.fixture(scope="session")
def load(checkpoint, tokenizer):
    """A new pipeline each time, so that a test may change it."""

    def loaded(kind, folder, **options):
        return kind.from_pretrained(folder, **options)

    original = functools.cache(loaded)

    def copied(kind, folder, **options):
        """A copy takes a sixth of the time of loading."""
        part = copy.deepcopy(first := original(kind, folder, **options))
        remember_place(part, get_place(first))
        return part

    def pipeline(name="tiny", dtype="float32", **options):
        part = loaded if name == "full" or options else copied
        model = part(Yue2ForCausalLM, checkpoint(name) / "YuE2-3B", dtype=dtype, **options)
        vae = part(Yue2Vae, checkpoint(name) / "YuE2-Vae")
        pipe = Yue2Pipeline(model=model, tokenizer=tokenizer, scheduler=FlowMatchMidpointScheduler(), vae=vae)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    return pipeline


@pytest.fixture
def pipe(load):
    return load()


@pytest.fixture
def model(pipe):
    return pipe.model


@pytest.fixture(params=[True, False], ids=["tuned", "plain"])
def tuned(request):
    return request.param


@pytest.fixture
def cli(capsys, checkpoint, tokenizer, monkeypatch):
    """Runs `yue2-hf` in this process: (exit code, stdout, stderr). TINY stands for the tiny checkpoint."""
    from yue2_hf.app.cli import main

    tiny, real = str(checkpoint() / "YuE2-3B"), Yue2Tokenizer.from_pretrained
    # Building the vocabulary takes longer than a tiny song.
    monkeypatch.setattr(Yue2Tokenizer, "from_pretrained", lambda at, **kw: tokenizer if at == tiny else real(at, **kw))

    def run(*words):
        capsys.readouterr()
        try:
            code = main([str(checkpoint() if word == "TINY" else word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def large_blocks(monkeypatch):
    """Triton's interpreter takes milliseconds for each program, and the head alone usually has thousands."""
    tiles = dict.fromkeys(decode.TILES, decode.Tile(128, 2, 32, 1)) | {"head": decode.Tile(16384, 1, 64, 1)}
    sizes = {"decode.TILES": tiles, "decode.INT8_TILES": tiles, "decode.KEY_BLOCK": 256, "decode.SPLIT": 512}
    sizes |= {"sampler.GROUP_BLOCK": 256, "layers.PROGRAM_VALUES": 2**16, "vae.ROWS": 32, "vae.SAMPLES": 2048}
    for name, size in sizes.items():
        monkeypatch.setattr(f"yue2_hf.engine.cuda.{name}", size)


@pytest.fixture(scope="session", autouse=True)
def no_overflow_checks():
    """Triton's interpreter computes an overflow check for each integer sum, and outside its debug mode drops it."""
    if find_spec("triton") is not None:
        from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

        interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)


@pytest.fixture(scope="session", autouse=True)
def loop_bounds_for_new_numpy():
    """Triton 3.6's interpreter reads a loop's bound with int() of an array, which numpy 2.5 refuses."""
    if find_spec("triton") is not None and metadata.version("triton").startswith("3.6."):
        from triton.runtime import interpreter

        def patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
            patch(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

        interpreter._patch_lang_tensor = patch_tensor


@pytest.fixture(scope="session", autouse=True)
def one_synthetic_tokenizer():
    """Building it takes longer than a tiny song."""
    with mock.patch.object(pretrained, "synthetic_tokenizer", functools.cache(pretrained.synthetic_tokenizer)):
        yield


@pytest.fixture
def short_clip(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "clip", Workload(prompt=32, score=6, codes=10, steps=1))


@pytest.fixture
def short_steered_scores(monkeypatch):
    """Synthetic weights fill whatever cap they get, and steering raises a low one."""
    monkeypatch.setattr("yue2_hf.workflows.steering.LEAST_TOKENS", 300)


@pytest.fixture(scope="session")
def transcriber_files(tmp_path_factory):
    return write_transcriber(tmp_path_factory.mktemp("transcriber"))


@pytest.fixture(scope="session")
def transcriber(transcriber_files):
    return SheetSage2ForConditionalGeneration.from_pretrained(transcriber_files / SINGLE)
