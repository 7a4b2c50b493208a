from collections import Counter

import numpy as np
import pytest

from quant.api.recipe import Recipe
from quant.ir.options import BatchMatMul
from quant.passes.canonicalize import canonicalize
from quant.passes.recognize import recognize
from quant.passes.recognize.streams import rotation
from testkit.builder import Builder
from testkit.jobs import convert, legalized, normal_data
from testkit.networks import layer_norm
from testkit.transformers import CUTS, vision_transformer
from tests.quant.passes.test_rewrites import assert_same_function

RECIPE = Recipe(scheme="w8a8")


def recognized(model):
    assert_same_function(model, legalized(model, RECIPE))
    return list(recognize(canonicalize(model, RECIPE)[0], RECIPE).ops())


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("style", ["plain", "keras", "divided", "flax", "moments", "rms"])
def test_norms_before_the_blocks_are_left_with_no_parameters(style, windows):
    ops = recognized(vision_transformer(style=style, windows=windows))
    kinds = Counter(op.kind for op in ops)
    assert (kinds["LAYER_NORM"], kinds["AFFINE"], kinds["MUL"]) == (5, 0, 0)
    assert kinds["FULLY_CONNECTED"] == 2 * 6 + 1
    for norm in (op for op in ops if op.kind == "LAYER_NORM"):
        assert not norm.options.centred
        assert "rotated" in norm.input(0).name


@pytest.mark.parametrize("cut", CUTS)
def test_queries_keys_and_values_get_a_layer_each(cut):
    ops = recognized(vision_transformer(depth=1, cut=cut))
    assert max(op.output.shape[-1] for op in ops if op.kind == "FULLY_CONNECTED") == 64
    assert [op for op in ops if op.kind == "LAYER_NORM"][-1].output.shape == (1, 1, 32)


def test_norms_after_the_blocks_are_not_rotated():
    ops = recognized(vision_transformer(before=False))
    assert not any("rotated" in op.name for op in ops)


@pytest.mark.parametrize("width", [4, 7, 192])
def test_a_rotation_is_orthogonal_and_keeps_the_mean(width):
    matrix = rotation(width)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(width), atol=1e-9)
    np.testing.assert_allclose(matrix.sum(axis=1), 1)
    assert width < 100 or np.abs(matrix).max() < 3 / width**0.5


def test_a_huge_channel_of_the_stream_is_spread(tmp_path, monkeypatch):
    model = vision_transformer(width=64, outlier=60)
    data, fresh = normal_data(model, 24), normal_data(model, seed=1)
    rotated = convert(tmp_path, model, data, scheme="w8a8", effort="balanced").sqnr_db(fresh)
    monkeypatch.setattr("quant.passes.recognize.streams.rotation", np.eye)
    plain = convert(tmp_path, model, data, scheme="w8a8", effort="balanced").sqnr_db(fresh)
    assert rotated > plain + 3


def test_attention_over_many_keys_keeps_its_small_weights(tmp_path):
    net = Builder()
    query, key, value = (net.input([1, 600, 8], name) for name in "qkv")
    scores = net.op("BATCH_MATMUL", [query, key], opts=BatchMatMul(adj_y=True))
    weights = net.softmax(net.binary("MUL", scores, net.constant(0.2)))
    model = net.model(net.op("BATCH_MATMUL", [weights, value], opts=BatchMatMul()))
    late, early = (convert(tmp_path, model, scheme="w8a8", effort=e) for e in ("balanced", "fast"))
    assert not late.float_ops
    assert late.sqnr_db() > early.sqnr_db() + 15


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "ethos-u85"])
def test_a_norm_in_int16_survives_a_huge_token(target, tmp_path):
    net = Builder()
    model = net.model(layer_norm(net, net.input([1, 6, 32]), "plain"))
    data = {"x": normal_data(model)["x"] * np.float32([60, 1, 1, 1, 1, 1])[:, None]}
    result = convert(tmp_path, model, data, scheme="w8a16", target=target, effort="balanced")
    assert result.sqnr_db() > 35


def test_an_npu_takes_a_vision_transformer_whole(tmp_path):
    model = vision_transformer(side=32, depth=1)
    result = convert(tmp_path, model, scheme="w8a8", target="ethos-u85", effort="balanced")
    assert result.report.target.accepted
    assert not result.ops("CONV_2D") + result.ops("SOFTMAX")
    assert result.sqnr_db() > 20
