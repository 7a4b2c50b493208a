import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quant.api.errors import InputError
from quant.data import spool as module
from quant.data.spool import spool
from tests.quant.data.helpers import noise, opened, refusal, stacked, taking

A, B = noise(5, 2), noise(5, 3)


@pytest.mark.parametrize(
    "data",
    [
        {"a": A, "b": B},
        {"serving_default": {"a": A, "b": B.tolist()}},
        lambda: ([b[None], a[None]] for a, b in zip(A, B, strict=True)),
        [{"a": a, "b": b} for a, b in zip(A, B, strict=True)],
        [("serving_default", {"a": a, "b": b}) for a, b in zip(A, B, strict=True)],
    ],
)
def test_several_inputs(tmp_path, data):
    path = spool(data, tmp_path)
    b, a = zip(*opened(path, taking(b=(1, 3), a=(1, 2))), strict=True)
    assert_array_equal(np.concatenate(a), A)
    assert_array_equal(np.concatenate(b), B)
    assert list(tmp_path.iterdir()) == [path]
    assert spool(data, tmp_path).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("data", [A, list(A), A.tolist(), [[a] for a in A], np.asfortranarray(A)])
def test_one_input(tmp_path, data):
    assert_array_equal(stacked(spool(data, tmp_path), taking(1, 2)), A)


def test_samples_of_several_sizes_keep_their_order_and_none_is_dropped(tmp_path):
    sizes = [2, 2, *range(3, 15), 2]
    path = spool((noise(size) for size in sizes), tmp_path)
    assert [sample[0].size for sample in opened(path, taking(1, -1))] == sizes
    assert "[1, 3]" in refusal(spool([A[0], A[1], B[0]], tmp_path), taking(1, 2))


@pytest.mark.parametrize("data", [5, [], [object()], {"x": [[1], [1, 2]]}, itertools.repeat(A[0])])
def test_bad_data_is_refused_and_leaves_nothing(tmp_path, monkeypatch, data):
    monkeypatch.setattr(module, "MAX_SAMPLES", 10)
    with pytest.raises(InputError):
        spool(data, tmp_path)
    assert not list(tmp_path.iterdir())
