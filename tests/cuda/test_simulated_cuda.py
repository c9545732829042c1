"""Planted bugs: the simulated card raises where a real one would raise or compute nonsense, and nowhere else."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from simulated_cuda import H100, RTX_4090_WINDOWS, SimulatedCudaError, simulate

if find_spec("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def double(source, target, size: tl.constexpr):
        tl.store(target + tl.arange(0, size), 2 * tl.load(source + tl.arange(0, size)))

    @triton.jit
    def square_plus(matrix, target):
        places = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)[None, :]
        values = tl.load(matrix + places)
        tl.store(target + places, tl.dot(values, values).to(tl.bfloat16) + values)


needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def ones(*shape):
    return torch.ones(shape, device="cuda")


def captured(step, stream=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        graph.result = step()
    return graph


def test_devices_follow_tensors_modules_and_threads(card):
    layer = torch.nn.Linear(4, 2).to("cuda")
    result = layer(ones(3, 4) * torch.tensor(2.0))
    assert result.is_cuda and result.device == layer.weight.device == torch.device("cuda", 0)
    assert result[0].is_cuda and result.new_zeros(2).is_cuda and torch.tensor([1], device="cuda").is_cuda
    assert result.cpu().is_cpu and torch.zeros_like(result, device="cpu").is_cpu and layer.cpu().weight.is_cpu
    with torch.autocast("cuda", torch.bfloat16):
        assert (result @ result.T).dtype == torch.bfloat16
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: (result + ones(2)).is_cuda).result()


def test_torch_is_left_as_it_was():
    before = torch.cuda.is_available(), torch.Generator, torch.cuda.CUDAGraph, find_spec("triton")
    with simulate(RTX_4090_WINDOWS):
        tensor = ones(1)
        assert torch.cuda.is_available() and find_spec("triton") is None
    assert before == (torch.cuda.is_available(), torch.Generator, torch.cuda.CUDAGraph, find_spec("triton"))
    assert tensor.is_cpu


MISTAKES = {
    "sum": (lambda: ones(2) + torch.ones(2), "same device"),
    "product": (lambda: F.linear(ones(1, 2), torch.ones(2, 2)), "same device"),
    "list": (lambda: torch.cat([ones(2), torch.ones(2)]), "same device"),
    "index": (lambda: torch.ones(2)[ones(2).long()], "same device"),
    "cpu generator": (lambda: ones(2).exponential_(generator=torch.Generator()), "generator of the wrong device"),
    "card generator": (lambda: torch.randn(2, generator=torch.Generator("cuda")), "generator of the wrong device"),
    "numpy": (lambda: ones(2).numpy(), "numpy"),
    "second card": (lambda: torch.ones(1, device="cuda:1"), "invalid device ordinal"),
    "default stream": (lambda: torch.cuda.CUDAGraph().capture_begin(), "non-default stream"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(("mistake", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_with_devices_raises(card, mistake, message, mode):
    with mode(), pytest.raises((RuntimeError, TypeError), match=message):
        mistake()


WAITS = {
    "item": lambda x: x.sum().item(),
    "if": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "boolean index": lambda x: x[x > 0],
    "list index": lambda x: x[[0, 1]],
    "new tensor": lambda x: torch.tensor([1.0], device=x.device),
    "to": lambda x: torch.ones(2).to(x),
    "copy": lambda x: x.copy_(torch.ones(2)),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_or_host_copy_is_counted_and_cannot_be_captured(card, wait, mode):
    with mode():
        values = ones(2)
        wait(values)
        assert card.counts.waits.total() == 1
        with pytest.raises(SimulatedCudaError, match=r"during capture, at test_simulated_cuda\.py"):
            captured(lambda: wait(values))


def test_a_seeded_draw_cannot_be_captured(card):
    with pytest.raises(SimulatedCudaError, match=r"generator .* during capture"):
        captured(lambda: ones(2).exponential_(generator=torch.Generator("cuda")))


def test_a_capture_runs_nothing_and_a_replay_reads_the_same_addresses(card):
    total, step, factor = ones(2), ones(2), torch.tensor(2.0)
    counts = card.reset_counts()
    graph = captured(lambda: total.add_(step * factor) + 1)
    assert total.tolist() == [1, 1] and graph.result.isnan().cpu().all() and counts.launches == {"isnan": 1}
    step.fill_(5)
    factor.fill_(100)
    counts = card.reset_counts()
    graph.replay()
    graph.replay()
    assert (total.tolist(), graph.result.tolist()) == ([21, 21], [22, 22])
    assert counts.launches == {"mul": 2, "add_": 2, "add": 2} and counts.replays == 2


def test_a_replay_of_freed_memory_raises(card):
    held = {"weight": ones(2)}
    graph = captured(lambda: held["weight"] * 2)
    held["weight"] = ones(2)
    with pytest.raises(SimulatedCudaError, match="freed memory"):
        graph.replay()


@pytest.mark.parametrize("cleared", [False, True], ids=["shared", "cleared around each capture"])
def test_a_destroyed_graph_frees_the_cublas_workspace_of_its_stream(card, cleared):
    stream, matrix, graphs = torch.cuda.Stream(), ones(2, 2), []
    for _ in range(2):
        with torch.cuda.stream(stream):
            matrix @ matrix
        if cleared:
            torch._C._cuda_clearCublasWorkspaces()
        graphs.append(captured(lambda: matrix @ matrix, stream))
        if cleared:
            torch._C._cuda_clearCublasWorkspaces()
    graphs[0].replay()
    del graphs[1]
    if cleared:
        graphs[0].replay()
        assert graphs[0].result.tolist() == [[2, 2], [2, 2]]
    else:
        with pytest.raises(SimulatedCudaError, match="cuBLAS workspace"):
            graphs[0].replay()


def test_a_graph_cannot_be_destroyed_during_a_capture(card):
    others = [captured(lambda: ones(2))]
    with pytest.raises(SimulatedCudaError, match="destroyed during"):
        captured(others.clear)


def test_a_fault_stays(card):
    values, graph = ones(2), captured(lambda: ones(2))
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        values[torch.tensor([5], device="cuda")]
    for work in (lambda: values + 1, lambda: ones(1), values.cpu, graph.replay, torch.cuda.synchronize):
        with pytest.raises(torch.AcceleratorError, match="CUDA error"):
            work()
    assert torch.ones(2).sum() == 2


@pytest.mark.parametrize("card", [replace(H100, memory=10_000)], indirect=True)
def test_memory_is_tracked_and_runs_out(card):
    first = ones(1000)
    view = (first + 1)[:10]
    del first
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4000, 8000)
    with pytest.raises(torch.OutOfMemoryError):
        ones(2000)
    del view
    assert torch.cuda.mem_get_info() == (10_000, 10_000)


def test_elementwise_bytes_leave_out_products_views_and_the_cpu(card):
    matrix, row = ones(10, 10), ones(10)
    counts = card.reset_counts()
    (matrix.T + row) @ matrix
    torch.ones(5).sum()
    assert counts.launches == {"add": 1, "mm": 1}
    assert counts.elementwise_bytes.total() == 4 * (100 + 10 + 100)


@needs_triton
def test_triton_launches_are_run_counted_and_captured(card):
    source, target = ones(4), ones(4)
    counts = card.reset_counts()
    double[(1,)](source, target=target, size=4, num_warps=1)
    graph = captured(lambda: double[lambda _: (1,)](target, target=source, size=4))
    assert (source.tolist(), target.tolist()) == ([1] * 4, [2] * 4)
    graph.replay()
    assert source.tolist() == [4] * 4
    assert counts.launches == {"triton:double": 2} and counts.elementwise_bytes.total() == 2 * 32
    with pytest.raises(SimulatedCudaError, match="cpu tensor"):
        double[(1,)](source, target=torch.ones(4), size=4)
    target = None
    with pytest.raises(SimulatedCudaError, match="freed memory"):
        graph.replay()


@needs_triton
def test_triton_rounds_bfloat16_as_torch_does(card):
    matrix = torch.randint(-99, 99, (16, 16), generator=torch.Generator().manual_seed(0)).to("cuda", torch.bfloat16)
    target = torch.empty_like(matrix)
    square_plus[(1,)](matrix, target)
    assert torch.equal(target, (matrix.float() @ matrix.float()).bfloat16() + matrix)


def test_without_values_the_counts_and_the_memory_are_the_same():
    def measure(values):
        with simulate(values=values) as card:
            matrix = ones(600, 600)
            graph = captured(lambda: F.silu(matrix @ matrix).add_(1).sum())
            graph.replay()
            return graph.result.item(), card.counts, card.memory.peak

    (computed, *with_values), (skipped, *without) = measure(True), measure(False)
    assert with_values == without and computed == pytest.approx(600 * 600 * 601) != skipped
