import numpy as np
import pytest

from quant.passes import clean
from quant.passes.forms import best_forms
from quant.recipe import Recipe
from quant.targets import TARGETS
from quant.tflite.schema import VALID
from tests.builder import Builder
from tests.quant.networks import float_outputs, layer_norm, random_conv_net


def rewritten(model):
    recipe = Recipe(scheme="w8a8")
    return best_forms(clean(model, recipe, True)[0], recipe, TARGETS["litert"])


def kinds(model):
    return [op.kind for op in model.ops()]


def assert_same_function(model, other, spread=1.0):
    random = np.random.default_rng(1)
    inputs = [
        random.normal(0.3 * spread, spread, t.shape).astype(np.float32)
        for t in model.subgraphs[0].inputs
    ]
    expected = float_outputs(model, inputs)
    np.testing.assert_allclose(
        float_outputs(other, inputs), expected, atol=2e-4 * abs(expected).max()
    )


@pytest.mark.parametrize("seed", range(40))
def test_rewrites_keep_the_float_function(seed):
    model = random_conv_net(seed)
    result = rewritten(model)
    assert_same_function(model, result)
    assert not {"HARD_SWISH", "AVERAGE_POOL_2D", "SQUARED_DIFFERENCE"} & set(kinds(result))


@pytest.mark.parametrize("spread", [1.0, 0.02])  # at the second, epsilon matters
@pytest.mark.parametrize("style", ["plain", "keras", "divided", "rms"])
def test_each_spelling_of_a_norm_loses_its_squares(style, spread):
    net = Builder()
    normed = layer_norm(net, net.input([1, 5, 12]), style, epsilon=1e-3)
    model = net.model(normed, net.dense(normed, 4))
    result = rewritten(model)
    assert_same_function(model, result, spread)
    assert kinds(result).count("L2_NORMALIZATION") == 1
    assert "MEAN" not in kinds(result)


def test_a_norm_over_another_axis_is_left_alone():
    net = Builder()
    x = net.input([1, 12, 12])
    scale = net.op("RSQRT", [net.mean(net.binary("MUL", x, x), [1], keep=True)])
    model = net.model(net.binary("MUL", x, scale))
    assert "L2_NORMALIZATION" not in kinds(rewritten(model))


@pytest.mark.parametrize(("before", "after", "folds"), [(0, 1, True), (1, 1, False), (1, 0, False)])
def test_padding_folds_only_where_it_is_what_same_adds(before, after, folds):
    net = Builder()
    size = 8 + before + after
    amounts = [[0, 0], [before, after], [before, after], [0, 0]]
    result = net.conv(
        net.op("PAD", [net.input([1, 8, 8, 2]), amounts], (1, size, size, 2)), 3, stride=2
    )
    net.ops[-1].options.padding, result.shape = VALID, (1, 4, 4, 3)
    model = net.model(result)
    assert ("PAD" not in kinds(rewritten(model))) == folds
    assert_same_function(model, rewritten(model))


def test_a_scalar_is_not_folded_into_a_filter_that_others_read():
    net = Builder()
    dense = net.dense(net.input([1, 6]), 4)
    model = net.model(net.binary("MUL", dense, net.constant(3.0)), net.op("TANH", [dense]))
    assert_same_function(model, rewritten(model))
