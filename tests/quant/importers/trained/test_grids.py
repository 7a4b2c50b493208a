"""The graphs on which TensorFlow's own conversion fails, or changes the grid."""

import numpy as np
import pytest
import tensorflow as tf

from quant.api.errors import InputError
from quant.backends.litert.reader import read_file
from testkit.fake_quant import Layer, convert_layers, fake_quant, match_layers
from tests.quant.importers.sources import float_ops, normal

CONV, DENSE = normal(3, 3, 8, 8) / 8, normal(8, 8) / 3
GAMMA = np.float32([1.5, -0.7, 0, 1, 2, -1, 0.3, 1e-3])
entry = fake_quant("Vars", -3, 4, 8, False)
exit_ = fake_quant("Vars", -3.1, 3.6, 8, False)


def symmetric(values, bits=8, narrow=True, per_channel=False):
    peak = np.abs(values).max(axis=tuple(range(values.ndim - per_channel)))
    return fake_quant("VarsPerChannel" if per_channel else "Vars", -peak, peak, bits, narrow)(
        values
    )


def conv(x, weights):
    return tf.nn.conv2d(x, weights, 1, "SAME")


def norm(x):
    statistics = (GAMMA, normal(8) / 4, normal(8, seed=1) / 4, np.full(8, 1.7, np.float32))
    return tf.compat.v1.nn.fused_batch_norm(x, *statistics, is_training=False)[0]


def depthwise_twice(x):
    weights = symmetric(normal(3, 3, 8, 2) / 3, per_channel=True)
    return tf.nn.depthwise_conv2d(x, weights, [1] * 4, "SAME")


def transposed_conv(x, weights):
    return tf.nn.conv2d_transpose(x, weights, [x.shape[0], 12, 12, 8], 2)


def split_kernel(x):
    first, second = tf.split(symmetric(normal(8, 16) / 3, 6), 2, axis=1)
    return tf.concat([x @ first, x @ second], -1)


KEPT = {
    "conv": lambda x: conv(x, symmetric(CONV, per_channel=True)),
    "depth multiplier": depthwise_twice,
    "dilated": lambda x: tf.nn.atrous_conv2d(x, symmetric(CONV), 2, "SAME"),
    "grouped": lambda x: conv(x, symmetric(CONV[:, :, :4])),
    "one-dimensional": lambda x: tf.nn.conv1d(x[:, 0], symmetric(CONV[0]), 1, "SAME"),
    "per-axis dense": lambda x: tf.einsum("bhwi,io->bhwo", x, symmetric(DENSE, per_channel=True)),
    "transposed conv, norm": lambda x: norm(transposed_conv(x, symmetric(CONV))),
    "per-tensor, norm": lambda x: tf.nn.relu6(norm(conv(x, symmetric(CONV)))),
    "per-axis, norm": lambda x: norm(conv(x, symmetric(CONV, 4, per_channel=True))),
    "asymmetric weights": lambda x: conv(x, fake_quant("Vars", -0.3, 0.45, 7, False)(CONV)),
    "4 bits, not narrow": lambda x: conv(x, symmetric(CONV, 4, narrow=False)),
    "dead channel": lambda x: conv(x, symmetric(CONV * (GAMMA != 0), per_channel=True)) + GAMMA,
    "range from the weights": lambda x: conv(
        x, fake_quant("V4", 0, 0, 5, True, range_given=False)(CONV)
    ),
    "split kernel": split_kernel,
    "rounded bias": lambda x: tf.nn.bias_add(conv(x, symmetric(CONV)), symmetric(GAMMA)),
    "rounded addend": lambda x: x + symmetric(normal(6, 6, 8), 6),
    "second grid": lambda x: tf.reshape(x, [-1, 36, 8]),
}


def check(folder, *functions, **recipe):
    layers = [Layer(str(index), function) for index, function in enumerate(functions)]
    report = convert_layers(layers, folder, effort="fast", **recipe)
    return report, match_layers(layers, folder / "out.tflite", report, 8)


def assert_kept(folder, *functions):
    report, matches = check(folder, *functions, strict_grids=True)
    assert [match for match in matches if not match.is_close] == []
    assert not float_ops(folder / "out.tflite")
    assert {node.status for node in report.fake_quants} == {"kept"}
    return report


@pytest.mark.parametrize("name", KEPT)
def test_weights(tmp_path, name):
    assert_kept(tmp_path, entry, lambda x: exit_(KEPT[name](x)))


@pytest.mark.parametrize(
    ("kind", "low", "high", "bits", "narrow"),
    [
        *(("Vars", -1, 3, bits, False) for bits in (2, 3, 4, 6, 12)),
        ("Args", -1, 3, 8, True),
        ("Vars", -1, 1, 8, False),
        ("Vars", 0.5, 3, 8, False),
        *((kind, -1, 3, 8, False) for kind in ("V2", "V3", "V4")),
    ],
)
def test_activations(tmp_path, kind, low, high, bits, narrow):
    node = fake_quant(kind, low, high, bits, narrow)
    report = assert_kept(tmp_path, node, lambda x: node(conv(x, symmetric(CONV))))
    first = report.fake_quants[0]
    assert (first.num_bits, first.narrow_range, first.grid.num_bits) == (bits, narrow, bits)


def test_sixteen_bits_are_within_a_step(tmp_path):
    """The int16 kernels round their factor to 16 bits, so fewer values are equal."""
    node = fake_quant("Vars", -3, 3, 16, True)
    _, matches = check(tmp_path, node, lambda x: node(conv(x, symmetric(CONV))), strict_grids=True)
    assert max(match.steps for match in matches) <= 1


def test_concatenation_of_two_grids(tmp_path):
    other = fake_quant("Vars", 0, 2.3, 5, False)
    layers = [Layer("concat", lambda x: exit_(tf.concat([entry(x), other(x)], -1)))]
    report = convert_layers(layers, tmp_path)
    report.fake_quants[:] = report.fake_quants[-1:]
    assert match_layers(layers, tmp_path / "out.tflite", report)[0].is_close
    assert not float_ops(tmp_path / "out.tflite")


@pytest.mark.parametrize(("bits", "dtype"), [(4, "int4"), (3, "int4"), (6, "int8")])
def test_few_bits_are_packed(tmp_path, bits, dtype):
    coarse = fake_quant("Vars", -3, 4, 5, False)
    assert_kept(tmp_path, entry, lambda x: coarse(conv(x, symmetric(CONV, bits)) + GAMMA))
    (op,) = (op for op in read_file(tmp_path / "out.tflite").ops() if op.kind == "CONV_2D")
    assert op.input(1).dtype == dtype


def test_a_large_filter_stays_packed_between_fine_grids(tmp_path):
    weights = normal(3, 3, 8, 128) / 8
    _, matches = check(tmp_path, entry, lambda x: exit_(conv(x, symmetric(weights, 4))))
    assert "int4" in {tensor.dtype for tensor in read_file(tmp_path / "out.tflite").tensors()}
    assert (matches[1].steps, matches[1].equal > 0.9) == (1, True)


def test_grids_on_weights_alone_give_integer_weights(tmp_path):
    report = convert_layers([Layer("conv", lambda x: conv(x, symmetric(CONV, 3)))], tmp_path)
    assert (report.recipe.scheme, report.fake_quants[0].status) == ("weight-only", "kept")
    assert report.sqnr_db > 100


def test_what_stays_float_without_data_is_named(tmp_path):
    def partly(x):
        return tf.nn.conv2d(exit_(conv(entry(x), symmetric(CONV))), CONV, 1, "SAME", name="plain")

    report = convert_layers([Layer("partly", partly)], tmp_path)
    assert float_ops(tmp_path / "out.tflite") == ["CONV_2D"]
    assert "float_op" in [finding.code for finding in report.findings]


MOVED = {
    "per-axis activation": fake_quant(
        "VarsPerChannel", -np.arange(1, 9), np.arange(2, 10), 8, False
    ),
    "range from the input": fake_quant("V4", 0, 0, 8, False, range_given=False),
    "16 bits with a zero point": fake_quant("Vars", -1, 3, 16, False),
    "asymmetric 8-bit weights": lambda x: conv(x, fake_quant("Vars", -0.1, 0.4, 8, False)(CONV)),
    "16-bit weights": lambda x: conv(x, symmetric(CONV, 16)),
    "scales on the input axis": lambda x: tf.matmul(
        x, symmetric(DENSE, per_channel=True), transpose_b=True
    ),
    "weights that are summed": lambda x: conv(x, symmetric(CONV) + normal(3, 3, 8, 8, seed=1) / 20),
}


@pytest.mark.parametrize("name", MOVED)
def test_a_grid_that_no_file_can_hold_is_moved_or_refused(tmp_path, name):
    layers = [Layer(name, lambda x: exit_(MOVED[name](entry(x))))]
    report = convert_layers(layers, tmp_path)
    (moved,) = (node for node in report.fake_quants if node.status == "moved")
    (finding,) = (finding for finding in report.findings if finding.code == "grid_moved")
    assert moved.name in finding.message
    assert report.sqnr_db > 25
    assert not float_ops(tmp_path / "out.tflite")
    with pytest.raises(InputError, match=moved.name) as caught:
        convert_layers(layers, tmp_path, strict_grids=True)
    assert caught.value.code == "grid_not_representable"


def test_an_empty_range_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"range \[1, 1\]"):
        convert_layers([Layer("empty", fake_quant("Vars", 1, 1, 8, False))], tmp_path)
