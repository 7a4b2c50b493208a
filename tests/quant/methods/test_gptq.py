from functools import reduce

import numpy as np
import pytest

from quant.methods.gptq.hessian import Moments, Rows, regress
from quant.methods.gptq.layers import Parts
from quant.methods.gptq.rounding import Factor, gptq


def correlated(random, rows, columns, groups=2):
    mixed = random.normal(size=(groups, rows, 8)) @ random.normal(size=(8, columns))
    return (mixed + 0.3 * random.normal(size=mixed.shape)).astype(np.float32)


@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize("seed", range(3))
def test_feedback_choices_and_sweeps_each_lower_the_error(seed, block):
    random = np.random.default_rng(seed)
    inputs = correlated(random, 500, 96)
    hessian = Moments.of(Rows.of(inputs, inputs[..., :1])).hessian(centred=False)
    weights = random.normal(size=(2, 5, 96)).astype(np.float32)

    def loss(fitted):
        return np.sum((weights - fitted) @ hessian * (weights - fitted))

    def rounded(fractions, sweeps=0):
        def choices(aims):
            return abs(aims).max(axis=1)[:, None] / 7 * np.float32(fractions)[:, None]

        codes, scales = gptq(weights, Factor.of(hessian, block), choices, (-7, 7), sweeps=sweeps)
        assert abs(codes).max() <= 7
        return loss(codes * np.repeat(scales, block or 96, axis=2))

    step, many = abs(weights).max(axis=2, keepdims=True) / 7, np.linspace(0.8, 1.1, 9)
    assert rounded(many, sweeps=2) <= rounded(many) < rounded([1])
    assert rounded([1]) < loss(np.rint(weights / step) * step) / 2


def test_a_factor_for_divided_inputs_is_that_of_their_hessian():
    random = np.random.default_rng(0)
    inputs, divisors = correlated(random, 200, 20), random.uniform(0.2, 5, (2, 20))
    factor = Factor.of(inputs.mT.astype(float) @ inputs).divided(divisors)
    upper, divided = factor.feedback * factor.pivots[..., None], inputs / divisors[:, None]
    wanted = (divided.mT @ divided)[:, factor.order[:, None], factor.order]
    assert np.allclose(upper.mT @ upper, wanted, rtol=1e-3, atol=1e-2)


def test_running_sums_equal_those_of_all_rows_even_about_a_large_mean():
    random = np.random.default_rng(0)
    seen, errors = correlated(random, 300, 10) + 1000, correlated(random, 300, 3)
    trust = random.uniform(0.1, 1, 300).astype(np.float32)
    chunks = (slice(0, 7), slice(7, 200), slice(200, 300))
    parts = (Moments.of(Rows(seen[:, c], errors[:, c], trust[c])) for c in chunks)
    running, whole = reduce(Moments.add, parts), Moments.of(Rows(seen, errors, trust))
    for field in ("mean", "mean_error", "covariance", "cross"):
        assert np.allclose(getattr(running, field), getattr(whole, field), rtol=1e-3, atol=0.5)


def test_regression_finds_a_real_relation_and_distrusts_chance():
    random = np.random.default_rng(0)
    seen = random.normal(size=(1, 400, 30)).astype(np.float32)
    relation, noise = random.normal(size=(30, 4)), random.normal(size=(1, 400, 4))

    def found(errors):
        first, rest = (Rows.of(seen[:, c], errors[:, c]) for c in (slice(300), slice(300, 400)))
        return regress(Moments.of(first), rest, centred=True)

    assert np.abs(found(seen @ relation) - relation).mean() < 0.1
    assert found(noise) is None


@pytest.mark.parametrize(("columns", "count", "unit"), [(7, 1, 1), (17, 3, 1), (160, 2, 32)])
def test_parts_give_back_every_column_and_keep_blocks_whole(columns, count, unit):
    matrix, parts = np.arange(1, 6 * columns + 1).reshape(2, 3, -1), Parts(columns, count, unit)
    split = parts.split(matrix)
    assert np.array_equal(parts.join(split), matrix)
    assert np.array_equal(parts.join(split[..., ::unit], unit), matrix[..., ::unit])
