import weakref
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import LYRICS, QUICK, QUICK_FLAGS, STYLE, assert_refused, assert_same_song
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from yue2_hf import Song
from yue2_hf.engine import attention as attention_yue2
from yue2_hf.engine.backends import can_capture
from yue2_hf.engine.int8 import Yue2Int8Linear
from yue2_hf.engine.token_check import first_layers
from yue2_hf.loaders.memory import GIB, SongSize, plan_memory
from yue2_hf.loaders.pretrained import pick_dtype


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors made inside it, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.now, self.peak = set(), 0, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = {one.untyped_storage().data_ptr() for one in tree_leaves((args, kwargs)) if torch.is_tensor(one)}
        for storage in (one.untyped_storage() for one in tree_leaves(result) if torch.is_tensor(one)):
            if storage.data_ptr() not in given and storage.data_ptr() not in self.live:
                self.live.add(storage.data_ptr())
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, storage.data_ptr(), storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def free(self, address, size):
        self.live.discard(address)
        self.now -= size


def peak_of(work):
    with Allocations() as counted:
        work()
    return counted.peak


@pytest.fixture
def offloaded(load, monkeypatch):
    """Offloaded from the CPU to copies on the CPU. A product with a weight that was not brought over fails."""
    pipe, linear = load(), F.linear
    pipe.enable_model_cpu_offload(device="cpu")
    resting = {weight.data_ptr(): name for name, weight in pipe.model.named_parameters()}

    def checked(inputs, weight, bias=None):
        assert weight.data_ptr() not in resting, resting[weight.data_ptr()]
        return linear(inputs, weight, bias)

    monkeypatch.setattr(F, "linear", checked)
    return pipe


def test_offload_gives_the_same_song_with_one_part_in_place(pipe, offloaded, tuned):
    pipe.tuned = offloaded.tuned = tuned
    offload, placed = offloaded.model.stage_offload, {}
    names = {weight: name for part in (offloaded.model, offloaded.vae) for name, weight in part.named_parameters()}

    def note(stage):
        placed[stage] = {names[weight] for weight in offload.originals}

    callbacks = {"callback_on_tokens": lambda *_: note("tokens"), "callback_on_step_end": lambda *_: note("acoustic")}
    offloaded.vae.decoder.register_forward_hook(lambda *_: note("vae"))
    asked = {"seed": 1, "guidance_scale": 1.5, **QUICK}
    song = offloaded(STYLE, LYRICS, **asked, **callbacks).songs[0]
    assert_same_song(song, pipe(STYLE, LYRICS, **asked).songs[0])
    assert set(song.execution.values()) == {"tuned" if tuned else "plain"} and not offload.originals

    layers = {name for name in names.values() if name.startswith("model.layers")}
    tables = set() if tuned else {"model.embed_tokens.weight", "lm_head.weight"}
    assert placed["tokens"] == {name for name in layers if ".nar_" not in name} | {"model.norm.weight"} | tables
    assert placed["acoustic"] & layers == {name for name in layers if ".nar_" in name}
    assert placed["vae"] == {name for name, _ in offloaded.vae.named_parameters()}


def test_offloads_own_hooks_never_cost_a_song_its_graphs(offloaded, monkeypatch):
    bare = []
    monkeypatch.setattr(
        "yue2_hf.engine.token_engine.token_backends",
        lambda model: bare.append(all(map(can_capture, model.modules()))) or ["tuned"],
    )
    offloaded([STYLE, "jazz"], LYRICS, output_type="latent", **QUICK)
    assert bare == [True] * 2


def test_a_song_that_ran_out_of_memory_leaves_none_held(pipe, monkeypatch):
    prefixes, velocity = [], pipe.model.velocity

    def fails_once(state, time, prefix):
        prefixes.append(weakref.ref(prefix))
        if len(prefixes) == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return velocity(state, time, prefix)

    monkeypatch.setattr(pipe.model, "velocity", fails_once)
    out = pipe([STYLE, "jazz"], LYRICS, seed=1, **QUICK)
    assert [bool(error) for error in out.errors] == [True, False] and prefixes[0]() is None


def test_sequential_offload(pipe, load):
    offloaded = load()
    offloaded.enable_sequential_cpu_offload(device="cpu")
    assert offloaded.model.lm_head.weight.is_meta and offloaded._recognizer_device.type == "cpu"
    assert_same_song(*(one(STYLE, LYRICS, seed=1, **QUICK).songs[0] for one in (offloaded, pipe)))


def test_int8(pipe, load, tmp_path):
    linear = pipe.model.model.layers[0].mlp.up_proj
    restored = Yue2Int8Linear(linear)(torch.eye(64)).T
    assert ((restored - linear.weight).abs() <= linear.weight.abs().amax(1, keepdim=True) / 254 + 1e-7).all()
    song, small = pipe(STYLE, LYRICS, seed=1, **QUICK).songs[0], load()
    small.enable_int8(token=False)
    same_tokens = small(Song(song.request)).songs[0]
    assert same_tokens.codes.tolist() == song.codes.tolist() and same_tokens.weights["model"]["int8"] == ["acoustic"]
    assert 0 < abs(same_tokens.latents - song.latents).mean() < 0.02
    small.enable_int8()
    assert set(small(Song(song.request)).songs[0].execution.values()) == {"tuned"}
    assert all(weight.dtype == torch.int8 for weight in small.model.model.layers.parameters() if weight.ndim == 2)
    with pytest.raises(ValueError, match="8-bit weights cannot be saved"):
        small.save_pretrained(tmp_path)


@pytest.mark.parametrize("attention", ["sdpa", "eager", "no fused kernel"])
def test_no_stage_grows_with_the_square_of_the_song(load, tuned, attention, monkeypatch):
    """At ten times a clip, and at twice that: a score matrix would make the second step cost four times the first."""
    pipe = load(attn_implementation="eager" if attention == "eager" else "sdpa")
    pipe.model = first_layers(pipe.model, 1)
    monkeypatch.setattr(attention_yue2, "BLOCKWISE_DEVICES", ("cpu",) * (attention == "no fused kernel"))
    pipe.tuned, pipe.vae.config.decode_core_frames = tuned, 64
    clip = pipe(STYLE, LYRICS, seed=1, **QUICK | {"num_inference_steps": 1}).songs[0]

    def peaks(scale):
        plan = pipe.plan(
            STYLE, "la " * 128 * scale, cot="off", guidance_scale=1, seed=1, semantic_sampling={"max_tokens": 2}
        )
        song = replace(plan, request=clip.request, codes=clip.codes[:10].repeat(5 * scale))
        song = replace(song, latents=clip.latents[:10].repeat(5 * scale, axis=0))
        stages = [lambda: pipe.generate_codes(plan), lambda: pipe.synthesize(song)]
        return torch.tensor([peak_of(stage) for stage in stages + [lambda: pipe.decode(song)] * (attention == "sdpa")])

    assert (peaks(20) < 2.2 * peaks(10)).all()


@pytest.mark.parametrize(
    ("gib", "itemsize", "int8", "expected"),
    [
        (78, 2, 0, ("none", 512)),
        (15, 4, 0, ("model", 512)),
        (11, 2, 0, ("none", 512)),
        (10.5, 2, 0, ("model", 512)),
        (5.3, 2, 0, ("model", 512)),
        (3.4, 2, 0, ("sequential", 512)),
        (3.4, 2, 2, ("model", 512)),
        (1.5, 2, 0, ("sequential", 128)),
    ],
)
def test_the_choice_by_free_memory(gib, itemsize, int8, expected):
    assert plan_memory(gib * GIB, itemsize, int8) == expected


@pytest.mark.parametrize(
    ("gib", "song", "expected"),
    [
        (10.5, SongSize(guided=False), ("none", 512)),
        (10.5, SongSize(guided=True), ("model", 512)),
        (8.1, SongSize(300, 500, 750, 650, guided=False), ("none", 128)),
        (4.6, SongSize(guided=False), ("model", 512)),
        (4.6, SongSize(600, 4096, 9000, 7800, guided=False), ("sequential", 512)),
    ],
)
def test_the_choice_follows_the_request(gib, song, expected):
    assert plan_memory(gib * GIB, 2, 0, songs=[song]) == expected


def test_a_device_without_bfloat16_gets_float32_or_a_refusal(monkeypatch):
    ones = torch.ones

    def no_bfloat16(*size, dtype, device):
        if dtype == torch.bfloat16:
            raise TypeError("BFloat16 is not supported on MPS")
        return ones(*size, dtype=dtype)

    assert pick_dtype("cpu") == torch.bfloat16
    monkeypatch.setattr(torch, "ones", no_bfloat16)
    assert pick_dtype("mps") == torch.float32
    with pytest.raises(ValueError, match="use --dtype float32"):
        pick_dtype("mps", "bfloat16")


def test_a_run_that_ran_out_of_memory_resumes_with_offload(cli, tmp_path, monkeypatch):
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    flags = ["generate", "--model", "TINY", "--style", STYLE, "--lyrics", LYRICS, *QUICK_FLAGS, "-o", tmp_path / "a"]
    with monkeypatch.context() as patch:
        patch.setattr("yue2_hf.Yue2ForCausalLM.velocity", fail)
        assert_refused(cli(*flags, "--int8", "both", "--offload", "model"), "--offload sequential", "--resume")
    assert cli(*flags, "--resume", "--offload", "sequential", "--tile-frames", "4")[0] == 0
    assert Song.load(tmp_path / "a").weights["model"]["int8"] == ["token", "acoustic"]
