import mmap
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from yue2_hf.common.errors import is_out_of_memory
from yue2_hf.engine import pages
from yue2_hf.engine.pages import HUGE_PAGE, allocate_zeros, can_release, release
from yue2_hf.modeling.fingerprint import compute_fingerprint

VALUES = torch.arange(HUGE_PAGE // 2 + 6).view(2, -1)  # Four huge pages and a little.
on_linux = pytest.mark.skipif(not pages.PAGE_MAP.exists(), reason="only Linux says where a page is")


@pytest.fixture
def mapped(tmp_path):
    save_file({"before": VALUES[0, :5].clone(), "weight": VALUES}, path := tmp_path / "weight.safetensors")
    return load_file(path)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@on_linux
def test_a_released_weight_leaves_memory_and_keeps_its_values(mapped):
    mapped["before"].add_(1)  # It shares a page with the weight.
    assert torch.equal(mapped["weight"], VALUES) and can_release(mapped["weight"])
    before = resident_bytes()
    release(mapped["weight"])
    assert before - resident_bytes() > VALUES.nbytes / 2
    assert torch.equal(mapped["weight"], VALUES) and torch.equal(mapped["before"], VALUES[0, :5] + 1)


@on_linux
def test_a_fingerprint_leaves_unused_weights_out_of_memory_and_used_ones_in(mapped):
    def present():
        return (pages._locate_pages(model.weight) & pages.PRESENT != 0).mean()

    model = torch.nn.Module()
    model.weight = torch.nn.Parameter(mapped["weight"], requires_grad=False)
    release(mapped["weight"])
    fingerprint = compute_fingerprint(model)
    assert present() == 0
    assert torch.equal(model.weight, VALUES) and compute_fingerprint(model) == fingerprint and present() == 1


def test_what_exists_only_in_memory_is_never_released(mapped):
    mapped["weight"].data[1, 1000] = -1  # As PEFT merges an adapter: unseen by torch's count of versions.
    filled = allocate_zeros(VALUES.shape, VALUES.dtype, VALUES.device).copy_(VALUES)
    for weight in (mapped["weight"], VALUES.clone(), torch.from_numpy(VALUES.numpy().copy()), filled):
        expected = weight.clone()
        release(weight)
        assert not can_release(weight) and torch.equal(weight, expected)


def test_without_a_map_of_the_pages_nothing_is_released(mapped, monkeypatch, tmp_path):
    monkeypatch.setattr(pages, "PAGE_MAP", tmp_path / "pagemap")
    assert torch.equal(mapped["weight"], VALUES)
    assert not can_release(mapped["weight"])
    pages.PAGE_MAP.touch()
    assert not can_release(mapped["weight"])


@on_linux
def test_zeros_start_on_a_huge_page_and_take_memory_when_written(monkeypatch):
    monkeypatch.setattr(pages, "has_huge_pages", lambda: True)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    before = resident_bytes()
    zeros = allocate_zeros((64, HUGE_PAGE + 3), torch.int8, VALUES.device)
    assert zeros.data_ptr() % HUGE_PAGE == 0 and resident_bytes() - before < zeros.nbytes / 4
    assert zeros.shape == (64, HUGE_PAGE + 3) and not zeros[[0, -1]].any()


@pytest.mark.parametrize(
    ("enabled", "size", "expected"),
    [
        ("always [madvise] never", 2**21, True),
        ("[always] madvise never", 2**21, True),
        ("always madvise [never]", 2**21, False),
        ("[always] madvise never", 2**29, False),  # Arm with pages of 64 KiB.
        (None, None, False),
    ],
)
def test_the_systems_settings_decide(tmp_path, monkeypatch, enabled, size, expected):
    if enabled:
        (tmp_path / "enabled").write_text(f"{enabled}\n")
        (tmp_path / "hpage_pmd_size").write_text(f"{size}\n")
    monkeypatch.setattr(pages, "HUGE_PAGE_SETTINGS", tmp_path)
    assert pages.has_huge_pages.__wrapped__() == expected


def test_without_huge_pages_torch_allocates(monkeypatch):
    monkeypatch.setattr(pages, "has_huge_pages", lambda: False)
    assert allocate_zeros(VALUES.shape, torch.int8, VALUES.device).untyped_storage().resizable()


@on_linux
def test_too_many_zeros_count_as_running_out_of_memory(monkeypatch):
    monkeypatch.setattr(pages, "has_huge_pages", lambda: True)
    with pytest.raises(RuntimeError) as raised:
        allocate_zeros((2**60,), torch.int8, VALUES.device)
    assert is_out_of_memory(raised.value)
