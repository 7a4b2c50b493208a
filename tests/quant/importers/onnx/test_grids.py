"""Graphs with QuantizeLinear and DequantizeLinear, beside onnxruntime."""

import ml_dtypes
import numpy as np
import pytest

from quant.api.errors import InputError
from testkit.jobs import KERNELS, convert, run
from testkit.onnx_models import Net, expected, kinds, quantize


def limits(bits, signed, narrow=False):
    low = -(2 ** (bits - 1)) if signed else 0
    return low + narrow, low + 2**bits - 1


def pair(net, x, scale, zero, ends, axis=0):
    """With a Clip between the two if the codes have fewer bits than their type."""
    codes, dtype = net.QuantizeLinear(x, scale, zero, axis=axis), zero.dtype
    if ends != (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max):
        codes = net.Clip(codes, *np.array(ends, dtype))
    return net.DequantizeLinear(codes, scale, zero, axis=axis)


def rounded(net, x, bits, reach=3.0):
    """An activation on a drawn grid, and its step."""
    signed, narrow = net.random.integers(2, size=2)
    dtype = np.int16 if bits > 8 else np.int8 if signed else np.uint8
    ends = limits(bits, signed or bits > 8, narrow and bits <= 8)
    if bits == 4 and not narrow:
        dtype = ml_dtypes.int4 if signed else ml_dtypes.uint4
    zero = 0 if bits > 8 else net.random.integers(ends[0], sum(ends) // 2 + 1)
    step = np.float32(2 * reach * net.random.uniform(0.6, 1.2) / 2**bits)
    return pair(net, x, step, np.array(zero, dtype), ends), step


def weights(net, bits, *shape, axis=0):
    """As exporters write them: stored as codes, or as floats before a pair."""
    values = net.normal(*shape, scale=(shape[axis] / np.prod(shape)) ** 0.5)
    ends = limits(bits, True, narrow=net.random.integers(2))
    others = tuple(other for other in range(len(shape)) if other != axis)
    peaks = np.abs(values).max(others if net.random.integers(2) else None, keepdims=True)
    scale = (peaks / np.float32(ends[1])).squeeze()
    if net.random.integers(2):
        return pair(net, values, scale, np.zeros(scale.shape, np.int8), ends, axis)
    codes = np.rint(values / peaks * ends[1]).astype(np.int8)
    return net.DequantizeLinear(
        codes.astype(ml_dtypes.int4) if bits == 4 else codes, scale, axis=axis
    )


def trained_with_batch_norm(net, x, bits):
    """PyTorch's fused layer, whose weights were scaled by the norm's gain before rounding."""
    gain = net.random.uniform(0.5, 2, 6).astype(np.float32)
    unscaled = net.Div(net.Conv(x, weights(net, bits, 6, 4, 3, 3)), gain.reshape(1, 6, 1, 1))
    norm = gain, net.normal(6, scale=0.2), net.normal(6, scale=0.2), np.full(6, 1 - 1e-5)
    return net.Relu(net.BatchNormalization(unscaled, *norm))


def other(net, bits):
    return rounded(net, net.input(1, 4, 6, 6, name="y"), bits)[0]


LAYERS = {
    "conv": lambda n, x, b: n.Conv(x, weights(n, b, 6, 4, 3, 3), n.normal(6), pads=[1] * 4),
    "strided": lambda n, x, b: n.Conv(x, weights(n, b, 6, 4, 3, 3), strides=[2, 2], pads=[1] * 4),
    "depthwise": lambda n, x, b: n.Clip(n.Conv(x, weights(n, b, 4, 1, 3, 3), group=4), 0.0, 6.0),
    "transposed": lambda n, x, b: n.ConvTranspose(
        x, weights(n, b, 4, 3, 2, 2, axis=1), strides=[2, 2]
    ),
    "norm": trained_with_batch_norm,
    "lone norm": lambda n, x, b: n.BatchNormalization(x, *n.normal(3, 4), np.full(4, 0.7)),
    "gemm": lambda n, x, b: n.Gemm(n.Flatten(x), weights(n, b, 7, 144), n.normal(7), transB=1),
    "matmul": lambda n, x, b: n.Add(n.MatMul(x, weights(n, b, 6, 5, axis=1)), n.normal(5)),
    "add": lambda n, x, b: n.Add(x, other(n, b)),
    "mul": lambda n, x, b: n.Mul(x, other(n, b)),
    "concat": lambda n, x, b: n.Concat(x, other(n, b), axis=1),
    "max": lambda n, x, b: n.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    "average": lambda n, x, b: n.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]),
    "global": lambda n, x, b: n.GlobalAveragePool(x),
    "sigmoid": lambda n, x, b: n.Sigmoid(x),
}


def steps_apart(net, path, result, step):
    data = net.samples(4)
    rows = (dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True))
    wanted = np.ravel([expected(path, feeds)[0] for feeds in rows])
    assert len(np.unique(wanted)) > 1 or wanted.size < 20
    found = (next(iter(run(result.content, data, kernels).values())) for kernels in KERNELS)
    return max(np.abs(values - wanted).max() for values in found) / step


def assert_kept(result):
    assert not result.float_ops
    assert {row.status for row in result.report.fake_quants} == {"kept"}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("bits", range(2, 9))
def test_each_layer_is_within_one_step_with_no_data(tmp_path, layer, bits):
    net = Net([bits, list(LAYERS).index(layer)])
    x, _ = rounded(net, net.input(1, 4, 6, 6), bits)
    y, step = rounded(net, LAYERS[layer](net, x, bits), bits, 1 if layer == "sigmoid" else 3)
    path = net.save(tmp_path, y)
    result = quantize(path, strict_grids=True)
    assert_kept(result)
    assert {row.num_bits for row in result.report.fake_quants if row.kind == "activation"} == {bits}
    assert steps_apart(net, path, result, step) < 1.001


def test_int16_activations(tmp_path):
    net = Net()
    x, _ = rounded(net, net.input(1, 4, 6, 6), 16)
    y, step = rounded(net, net.Conv(x, weights(net, 8, 6, 4, 3, 3)), 16)
    path = net.save(tmp_path, y)
    result = quantize(path, strict_grids=True)
    assert_kept(result)
    assert result.ops("CONV_2D")[0].output.dtype == "int16"
    assert steps_apart(net, path, result, step) < 1.01


def test_a_clamp_between_two_pairs_of_one_grid_is_fused(tmp_path):
    net = Net()
    x, _ = rounded(net, net.input(1, 4, 6, 6), 8)
    grid = np.float32(0.11), np.uint8(130), (0, 255)
    y = pair(net, net.Conv(x, weights(net, 8, 6, 4, 3, 3), np.linspace(-3, 7, 6)), *grid)
    path = net.save(tmp_path, pair(net, net.Clip(pair(net, y, *grid), 0.0, 6.0), *grid))
    result = quantize(path, strict_grids=True)
    assert_kept(result)
    assert set(kinds(result.model)) == {"QUANTIZE", "TRANSPOSE", "CONV_2D", "DEQUANTIZE"}
    assert len(result.report.fake_quants) == 5 and steps_apart(net, path, result, 0.11) < 1.001


def test_ops_on_codes(tmp_path):
    net = Net()
    grids = [
        (np.float32(step), np.uint8(zero)) for step, zero in ((0.02, 120), (0.03, 90), (0.05, 70))
    ]

    def stored(*shape):
        return net.random.integers(-127, 128, shape, np.int8), np.float32(0.002), np.int8(0)

    x = net.QuantizeLinear(net.input(1, 4, 6, 6), *grids[0])
    bias = net.random.integers(-9000, 9000, 4, np.int32)
    x = net.QLinearConv(x, *grids[0], *stored(4, 4, 3, 3), *grids[1], bias, pads=[1] * 4)
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    x = net.QLinearAdd(x, *grids[1], x, *grids[1], *grids[2], domain="com.microsoft")
    x = net.QLinearMatMul(net.Reshape(x, [1, 36]), *grids[2], *stored(36, 9), *grids[2])
    path = net.save(tmp_path, net.DequantizeLinear(x, *grids[2]))
    result = quantize(path, strict_grids=True)
    assert_kept(result)
    assert len(result.report.fake_quants) == 6
    assert steps_apart(net, path, result, 0.05) < 1.001


def test_a_grid_that_no_kernel_holds_is_reported_or_refused(tmp_path):
    net = Net()
    x, _ = rounded(net, net.input(1, 16), 8)
    codes = np.linspace(0, 255, 64).astype(np.uint8).reshape(16, 4)
    lopsided = net.DequantizeLinear(codes, np.float32(0.002), np.uint8(90))
    path = net.save(tmp_path, rounded(net, net.MatMul(x, lopsided), 8)[0])
    assert "from -90 to 165" in quantize(path).findings["grid_moved"].message
    with pytest.raises(InputError, match="cannot be kept"):
        quantize(path, strict_grids=True)


def blockwise(net, block, form):
    codes = net.random.integers(-8, 8, (128, 6)).astype(np.int8)
    scales = (net.random.integers(128, 256, (128 // block, 6)) / 4096).astype(np.float32)
    x = net.input(1, 128)
    if form == "pair":
        stored = codes.astype(ml_dtypes.int4)
        return net.MatMul(x, net.DequantizeLinear(stored, scales, axis=0, block_size=block)), codes
    nibbles = (codes.T + 8).astype(np.uint8).reshape(6, -1, block)
    sizes = {"K": 128, "N": 6, "bits": 4, "block_size": block, "domain": "com.microsoft"}
    packed = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return net.MatMulNBits(x, packed, scales.T.ravel(), **sizes), codes


@pytest.mark.parametrize("form", ["pair", "packed"])
@pytest.mark.parametrize("with_data", [False, True])
def test_blocks_keep_their_codes(tmp_path, form, with_data):
    net = Net()
    y, codes = blockwise(net, 32, form)
    result = quantize(net.save(tmp_path, y), with_data and net.samples(), strict_grids=True)
    stored = result.ops("FULLY_CONNECTED")[0].input(1)
    assert (stored.dtype, stored.grid.block) == ("int4", 32)
    np.testing.assert_array_equal(stored.values, codes.T)
    assert [row.status for row in result.report.fake_quants] == ["kept"]
    assert result.report.sqnr_db > 35
    again = convert(tmp_path, result.content, calibrate=False, strict_grids=True)
    np.testing.assert_array_equal(again.ops("FULLY_CONNECTED")[0].input(1).values, codes.T)


def test_blocks_that_no_kernel_takes_get_8_bits(tmp_path):
    net = Net()
    result = quantize(net.save(tmp_path, blockwise(net, 16, "pair")[0]))
    assert "multiple of 32" in result.findings["grid_moved"].message
    assert result.report.sqnr_db > 30
