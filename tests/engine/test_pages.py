import os
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from yue2_hf.engine import pages
from yue2_hf.engine.pages import HUGE_PAGE, allocate_tensor, move_to_huge_pages, page_out

VALUES = torch.arange(HUGE_PAGE // 2 + 6).view(2, -1)  # Four huge pages and a little.
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the advice is Linux's")


@pytest.fixture
def mapped(tmp_path):
    save_file({"weight": VALUES}, path := tmp_path / "weight.safetensors")
    with path.open("r+b") as file:
        os.fsync(file)
    return torch.nn.Parameter(load_file(path)["weight"], requires_grad=False)


@pytest.fixture
def offered(monkeypatch):
    monkeypatch.setattr(pages, "has_huge_pages", lambda: True)


def test_paging_out_keeps_a_mapped_weight(mapped):
    page_out(mapped.add_(1))
    assert torch.equal(mapped, VALUES + 1)


@on_linux
@pytest.mark.parametrize("is_released", [True, False])
def test_a_mapped_weight_moves_once_and_only_if_its_pages_are_released(mapped, offered, monkeypatch, is_released):
    monkeypatch.setattr(pages, "_is_resident", lambda _: not is_released)
    earlier = mapped.detach()
    with torch.inference_mode():
        move_to_huge_pages([mapped])
    address = mapped.data_ptr()
    assert (address != earlier.data_ptr()) == (address % HUGE_PAGE == 0) == is_released
    move_to_huge_pages([mapped])
    assert mapped.data_ptr() == address and not mapped.is_inference()
    assert torch.equal(mapped, VALUES) and torch.equal(earlier, VALUES)


@on_linux
def test_residence_is_what_has_been_written(offered):
    tensor = allocate_tensor(VALUES.shape, VALUES.dtype, VALUES.device)
    assert not pages._is_resident(tensor) and pages._is_resident(tensor.copy_(VALUES))
    address = tensor.data_ptr()
    del tensor
    assert address not in pages._regions


@on_linux
def test_torchs_own_memory_stays_where_it_is(offered):
    address = (tensor := VALUES.clone()).data_ptr()
    move_to_huge_pages([tensor])
    assert tensor.data_ptr() == address and torch.equal(tensor, VALUES)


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


def test_without_huge_pages_nothing_changes(mapped, monkeypatch):
    monkeypatch.setattr(pages, "has_huge_pages", lambda: False)
    address = mapped.data_ptr()
    move_to_huge_pages([mapped])
    assert mapped.data_ptr() == address
    assert allocate_tensor(VALUES.shape, torch.int8, VALUES.device).untyped_storage().resizable()
