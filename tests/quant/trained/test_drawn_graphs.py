import pytest

from benchmarks.fake_quant import faults


@pytest.mark.parametrize("seed", range(60))
def test_each_layer_matches_tensorflow(tmp_path, seed):
    found, matches = faults(seed, tmp_path)
    assert len(matches) >= 2
    assert not found
