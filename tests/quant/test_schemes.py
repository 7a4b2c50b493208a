"""Every scheme and width on every op with weights, and the recipe's refinements."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from quant.api.errors import InputError
from quant.api.recipe import INTEGER_SCHEMES
from quant.backends.litert import writer
from quant.ir.graph import Op, Signature, Tensor
from quant.ir.weights import Weight
from testkit.builder import Builder, small_classifier
from testkit.jobs import KERNELS, convert, normal_data, run, sqnr_db
from testkit.zoo import VARIANTS, WEIGHTED, case

SCHEMES = ["w8a8", "w8a16", "dynamic", "weight-only"]
FILTERS = WEIGHTED | {
    name: VARIANTS[name] for name in ("transposed weights", "grouped", "odd width", "table")
}


def weights_of(result):
    constants = [t for t in result.model.tensors() if t.is_constant and len(t.shape) > 1 and t.grid]
    return max(constants, key=lambda tensor: tensor.size)


def with_rounded_weights(name, result):
    """The source with the result's weights, which tells the kernel's error from rounding's."""
    model, weights = case(FILTERS[name])[0], weights_of(result)
    (source,) = [t for t in model.tensors() if t.is_constant and t.shape == weights.shape]
    source.weight = Weight(weights.grid.decode(weights.values))
    return writer.serialize(model)


@pytest.mark.parametrize("per_axis", [True, False])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("name", FILTERS)
def test_kernels_compute_with_the_stored_weights(name, scheme, bits, per_axis, tmp_path):
    weights = {"num_bits": bits, "per_axis": per_axis}
    result = convert(tmp_path, *case(FILTERS[name]), scheme=scheme, weights=weights)
    expected = run(with_rounded_weights(name, result), result.data)
    for kernels in KERNELS:
        found = run(result.content, result.data, kernels)
        # Ranges were calibrated with the float weights, so coarse ones are clipped a little.
        assert sqnr_db(expected, found) > (12 if bits == 2 and scheme in INTEGER_SCHEMES else 27)
    stored = weights_of(result)
    on_the_activations_grid = name in ("table", "EMBEDDING_LOOKUP") and scheme in INTEGER_SCHEMES
    assert on_the_activations_grid or len(np.unique(stored.values)) < 2**bits
    assert per_axis or np.allclose(stored.grid.scale, stored.grid.scale.max(), rtol=2e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "scheme", "stored"),
    [
        ("CONV_2D", "w4a8", "int4"),
        ("FULLY_CONNECTED", "w4a8", "int4"),
        ("DEPTHWISE_CONV_2D", "w4a8", "int8"),
        ("CONV_2D", "float16", "float16"),
        ("table", "float16", "float16"),
    ],
)
def test_the_schemes_own_width(name, scheme, stored, tmp_path):
    result = convert(tmp_path, *case(FILTERS[name]), scheme=scheme)
    assert stored in {tensor.dtype for tensor in result.model.tensors() if tensor.is_constant}
    assert result.sqnr_db() > {"int4": 15, "int8": 30, "float16": 60}[stored]


@pytest.mark.parametrize("scheme", ["dynamic", "weight-only"])
@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP", "table", "odd width"])
def test_blocks(name, scheme, tmp_path):
    weights = {"num_bits": 4, "block_size": 32}
    result = convert(tmp_path, *case(FILTERS[name]), scheme=scheme, weights=weights)
    assert weights_of(result).grid.block == (0 if name == "odd width" else 32)
    expected = run(with_rounded_weights(name, result), result.data)
    assert all(sqnr_db(expected, run(result.content, result.data, k)) > 30 for k in KERNELS)


@pytest.mark.parametrize("io", ["float32", "int8", "uint8", "int16"])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a8"])
def test_ends(scheme, io, tmp_path):
    result = convert(tmp_path, small_classifier(), scheme=scheme, io=io)
    ends = result.model.subgraphs[0].inputs + result.model.subgraphs[0].outputs
    assert [(tensor.name, tensor.dtype) for tensor in ends] == [("x", io), ("logits", io)]
    assert result.report.inputs[0].scale == (ends[0].grid and ends[0].grid.step)
    assert result.sqnr_db() > (12 if scheme == "w4a8" else 30)
    assert result.report.sqnr_db == pytest.approx(result.sqnr_db(), abs=3)


@pytest.mark.parametrize("scheme", ["dynamic", "weight-only", "float16"])
def test_integer_ends_on_float_activations(scheme, tmp_path):
    result = convert(tmp_path, small_classifier(), scheme=scheme, io={"input": "uint8"})
    assert [port.type for port in result.report.inputs + result.report.outputs] == [
        "uint8",
        "float32",
    ]
    assert result.sqnr_db() > 30


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 6, 8, 12])
def test_activation_bits_give_exactly_that_grid(bits, narrow, tmp_path):
    net = Builder()
    model = net.model(net.conv(net.input([1, 16, 16, 8]), 16))
    result = convert(
        tmp_path, model, activations={"num_bits": bits, "narrow_range": narrow}, scheme="w8a8"
    )
    loud = {"x": 3 * normal_data(model, 40)["x"]}
    for kernels in KERNELS:
        (values,) = run(result.content, loud, kernels).values()
        step = np.diff(np.unique(values)).min()
        assert round(np.ptp(values) / step, -1 if bits > 8 else 0) == pytest.approx(
            2**bits - 1 - narrow, abs=6 * (bits > 8)
        )


@pytest.mark.parametrize(("narrow", "lowest"), [(True, -7), (False, -8)])
def test_narrow_range_on_weights(narrow, lowest, tmp_path):
    weights = {"num_bits": 4, "narrow_range": narrow}
    codes = weights_of(
        convert(tmp_path, *case(FILTERS["FULLY_CONNECTED"]), weights=weights, scheme="w8a8")
    ).values
    assert (codes.min(), codes.max()) == (lowest, 7)


def test_each_method_gives_its_range(tmp_path):
    net = Builder()
    model = net.model(net.dense(net.input([1, 20_000]), 2))
    data = normal_data(model)
    data["x"][0, 0, 0] = 12
    highs = {}
    for method in (
        "min-max",
        "average-min-max",
        "percentile",
        "mse",
        "mse-max-frequency",
        "mse-symmetric",
    ):
        result = convert(tmp_path, model, data, scheme="w8a8", activations={"method": method})
        highs[method] = result.ops("QUANTIZE")[0].output.grid.range[1]
    assert highs["min-max"] == pytest.approx(12, abs=0.05)
    assert highs["average-min-max"] == pytest.approx(data["x"].max(axis=2).mean(), abs=0.05)
    assert highs["percentile"] == pytest.approx(np.sort(data["x"], axis=None)[-2], abs=0.05)
    assert all(3.5 < highs[method] < 12 for method in highs if method.startswith("mse"))


@pytest.mark.parametrize("other", [*SCHEMES, "w4a8", "float16", "float32"])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "dynamic"])
def test_any_scheme_overrides_any_other(scheme, other, tmp_path):
    overrides = [{"op": "CONV_2D", "scheme": scheme}, {"match": "conv_2d[2-9]", "scheme": other}]
    result = convert(tmp_path, small_classifier(), scheme=scheme, overrides=overrides)
    convolutions = [layer.scheme for layer in result.report.layers if layer.op == "CONV_2D"]
    assert convolutions == [scheme, other]
    assert result.sqnr_db() > (14 if other == "w4a8" else 30)


def test_an_override_that_fits_nothing_is_refused(tmp_path):
    with pytest.raises(InputError, match="no op fits"):
        convert(tmp_path, small_classifier(), overrides=[{"match": "conv", "scheme": "float32"}])


@pytest.mark.parametrize("scheme", [*SCHEMES, "float16"])
def test_shared_weights_are_stored_once(scheme, tmp_path):
    net = Builder()
    weights = net.weights(64, 64, spread=0.12)
    x = net.dense(net.dense(net.input([1, 64]), 64, weights=weights), 64, weights=weights)
    result = convert(tmp_path, net.model(x), scheme=scheme)
    assert (
        len({t.weight for t in result.model.tensors() if t.shape == (64, 64) and t.is_constant})
        == 1
    )
    assert result.sqnr_db() > 30


@pytest.mark.parametrize("scheme", ["w8a8", "dynamic"])
def test_signatures_share_weights_and_have_their_own_ranges(scheme, tmp_path):
    weights, models = Builder().weights(64, 64), []
    for name in ("x", "y"):
        net = Builder()
        own = Tensor("weights", weights.shape, weight=weights.weight)
        models.append(net.model(net.dense(net.input([1, 64], name), 64, weights=own, name="out")))
    model = models[0]
    model.subgraphs += models[1].subgraphs
    model.signatures.append(Signature("loud", 1, {"y": 0}, {"out": 0}))
    data = normal_data(model) | {"y": 100 * normal_data(model)["x"]}
    result = convert(tmp_path, model, data, scheme=scheme)
    assert len({op.input(1).weight for op in result.ops("FULLY_CONNECTED")}) == 1
    assert min(result.sqnr_db(signature=key) for key in ("loud", "serving_default")) > 30


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-38])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    "name", ["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"]
)
def test_a_dead_channel_keeps_its_bias(name, scheme, size, tmp_path):
    model, data = case(WEIGHTED[name])
    op = model.subgraphs[0].ops[0]
    np.moveaxis(op.input(1).values, 3 if "DEPTH" in name else 0, 0)[0] *= size
    op.input(-1).values[0] = 3
    assert convert(tmp_path, model, data, scheme=scheme).sqnr_db() > 30


@pytest.mark.parametrize("per_axis", [True, False])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
@pytest.mark.parametrize(("gain", "bias"), [(1e-9, 1), (1, 1e7), (1e12, 1), (1e-12, 0), (0, 1)])
def test_inputs_and_biases_of_very_different_sizes(gain, bias, scheme, per_axis, tmp_path):
    model, data = case(WEIGHTED["FULLY_CONNECTED"])
    model.subgraphs[0].ops[0].input(2).values[:] *= np.float32(bias)
    data = {"x": data["x"] * np.float32(gain)}
    assert (
        convert(tmp_path, model, data, scheme=scheme, weights={"per_axis": per_axis}).sqnr_db() > 30
    )


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
@pytest.mark.parametrize("gain", [1e-7, 1e-3, 1e5])
@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL"])
def test_operands_of_very_different_sizes(kind, gain, scheme, tmp_path):
    net = Builder()
    model = net.model(net.binary(kind, net.input([1, 64]), net.input([1, 64], "y")))
    data = normal_data(model)
    data["y"] *= np.float32(gain)
    assert convert(tmp_path, model, data, scheme=scheme).sqnr_db() > 28


def test_a_difference_far_smaller_than_its_operands_loads(tmp_path):
    net = Builder()
    model = net.model(net.binary("SUB", net.input([1, 64]), net.input([1, 64], "y")))
    x = normal_data(model)["x"]
    result = convert(tmp_path, model, {"x": x, "y": x * np.float32(1 + 1e-6)}, scheme="w8a8")
    assert result.report.verdict == "degraded"


def test_a_custom_op_stays_float_with_its_options(tmp_path):
    net = Builder()
    settings = bytes(
        flexbuffers.Dumps({"window_size": 32, "stride": 16, "magnitude_squared": False})
    )
    spectrum = Tensor("spectrum", (1, 7, 17))
    net.ops.append(
        Op("CUSTOM", [net.input([128, 1])], [spectrum], None, "AudioSpectrogram", settings)
    )
    result = convert(tmp_path, net.model(net.dense(spectrum, 4)), scheme="w8a8")
    assert result.float_ops == {"AudioSpectrogram"}
    assert result.ops("AudioSpectrogram")[0].custom_options == settings
    assert result.sqnr_db() > 30


def test_an_op_that_litert_lacks_is_named(tmp_path):
    net = Builder()
    x = net.op("CUSTOM", [net.input([1, 8])])
    net.ops[0].custom_code = "Homemade"
    with pytest.raises(InputError, match="Homemade"):
        convert(tmp_path, net.model(net.dense(x, 4)))
    assert not (tmp_path / "result.tflite").exists()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("scheme", ["w8a8", "dynamic"])
def test_weights_that_are_not_numbers_are_refused(scheme, value, tmp_path):
    model, data = case(WEIGHTED["FULLY_CONNECTED"])
    model.subgraphs[0].ops[0].input(1).values[0, 0] = value
    with pytest.raises(InputError, match="constant0"):
        convert(tmp_path, model, data, scheme=scheme)


@pytest.mark.parametrize("scheme", ["dynamic", "weight-only", "float16"])
def test_weights_stored_by_offset(scheme, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr("quant.backends.litert.runtime.LARGE_MODEL_BYTES", 0)
    assert convert(tmp_path, small_classifier(), scheme=scheme, calibrate=False).sqnr_db() > 30
