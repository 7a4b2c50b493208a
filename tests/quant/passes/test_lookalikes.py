"""Graphs that nearly fit a pattern, or fit it to an unusual depth."""

import numpy as np
import pytest

from quant.api.recipe import Recipe
from quant.importers.constants import expand_constants
from quant.ir.graph import Source, Tensor
from quant.ir.options import Concatenation
from quant.ops.chain import Chain
from quant.passes.canonicalize import canonicalize
from quant.passes.canonicalize.split_outputs import split_outputs
from quant.passes.recognize import recognize
from testkit.builder import Builder
from testkit.jobs import legalized
from testkit.networks import float_outputs
from tests.quant.passes.test_rewrites import assert_same_function

RECIPE = Recipe(scheme="w8a8")


def nearly_a_norm(flaw):
    """On a square, so that a value for each row also broadcasts as one for each channel."""
    net = Builder()
    x = net.input([1, 8, 8])
    mean = net.mean(x, [2], keep=flaw != "mean across")
    centred = net.binary("SUB", x, mean)
    variance = net.mean(net.binary("MUL", centred, centred), [2], keep=True)
    others = []
    if flaw == "uncentred variance":
        others, variance = [variance], net.mean(net.binary("MUL", x, x), [2], keep=True)
    epsilon = net.constant(np.linspace(0.1, 2, 8) if flaw == "epsilon per channel" else 1e-3)
    scale = net.op("RSQRT", [net.binary("ADD", variance, epsilon)])
    if flaw == "scale across":
        scale = net.reshape(scale, [1, 1, 8])
    if flaw == "gain per row":
        gains = net.constant(np.linspace(1, 2, 8))
        scale = net.reshape(net.binary("MUL", net.reshape(scale, [1, 8]), gains), [1, 8, 1])
    return net.model(net.binary("MUL", centred, scale), *others)


@pytest.mark.parametrize(
    "flaw",
    [
        None,
        "mean across",
        "scale across",
        "gain per row",
        "epsilon per channel",
        "uncentred variance",
    ],
)
def test_only_a_true_norm_is_taken_for_one(flaw):
    model = nearly_a_norm(flaw)
    assert_same_function(model, legalized(model, RECIPE))
    norms = [op for op in recognize(model, RECIPE).ops() if op.kind == "LAYER_NORM"]
    assert any(op.options.centred for op in norms) == (flaw is None)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_result_may_grow_by_a_thousand_joins(axis):
    net, recipe = Builder(), Recipe(scheme="dynamic", split_outputs=True)
    whole = x = net.input([1, 2, 2])
    for _ in range(1100):
        whole = net.op("CONCATENATION", [whole, x], opts=Concatenation(axis=axis))
    model = net.model(net.op("SLICE", [whole, [0, 0, 0], [1, 2, 2]]), whole)
    result = canonicalize(model, recipe)[0]
    assert_same_function(model, result)
    assert split_outputs(Source(model, "tflite", 0), result)


def test_a_chain_ends_in_the_tensor_that_it_is_given():
    net = Builder()
    x, chain = net.input([4]), Chain(Tensor("y", (4,)))
    doubled = chain.with_number("MUL", x, 2)
    chain.with_number("ADD", doubled, 1)
    net.ops = chain.finish(doubled)
    values = np.arange(4, dtype=np.float32)
    np.testing.assert_array_equal(float_outputs(net.model(chain.result), [values]), 2 * values)


def test_a_cast_between_two_ends_may_have_several_open_sizes():
    net = Builder()
    x = net.input([1, -1, -1])
    model = net.model(net.op("CAST", [x], dtype="float16"))
    expand_constants(model)
    values = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
    np.testing.assert_array_equal(float_outputs(model, [values]), values.ravel())
