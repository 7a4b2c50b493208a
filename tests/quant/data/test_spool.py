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


Y = np.array([2, 0, 1, 1, 2])


def batches(size, *arrays):
    return [tuple(array[start : start + size] for array in arrays) for start in range(0, 5, size)]


class Indexed:
    """As PyTorch's datasets are, with no end to their indices."""

    def __len__(self):
        return 5

    def __getitem__(self, index):
        return A[index % 5], int(Y[index % 5])


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize(
    "form",
    [
        lambda size: batches(size, A, Y),
        lambda size: batches(size, A, np.eye(3)[Y]),
        lambda size: [({"x": a}, y) for a, y in batches(size, A, Y)],
        lambda size: [{"image": a, "label": y} for a, y in batches(size, A, Y)],
        lambda size: [
            {"file": np.array([b"a.png"] * len(y), object), "image": a, "label": y}
            for a, y in batches(size, A, Y)
        ],
        lambda size: Indexed(),
        lambda size: (A, Y),
    ],
)
def test_batches_and_pairs_give_each_sample_with_its_label(tmp_path, form, size):
    samples = opened(spool(form(size), tmp_path), taking(1, 2))
    assert [sample[0].tolist() for sample in samples] == A[:, None].tolist()
    assert_array_equal(samples.labels, Y)


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        (batches(2, A, B), None),
        (batches(2, A, B, Y), Y),
        ([((a, b), y) for a, b, y in batches(2, A, B, Y)], Y),
        ([({"b": b, "a": a}, y) for a, b, y in batches(2, A, B, Y)], Y),
        ([("serving_default", (a, b)) for a, b in batches(2, A, B)], None),
    ],
)
def test_a_pair_is_two_inputs_where_the_model_has_two(tmp_path, data, labels):
    samples = opened(spool(data, tmp_path), taking(a=(1, 2), b=(1, 3)))
    assert_array_equal(np.concatenate([np.hstack(sample) for sample in samples]), np.hstack([A, B]))
    assert_array_equal(samples.labels, labels)


def test_batches_are_regrouped_for_a_fixed_batch(tmp_path):
    assert_array_equal(stacked(spool(batches(3, A), tmp_path), taking(2, 2)), A[:4])
