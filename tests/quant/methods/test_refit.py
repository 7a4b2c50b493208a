import numpy as np
import pytest

from quant.methods.gptq.rounding import damped, gptq_round
from testkit.builder import Builder, small_classifier
from testkit.jobs import convert, normal_data
from testkit.networks import (
    attention_data,
    attention_net,
    correlated_data,
    deep_dense_net,
    random_conv_net,
)


@pytest.mark.parametrize("seed", range(5))
def test_feedback_beats_nearest_rounding_and_sweeps_never_hurt(seed):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(2, 500, 8)) @ random.normal(size=(8, 70))
    covariance = damped(inputs.mT @ inputs, 500)
    weights = random.normal(size=(2, 5, 70)).astype(np.float32)
    scales = abs(weights).max(axis=2, keepdims=True) / 7

    def loss(codes):
        assert abs(codes).max() <= 7
        errors = weights - codes * scales
        return np.sum(errors @ covariance * errors)

    fed, swept = (gptq_round(weights, covariance, scales, -7, 7, n)[0] for n in (0, 2))
    assert loss(swept) <= loss(fed) < loss(np.rint(weights / scales)) / 3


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
