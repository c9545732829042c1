"""The Numba kernels. The tiny checkpoint's heads are too narrow for them, so these tests have a model of their own."""

import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support import LYRICS, QUICK, STYLE

from yue2_hf import FlowMatchMidpointScheduler, Yue2Pipeline
from yue2_hf.engine import backends, pages
from yue2_hf.engine.batch_state import Hooks
from yue2_hf.engine.cache import key_spread, quantize_heads
from yue2_hf.engine.cpu import (
    cache_kernels,
    decode_kernels,
    integer_kernels,
    layers,
    matmul,
    packed_kernels,
    packing,
    product_kernels,
    support,
)
from yue2_hf.engine.cpu.decode import LayerWeights, NumbaStep
from yue2_hf.engine.cpu.launch import NO_SCALE, as_array, torch_threads, zeros
from yue2_hf.engine.drafting import Guesser
from yue2_hf.engine.int8 import Yue2Int8Linear
from yue2_hf.engine.model_runner import ModelRunner
from yue2_hf.engine.token_check import check_batch, sample_sequence
from yue2_hf.loaders.synthetic.models import synthetic_model, synthetic_vae
from yue2_hf.protocol_yue2 import MUSIC
from yue2_hf.workflows.editing import continuation_fits

NUMBA = "tuned-numba"


@pytest.fixture
def pipe(tokenizer, monkeypatch):
    monkeypatch.setattr(support, "is_x86", lambda: True)
    for module in (support, matmul):
        monkeypatch.setattr(module, "has_bfloat16_units", lambda: False)
    model = synthetic_model(head_dim=64, intermediate_size=192, num_hidden_layers=2, max_latent_frames=64)
    pipe = Yue2Pipeline(model, tokenizer, FlowMatchMidpointScheduler(), synthetic_vae())
    pipe.set_progress_bar_config(disable=True)
    return pipe


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def stored(weight, int8):
    """(weight, scale), and the same weight in float64."""
    if not int8:
        return (weight, None), weight.double()
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    layer = Yue2Int8Linear(linear)
    return (layer.levels, layer.scale), layer.levels.double() * layer.scale.double()[:, None]


def project(inputs, weight, scale=None):
    outputs = zeros(len(inputs), len(weight))
    with torch_threads():
        scale = NO_SCALE if scale is None else as_array(scale)
        product_kernels.project(as_array(inputs.float()), as_array(weight), scale, outputs)
    return torch.from_numpy(outputs)


@pytest.mark.parametrize(("product", "int8"), [(project, False), (layers.linear, False), (layers.linear, True)])
@pytest.mark.parametrize(("rows", "width", "height"), [(1, 64, 3), (8, 320, 203), (530, 64, 7)])
def test_products_round_as_the_modules_do(product, int8, rows, width, height, two_threads):
    inputs, (weight, exact) = normal(rows, width), stored(normal(height, width, seed=1), int8)
    found = product(inputs, *weight)
    assert torch.equal(found, found.bfloat16().to(found))
    # Once after the sum, and in 8 bits once more after the scale.
    roundings = 2 if int8 else 1
    torch.testing.assert_close(found.double(), inputs.double() @ exact.T, rtol=roundings * 2**-8, atol=1e-4)


@pytest.mark.parametrize(("rows", "width", "height"), [(1, 64, 3), (8, 320, 203), (530, 64, 7)])
def test_an_8_bit_step_rounds_as_the_modules_do_but_for_its_smallest_inputs(rows, width, height, two_threads):
    inputs, (weight, exact) = normal(rows, width), stored(normal(height, width, seed=1), int8=True)
    is_small = inputs.abs() < inputs.abs().amax(1, keepdim=True) / 128
    found = project(large := inputs.masked_fill(is_small, 0), *weight)
    assert torch.equal(found, found.bfloat16().to(found))
    torch.testing.assert_close(found.double(), large.double() @ exact.T, rtol=2 * 2**-8, atol=1e-4)


@pytest.mark.parametrize("width", [64, 2048, 6144])
def test_an_8_bit_step_moves_an_input_by_little_of_its_rows_largest(width):
    inputs = normal(5, width) * torch.tensor([1, 1e-20, 1e20, 0, 1]).bfloat16()[:, None]
    inputs[-1, 7] = -3000
    found = project(inputs, torch.eye(width, dtype=torch.int8), torch.ones(width).bfloat16())
    assert ((found - inputs).abs() <= 2**-14 * inputs.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("width", [2048, 4096, 6144, 8192, 16384])
def test_the_largest_sums_of_an_8_bit_step_do_not_overflow(width):
    inputs, levels = torch.full((1, width), 255.0), torch.tensor([[127], [-127]], dtype=torch.int8).repeat(1, width)
    assert torch.equal(project(inputs, levels, torch.ones(2).bfloat16()), (inputs @ levels.float().T).bfloat16())


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_an_8_bit_step_hides_no_input_that_is_not_finite(value):
    inputs, (weight, _) = normal(4, 320), stored(normal(9, 320, seed=1), int8=True)
    inputs[2, 3] = value
    assert torch.equal(project(inputs, *weight).isfinite(), (torch.arange(4) != 2)[:, None].expand(4, 9))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("rows", "width", "height"), [(1, 64, 3), (8, 320, 203), (530, 576, 7)])
def test_products_in_integers_err_by_half_a_step_of_each_runs_scale(int8, rows, width, height, two_threads):
    inputs, (weight, exact) = normal(rows, width), stored(normal(height, width, seed=1), int8)
    inputs[0, 0], inputs[-1, 256:] = 1000, 0

    def half_steps(matrix):
        return torch.cat([run.abs().amax(1, keepdim=True).expand_as(run) for run in matrix.split(256, 1)], 1) / 2047 / 2

    wide, found = inputs.double(), layers.linear(inputs, *weight, in_integers=True).double()
    most = half_steps(wide) @ exact.abs().T + (wide.abs() + half_steps(wide)) @ half_steps(exact).T
    assert ((found - wide @ exact.T).abs() <= most + 2**-7 * found.abs()).all()
    assert (found - wide @ exact.T)[1:].norm() <= 2**-8 * found[1:].norm()


def test_the_largest_integer_sums_do_not_overflow():
    ones = torch.ones(1, 1024).bfloat16()
    assert layers.linear(ones, torch.cat([ones, -ones]), in_integers=True).tolist() == [[1024, -1024]]


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_integers_hide_no_value_that_is_not_finite(value):
    inputs, weight = normal(20, 320), normal(9, 320, seed=1)
    inputs[17, 3] = weight[4, 300] = value
    expected = (torch.arange(20) == 17)[:, None] | (torch.arange(9) == 4)
    assert torch.equal(~layers.linear(inputs, weight, in_integers=True).isfinite(), expected)


@torch.no_grad()
def test_only_a_model_with_8_bit_weights_multiplies_in_integers(pipe, monkeypatch):
    def velocity():
        prefix = pipe.model.acoustic_prefix([1, 2, 3], 5)
        calls.clear()
        return pipe.model.velocity(normal(5, 64), 0.0, prefix), prefix.backend, bool(calls)

    calls, multiply = [], integer_kernels.multiply
    monkeypatch.setattr(integer_kernels, "multiply", lambda *args: calls.append(1) or multiply(*args))
    exact, *before = velocity()
    pipe.enable_int8(acoustic=False)
    found, *after = velocity()
    assert (before, after) == ([NUMBA, False], [NUMBA, True]) and (found - exact).norm() < 0.02 * exact.norm()


def project_packed(inputs, packed, height):
    outputs = zeros(len(inputs) + 1, height)
    with torch_threads():
        packed_kernels.project(as_array(inputs.float()), *packed, outputs[:-1])
    assert not outputs[-1].any()
    return torch.from_numpy(outputs[:-1])


@pytest.mark.parametrize("seed", range(12))
def test_a_packed_weight_gives_the_same_bits(seed, two_threads):
    rows, width, height = seed % 3 + 1, 64 * (seed % 5 + 4), 40 + seed
    weight = (normal(height, width, seed=seed) * (8 * normal(height, 1, seed=seed)).exp2()).bfloat16()
    weight[seed, seed], weight[-1, -1], weight[0, 0] = 0, 1e-30, -0.0
    packed, inputs = packed_kernels.pack(weight), normal(rows, width)
    assert len(packed.outliers) >= 2 and packed.words.nbytes == 0.75 * -(-height // 4) * 4 * width * 2
    assert torch.equal(project_packed(inputs, packed, height), project(inputs, weight))


def test_every_bfloat16_comes_back_from_packing(monkeypatch):
    monkeypatch.setattr(packed_kernels, "MOST_OUTLIERS", 1)
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.isfinite()].view(-1, 64)
    # In order, shifted so that each value is also in the row that is split up, and with all sizes in one row.
    for weight in (values, values.roll(1, 0), values.roll(2, 0), values.roll(3, 0), values.view(64, -1).T.contiguous()):
        packed = packed_kernels.pack(weight)
        found = torch.cat([project_packed(rows, packed, len(weight)) for rows in torch.eye(64).split(3)])
        assert torch.equal(found.T, weight.float())
    assert len(packed.outliers) and not len(packed_kernels.pack(values).outliers)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_broken_weight_stays_broken_when_packed(value):
    weight = normal(64, 64)
    weight[7, 9] = value
    found = project_packed(torch.ones(1, 64), packed_kernels.pack(weight), 64)
    assert found.isfinite().logical_not().nonzero().tolist() == [[0, 7]]


def test_a_pruned_weight_is_not_packed():
    assert packed_kernels.pack(normal(16, 64) * (normal(16, 64, seed=1) > -1)) is None


@pytest.fixture
def mapped_pipe(pipe, tmp_path, monkeypatch):
    """With its weights in a file, and packing from the third step on."""
    if not pages.PAGE_MAP.exists():
        pytest.skip("only Linux says where a page is")
    save_file(pipe.model.state_dict(), tmp_path / "weights.safetensors")
    pipe.model.load_state_dict(load_file(tmp_path / "weights.safetensors"), assign=True)
    monkeypatch.setattr(packing, "MOST_ROWS", 3)
    monkeypatch.setattr(packing, "STEPS_BEFORE_PACKING", 2)
    return pipe


def start_runner(model, sequences=1):
    runner = ModelRunner(model, sequences, NUMBA)
    for seed in range(sequences):
        runner.add(
            replace(sample_sequence(MUSIC, 5, seed), sampling=replace(MUSIC.defaults, min_tokens=50, max_tokens=50))
        )
    return runner


def count_copies(runner, steps=0):
    for _ in range(steps):
        runner.step(Hooks())
    return sum(copy is not None for copy in runner.numba_step.packed.copies.values())


def test_packing_leaves_a_song_as_it_is(mapped_pipe, monkeypatch):
    caps = {"min_tokens": 9, "max_tokens": 9}
    options, rows = QUICK | {"seed": 1, "guidance_scale": 1.5, "abc_sampling": caps, "semantic_sampling": caps}, set()
    project = packed_kernels.project
    monkeypatch.setattr(packed_kernels, "project", lambda *args: rows.add(len(args[0])) or project(*args))
    packed = mapped_pipe(STYLE, LYRICS, **options).songs[0]
    assert rows == {2, 3}  # Guided music, and a drafted score.
    monkeypatch.setattr(packing, "STEPS_BEFORE_PACKING", 100)
    plain = mapped_pipe(STYLE, LYRICS, **options).songs[0]
    assert (
        packed.abc_ids == plain.abc_ids and (packed.codes == plain.codes).all() and (packed.audio == plain.audio).all()
    )


@torch.no_grad()
def test_copies_stand_in_for_mapped_weights_until_a_prefill(mapped_pipe, monkeypatch):
    released, model = [], mapped_pipe.model
    monkeypatch.setattr(packing, "release", released.append)
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)  # Now it exists only in memory, and a copy would add to that.
    runner = start_runner(model)
    assert count_copies(runner, steps=2) == 0
    copies = count_copies(runner, steps=1)
    assert copies == len(released) == len(runner.numba_step.packed.copies) - 1 == 2 * 7

    model.acoustic_prefix([1, 2, 3], 1)
    assert [count_copies(runner, steps) for steps in (0, 2, 1)] == [0, 0, copies]
    del runner
    assert id(model.model) not in packing._of_body


@torch.no_grad()
def test_a_large_batch_is_not_packed(mapped_pipe):
    small = start_runner(mapped_pipe.model)
    assert count_copies(small, steps=3)
    small.numba_step.packed.count_step(packing.MOST_ROWS + 1)
    assert count_copies(small) == 0
    assert count_copies(start_runner(mapped_pipe.model, packing.MOST_ROWS + 1), steps=4) == 0


@torch.no_grad()
def test_the_step_and_the_prefill_put_the_same_8_bits_in_the_cache():
    heads, gain = normal(2, 3, 1, 64) * 5, normal(64, seed=1).exp()
    levels, largest = quantize_heads(heads, gain)
    cache, scales, added = torch.zeros(2, 2, 64, 3, 64, dtype=torch.int8), torch.zeros(2, 2, 3, 64), heads.float()
    cache_kernels.divide_keys(zeros(1, 64), as_array(added[0].view(1, -1)), as_array(key_spread(gain)))
    cache_kernels.append(*map(as_array, (added.view(2, 1, -1), cache, scales, torch.tensor([1]), torch.tensor([7]))))
    assert torch.equal(cache[:, 1, 7], levels[:, :, 0].to(torch.int8)) and torch.equal(scales[:, 1, :, 7:8], largest)
    assert cache.count_nonzero() == levels.count_nonzero()


@torch.no_grad()
def test_the_8_bit_cache_stays_near_the_whole_one_under_uneven_gains(pipe, monkeypatch):
    for layer in pipe.model.model.layers:
        layer.self_attn.k_norm.weight[[3, 40]] *= 50
        layer.self_attn.q_norm.weight[[3, 35, 8, 40]] /= 50
    pipe.enable_int8(acoustic=False)

    def logits():
        runner = ModelRunner(pipe.model, 1, NUMBA)
        return check_batch(runner, [sample_sequence(MUSIC, 150, 0)])[0, 0].float(), runner.cache.layers[0].dtype

    found, dtype = logits()
    monkeypatch.setattr("yue2_hf.engine.model_runner.cache_dtype", lambda *_: torch.bfloat16)
    whole, _ = logits()
    assert dtype == torch.int8 and 0 < (found - whole).norm() < 0.02 * whole.norm()


@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (17, 96), (300, 203)])
def test_attention_over_many_rows_rounds_once(rows, keys, two_threads):
    query, key, value = normal(1, 3, rows, 64) * 4, normal(1, 3, keys, 64, seed=1), normal(1, 3, keys, 64, seed=2)
    exact = F.scaled_dot_product_attention(query.double(), key.double(), value.double())
    torch.testing.assert_close(layers.attention(query, key, value).double(), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("rows", "keys"), [(1, 1), (17, 128), (400, 331)])
def test_attention_in_pairs_also_rounds_its_weights(rows, keys, two_threads):
    query, key, value = normal(1, 3, rows, 64) * 4, normal(1, 3, keys, 64, seed=1), normal(1, 3, keys, 64, seed=2)
    weights = (query.double() @ key.double().mT / 8).softmax(-1)
    exact, found = weights @ value.double(), layers.attend_in_pairs(query, key, value).double()
    assert ((found - exact).abs() <= 2**-8 * (exact.abs() + weights @ value.double().abs())).all()
    assert (found - exact).norm() <= 1.1 * (F.scaled_dot_product_attention(query, key, value) - exact).norm()


@pytest.mark.parametrize(("has_amx", "expected"), [(False, NUMBA), (True, "tuned")])
@torch.no_grad()
def test_bfloat16_units_leave_the_products_to_torch(pipe, monkeypatch, has_amx, expected):
    for module in (support, matmul):
        monkeypatch.setattr(module, "has_bfloat16_units", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    monkeypatch.setattr(layers, "linear", None)
    monkeypatch.setattr(layers, "attention", None)
    prefixes = [pipe.model.acoustic_prefix([1, 2, 3], 5, tuned) for tuned in (True, False)]
    found, plain = (pipe.model.velocity(normal(5, 64), 0.0, prefix) for prefix in prefixes)
    assert prefixes[0].backend == expected and (found - plain).norm() < 0.02 * plain.norm()


def test_the_gate_is_torchs_for_every_bfloat16():
    gate = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    found = gate.float()
    decode_kernels.apply_gate(as_array(found[None]), as_array(torch.ones_like(found)[None]))
    usual = (gate > -80) & gate.isfinite()  # Below that, the result is under 1e-32.
    assert torch.equal(found[usual], F.silu(gate)[usual].float()) and found[gate.isnan()].isnan().all()


def test_the_norm_rounds_its_root_first(pipe):
    norm, hidden, found = pipe.model.model.norm, normal(50, 64), zeros(50, 64)
    decode_kernels.normalize(as_array(hidden.float()), as_array(norm.weight), norm.eps, found)
    assert torch.equal(torch.from_numpy(found), norm(hidden).float())


@pytest.mark.parametrize("int8", [False, True])
@torch.no_grad()
def test_logits_ignore_the_batch_and_the_threads(pipe, int8, two_threads):
    pipe.enable_int8(token=int8, acoustic=False)
    lengths = (5, 63, 62, 200, 1)  # On both sides of a block of keys.

    def logits(seeds):  # check_batch also compares them with the modules' logits.
        jobs = [sample_sequence(MUSIC, lengths[seed], seed) for seed in seeds]
        return check_batch(ModelRunner(pipe.model, len(jobs), NUMBA), jobs)

    together = logits(range(5))
    torch.set_num_threads(1)
    assert torch.equal(torch.cat([logits([3]), logits([1, 2]), logits([4])]), together[[3, 1, 2, 4]])


@torch.no_grad()
def test_the_step_follows_a_cache_that_grows(pipe):
    runner = ModelRunner(pipe.model, 1, NUMBA)
    for length in (3, 70):
        check_batch(runner, [sample_sequence(MUSIC, length, 0)])
    assert runner.cache.capacity == 128


def test_a_song_runs_on_the_kernels_without_a_copy_of_the_weights(pipe, two_threads):
    places = [weight.data_ptr() for weight in pipe.model.parameters()]
    song = pipe(STYLE, LYRICS, seed=1, guidance_scale=1.5, **QUICK).songs[0]
    assert song.execution == {"abc": NUMBA, "semantic": NUMBA, "acoustic": NUMBA, "vae": "tuned"}
    assert places == [weight.data_ptr() for weight in pipe.model.parameters()] and torch.get_num_threads() == 2
    assert LayerWeights.of(pipe.model.model.layers[0]).up.stored.ctypes.data in places

    pipe.model.set_backend("tuned")
    again = pipe.synthesize(song)
    assert again.execution["acoustic"] == "tuned"
    assert 0 < abs(again.latents - song.latents).mean() < 0.02 * abs(song.latents).mean()


def test_a_retake_scores_its_ends_on_the_kernels(pipe):
    ids = [MUSIC.tokens.start + code for code in range(12)]
    found, expected = (
        continuation_fits(pipe.model, [1], ids, range(9, 12), ids[:4], path) for path in (NUMBA, "plain")
    )
    assert found == pytest.approx(expected, rel=0.01)


def test_drafting_takes_fewer_passes_to_the_same_score(pipe, monkeypatch):
    options = {"seed": 3, "abc_sampling": {"min_tokens": 12, "max_tokens": 12}}
    pipe.draft = False
    expected, passes, run_layers = pipe.plan(STYLE, LYRICS, **options).abc_ids, [], NumbaStep.run_layers

    class WrongOnce(Guesser):
        def guess(self, tokens):
            return [token + (at == 4) for at, token in enumerate(expected)][len(tokens) :]

    monkeypatch.setattr(NumbaStep, "run_layers", lambda *args: passes.append(len(args[1])) or run_layers(*args))
    pipe.draft = WrongOnce
    assert pipe.plan(STYLE, LYRICS, **options).abc_ids == expected and passes == [3] * 5


def test_without_numba_or_with_a_wrong_kernel_torch_runs(pipe, monkeypatch, caplog):
    monkeypatch.setattr(decode_kernels, "rotate", lambda *_: None)
    monkeypatch.setattr(layers, "attention", lambda query, *_: query)
    assert set(pipe(STYLE, LYRICS, **QUICK).songs[0].execution.values()) == {"tuned"}
    assert caplog.text.count("failed its check") == 2

    monkeypatch.setattr(backends, "has_numba", lambda: False)
    assert backends.token_backends(pipe.model) == backends.flow_backends(pipe.model) == ["tuned"]


def test_an_unfused_adapter_keeps_its_modules(pipe):
    from peft import LoraConfig, inject_adapter_in_model

    inject_adapter_in_model(LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False), pipe.model)
    execution = pipe(STYLE, LYRICS, **QUICK).songs[0].execution
    assert (execution["semantic"], execution["acoustic"]) == ("tuned", NUMBA)


def test_gradients_pass_through_the_flow(pipe):
    pipe.enable_int8()
    state = normal(3, 64).requires_grad_()
    pipe.model.velocity(state, 0.0, pipe.model.acoustic_prefix([1, 2, 3], 3)).sum().backward()
    assert pipe.model.model.layers[0].nar_input_layernorm.weight.grad.abs().sum() > 0


def test_two_threads_may_call_at_once():
    inputs, weight, found = normal(40, 256), normal(200, 256, seed=1), []
    callers = [threading.Thread(target=lambda: found.append(layers.linear(inputs, weight))) for _ in range(4)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert [torch.equal(one, layers.linear(inputs, weight)) for one in found] == [True] * 4
