from dataclasses import replace

import numpy as np
import pytest

from quant.api.recipe import Recipe
from quant.backends.litert.writer import serialize
from quant.ir.options import Reducer
from testkit.builder import Builder
from testkit.jobs import convert, legalized
from testkit.networks import (
    attention_data,
    attention_net,
    float_outputs,
    layer_norm,
    random_conv_net,
)
from testkit.zoo import RULED, case


def rewritten(model):
    return legalized(model, Recipe(scheme="w8a8"))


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
    net.ops[-1].options, result.shape = replace(net.ops[-1].options, padding="VALID"), (1, 4, 4, 3)
    model = net.model(result)
    assert ("PAD" not in kinds(rewritten(model))) == folds
    assert_same_function(model, rewritten(model))


def test_a_scalar_is_not_folded_into_a_filter_that_others_read():
    net = Builder()
    dense = net.dense(net.input([1, 6]), 4)
    model = net.model(net.binary("MUL", dense, net.constant(3.0)), net.op("TANH", [dense]))
    assert_same_function(model, rewritten(model))


@pytest.mark.parametrize("between", ["MEAN", "SUM", "BATCH_MATMUL", "RESHAPE"])
def test_a_clip_does_not_move_past_an_op_that_mixes_values(between):
    net = Builder()
    clipped = net.conv(net.input([1, 4, 4, 3]), 4, activation="RELU6")
    if between == "BATCH_MATMUL":
        mixed = net.op(between, [clipped, net.input([1, 4, 4, 4], "y")])
    elif between == "RESHAPE":
        mixed = net.reshape(clipped, (16, 4))
    else:
        mixed = net.op(between, [clipped, [1, 2]], (1, 4), Reducer())
    model = net.model(net.binary("MUL", mixed, net.constant(1 / 6)))
    assert_same_function(model, rewritten(model), spread=5)


def test_integers_may_be_negative_divisors():
    net = Builder()
    x, counts = net.input([2, 3]), net.input([6], "counts", "int32")
    divisor = net.op("CAST", [net.op("RESHAPE", [counts, [2, 3]], (2, 3), dtype="int32")])
    model = net.model(net.binary("DIV", x, divisor))
    inputs = [np.ones((2, 3), np.float32), np.int32([-3, -2, -1, 1, 2, 4])]
    np.testing.assert_allclose(float_outputs(rewritten(model), inputs), 1 / inputs[1], rtol=1e-5)


@pytest.mark.parametrize("scheme", ["dynamic", "w8a8"])
def test_a_tied_table_is_not_copied(scheme):
    net = Builder()
    table = net.weights(500, 64)
    rows = net.op("EMBEDDING_LOOKUP", [net.input([4], "ids", "int32"), table], (4, 64))
    normed = layer_norm(net, net.binary("MUL", rows, net.constant(8.0)), "rms")
    model, recipe = net.model(net.dense(normed, 500, weights=table)), Recipe(scheme=scheme)
    result = legalized(model, recipe)
    assert len(serialize(result)) < 1.2 * len(serialize(model))


@pytest.mark.parametrize("name", ["PRELU", "ELU", "LOG_SOFTMAX", "SQUARED_DIFFERENCE"])
def test_an_override_gets_the_forms_of_its_scheme(name, tmp_path):
    overrides = [{"op": name, "scheme": "w8a16"}]
    result = convert(tmp_path, *case(RULED[name]), scheme="w8a8", overrides=overrides)
    assert not result.float_ops
    assert result.sqnr_db() > 35


def test_a_block_that_is_widened_loses_its_int8_norm(tmp_path):
    model, options = attention_net(), {"scheme": "w8a8", "effort": "balanced"}
    narrow = convert(tmp_path, model, attention_data(), **options)
    overrides = [{"match": ".*", "scheme": "dynamic"}]
    wide = convert(tmp_path, model, attention_data(), **options, overrides=overrides)
    assert narrow.ops("L2_NORMALIZATION")
    assert not wide.ops("L2_NORMALIZATION")
    assert wide.sqnr_db() > narrow.sqnr_db()


def test_an_override_inside_a_norm_is_honoured(tmp_path):
    overrides = [{"op": "RSQRT", "scheme": "float32"}]
    options = {"scheme": "w8a8", "effort": "balanced", "overrides": overrides}
    assert convert(tmp_path, attention_net(), attention_data(), **options).float_ops == {"RSQRT"}
