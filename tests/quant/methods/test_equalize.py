import numpy as np
import pytest

from quant.api.recipe import Recipe
from quant.data import Samples
from quant.data.workload import Subset
from quant.evaluate.metrics.values import Values
from quant.evaluate.reading.task import Task
from quant.passes.canonicalize import canonicalize
from quant.search.quantizer import Quantizer
from quant.system.stages import Stages
from testkit.builder import Builder
from testkit.jobs import convert, normal_data
from testkit.networks import dominant_channel_net, float_outputs, random_conv_net


@pytest.mark.parametrize("seed", range(30))
def test_equalization_keeps_the_float_function(seed):
    model, recipe = random_conv_net(seed), Recipe(scheme="w8a8", io="float32")
    data = normal_data(model, 8, seed)["x"]
    fit = {"serving_default": Subset(Samples(len(data), lambda index: [data[index]]))}
    tasks = {"serving_default": Task([Values(kind="values", variances=np.ones(1))])}
    quantizer = Quantizer(
        canonicalize(model, recipe, True)[0], recipe, fit, tasks, 1, Stages(lambda *_: None)
    )
    draft = quantizer.balanced(quantizer.plain(recipe))
    assert draft.factors
    for candidate, sample in zip((draft, draft, quantizer.quick(recipe)), data, strict=False):
        expected = float_outputs(model, [sample])
        found = float_outputs(candidate.model, [sample])
        np.testing.assert_allclose(found, expected, atol=5e-4 * abs(expected).max())


@pytest.mark.parametrize("activation", ["RELU", "HARD_SWISH"])
def test_a_dominant_channel_no_longer_ruins_the_others(tmp_path, activation):
    model = dominant_channel_net(activation=activation)
    data, unseen = normal_data(model, 40), normal_data(model, 20, seed=1)
    plain = convert(tmp_path, model, data, scheme="w8a8", activations={"method": "min-max"})
    assert plain.report.verdict == "degraded"
    assert convert(tmp_path, model, data, scheme="w8a8", effort="fast").sqnr_db(unseen) > 20
    result = convert(tmp_path, model, data, scheme="w8a8", effort="balanced")
    assert result.sqnr_db(unseen) > 25
    assert not result.float_ops
    assert "Channel 3" in result.findings["dominant_channel"].message


def test_a_shared_filter_is_still_stored_once(tmp_path):
    net = Builder()
    weights = net.weights(64, 64, spread=0.12)
    x = net.input([1, 4, 64])
    for _ in range(3):
        x = net.dense(x, 64, activation="RELU", weights=weights)
    model = net.model(x)
    result = convert(tmp_path, model, normal_data(model, 20), scheme="w8a8", effort="balanced")
    assert len({op.input(1).weight for op in result.ops("FULLY_CONNECTED")}) == 1
    assert result.sqnr_db() > 25
