import numpy as np
import pytest

from quant.ir.options import FullyConnected, Gather
from testkit.builder import Builder, small_classifier
from testkit.jobs import convert, normal_data
from testkit.language_models import Transformer, token_rows
from testkit.networks import (
    attention_data,
    attention_net,
    correlated_data,
    deep_dense_net,
    random_conv_net,
)


@pytest.mark.parametrize(
    "recipe", [{"scheme": "w4a8"}, {"scheme": "weight-only", "weights": {"num_bits": 4}}]
)
def test_four_bit_weights_lose_far_less_than_by_plain_rounding(tmp_path, recipe):
    model = deep_dense_net()
    data, unseen = correlated_data(model), correlated_data(model, seed=1)
    plain = convert(tmp_path, model, data, effort="fast", **recipe)
    fitted = convert(tmp_path, model, data, effort="balanced", **recipe)
    assert fitted.sqnr_db(unseen) > plain.sqnr_db(unseen) + 5
    assert len(fitted.content) < 1.02 * len(plain.content)


@pytest.mark.parametrize("masked", [-1e4, -1e9, -3e38])
def test_a_transformer_block_survives_masks_and_outliers(tmp_path, masked):
    result = convert(
        tmp_path, attention_net(masked=masked), attention_data(), scheme="w8a8", effort="balanced"
    )
    assert result.sqnr_db(attention_data(seed=1)) > 20
    assert not result.float_ops
    assert result.findings["mask_constant"].severity == "info"


def test_the_default_effort_beats_the_fast_one_across_random_networks(tmp_path):
    gains = []
    for seed in range(10):
        model = random_conv_net(seed)
        data, unseen = normal_data(model, 64), normal_data(model, 32, seed=1)
        results = (
            convert(tmp_path, model, data, scheme="w8a8", effort=e) for e in ("fast", "balanced")
        )
        fast, balanced = (result.sqnr_db(unseen) for result in results)
        gains.append(balanced - fast)
    assert min(gains) > -1.5
    assert np.mean(gains) > 3


def test_an_input_on_a_lattice_is_held_exactly(tmp_path):
    model = small_classifier()
    levels = np.random.default_rng(0).integers(-60, 100, (20, 1, 12, 12, 3))
    data = {"x": (levels * 0.03).astype(np.float32)}
    report = convert(tmp_path, model, data, scheme="w8a8", effort="balanced", io="int8").report
    assert report.inputs[0].scale == pytest.approx(0.03, rel=1e-5)


def test_a_filter_too_wide_to_round_jointly_still_gains(tmp_path):
    net = Builder()
    model = net.model(net.dense(net.input([1, 16, 3400]), 12))
    data, unseen = correlated_data(model, 24), correlated_data(model, 8, seed=1)
    plain = convert(tmp_path, model, data, scheme="w4a8", effort="fast")
    fitted = convert(tmp_path, model, data, scheme="w4a8", effort="balanced")
    assert fitted.sqnr_db(unseen) > plain.sqnr_db(unseen) + 5


BLOCKS = {"num_bits": 4, "block_size": 32, "narrow_range": False}


def lopsided(count, seed, length=12):
    """Rows that are alike, with a large channel and a large mean."""
    mixing, random = np.random.default_rng(9).normal(size=(12, 96)), np.random.default_rng(seed)
    rows = random.normal(size=(count, 1, length, 12)) @ mixing
    rows += 0.5 * random.normal(size=rows.shape)
    rows[..., 5] *= 40
    rows[..., 7] += 3000
    return {"x": rows.astype(np.float32)}


@pytest.mark.parametrize("weights", [BLOCKS, {}], ids=["blocks", "8 bits"])
@pytest.mark.parametrize("length", [12, -1])
def test_a_dynamic_layer_gains_from_a_smoothed_input_of_any_length(tmp_path, weights, length):
    net = Builder()
    matrix = net.weights(256, 96).values * np.where(np.isin(np.arange(96), [5, 7]), 0.002, 1)
    x, options = net.input([1, length, 96]), FullyConnected(keep_num_dims=True)
    model = net.model(
        net.op("FULLY_CONNECTED", [x, net.constant(matrix)], (1, length, 256), options)
    )
    plain, fitted = (
        convert(tmp_path, model, lopsided(40, 0), scheme="dynamic", weights=weights, effort=effort)
        for effort in ("fast", "balanced")
    )
    unseen = lopsided(8, 1, 20 if length < 0 else length)
    assert fitted.sqnr_db(unseen) > plain.sqnr_db(unseen) + 12
    assert "method_skipped" not in fitted.findings


def test_a_tied_table_is_fitted_and_stored_once_and_norms_take_the_smoothing(tmp_path):
    model = Transformer(hidden=256, vocabulary=320).plain()
    data, unseen = ({"tokens": token_rows(seed=seed)[:, None]} for seed in (0, 1))
    plain, fitted = (
        convert(tmp_path, model, data, scheme="dynamic", weights=BLOCKS, effort=effort)
        for effort in ("fast", "balanced")
    )
    assert fitted.sqnr_db(unseen) > plain.sqnr_db(unseen) + 4
    assert len(fitted.content) < 1.04 * len(plain.content)
    assert len(fitted.ops("MUL")) <= len(plain.ops("MUL")) + 1  # which undoes it for the lookup
    scales = fitted.ops("FULLY_CONNECTED")[-1].input(1).grid.scale.astype(np.float16)
    assert fitted.content.count(scales.tobytes()) == 1


def test_a_tied_table_with_an_open_length_is_stored_once(tmp_path):
    net = Builder()
    table, ids = net.weights(300, 64), net.input([1, -1], "ids", "int32")
    rows = net.op("GATHER", [table, ids], (1, -1, 64), Gather())
    options = FullyConnected(keep_num_dims=True)
    model = net.model(net.op("FULLY_CONNECTED", [rows, table], (1, -1, 300), options))
    data = {"ids": token_rows(20)[:, None]}
    result = convert(tmp_path, model, data, scheme="dynamic", weights=BLOCKS, effort="balanced")
    assert len(result.content) < 0.8 * table.size
    assert result.sqnr_db({"ids": token_rows(4, 23, seed=1)[:, None]}) > 15
