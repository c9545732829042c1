import counts
import pytest

pytest.importorskip("triton")
MOST = {
    "triton_step": 181,
    "steered_step": 183,
    "steered_waits": 1,
    "steered_draft_waits": 2,
    "library_step": 800,
    "masked_step": 940,
    "flow_launches": 400,
    "flow_elementwise_gb": 16,
    "vae_elementwise_gb": 25,
    "peak_gib": 9,
}


def test_the_reference_song_takes_no_more_work_than_is_stated():
    found = counts.count()
    assert (found.pop("flow_waits"), found.pop("vae_waits")) == (0, 0)
    assert found.keys() == MOST.keys() and all(0 < found[name] <= MOST[name] for name in MOST), found
