"""Ops that XNNPACK lacks in int8 are written with those that it has, and round no worse."""

import numpy as np
import pytest

from testkit.builder import Builder
from testkit.jobs import KERNELS, convert, run

ACTIVATIONS = {
    "ABS": ("ABS", None),
    "HARD_SWISH": ("HARD_SWISH", None),
    "one slope": ("PRELU", np.full((1, 1, 8), 0.25)),
    "rising slopes": ("PRELU", np.linspace(0, 1.5, 8).reshape(1, 1, 8)),
    "slopes of either sign": ("PRELU", np.linspace(-0.8, 0.9, 8).reshape(1, 1, 8)),
    "a slope for each value": ("PRELU", np.linspace(-0.3, 0.6, 288).reshape(6, 6, 8)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_stays_on_xnnpack(tmp_path, name):
    net, (kind, slopes) = Builder(), ACTIVATIONS[name]
    operands = [net.input([1, 6, 6, 8]), *([] if slopes is None else [net.constant(slopes)])]
    result = convert(tmp_path, net.model(net.op(kind, operands)), scheme="w8a8", io="int8")
    assert not result.report.latency.off_xnnpack
    assert not result.float_ops
    # On the inputs as the file sees them, it is within a step and a half of the function.
    (source,), (output,) = result.report.inputs, result.report.outputs
    data = {"x": np.rint(result.data["x"] / source.scale) * np.float32(source.scale)}
    (expected,) = run(result.source, data).values()
    for kernels in KERNELS:
        (found,) = run(result.content, data, kernels).values()
        assert np.abs(found - expected).max() < 1.5 * output.scale


@pytest.mark.parametrize("scheme", ["w8a8", "dynamic"])
def test_a_pointwise_convolution_keeps_four_bits_on_xnnpack(tmp_path, scheme):
    net = Builder()
    model = net.model(net.conv(net.input([1, 6, 6, 32]), 16, size=1, activation="RELU"))
    result = convert(tmp_path, model, scheme=scheme, weights={"num_bits": 4})
    assert not result.report.latency.off_xnnpack
    assert "int4" in {tensor.dtype for tensor in result.model.tensors()}
    assert result.sqnr_db() > 17
