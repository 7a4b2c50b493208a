import pytest

from testkit.fake_quant import faults

ONCE_WRONG = (89, 239, 437, 472)


@pytest.mark.parametrize("seed", [*range(40), *ONCE_WRONG])
def test_each_layer_matches_tensorflow(tmp_path, seed):
    found, matches = faults(seed, tmp_path)
    assert len(matches) >= 2
    assert not found
