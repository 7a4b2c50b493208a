from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from quant.backends.litert.reader import read
from quant.backends.litert.runtime import Session
from quant.backends.litert.writer import serialize
from quant.check.contract import violations
from quant.ir.dtypes import numpy_type
from quant.ir.graph import Model, Signature, Tensor
from quant.ir.grid import Grid
from quant.ir.options import FakeQuant, FullyConnected
from quant.ir.weights import Weight
from testkit.builder import Builder, small_classifier, write_case
from testkit.fake_quant import SHAPE, fake_quant
from tests.quant.importers.sources import (
    assert_gives,
    float_ops,
    imported,
    kinds,
    normal,
    quantize,
    refusal,
    run,
)


def saved(folder, model):
    path = folder / "source.tflite"
    path.write_bytes(serialize(model) if isinstance(model, Model) else model)
    return path


def converted(function, *optimizations, shape=SHAPE):
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    converter.optimizations = list(optimizations)
    return converter.convert()


def assert_nearly_equal(found, expected, step):
    apart = np.rint(np.abs(found - expected) / step)
    assert apart.max() <= 1
    assert (apart == 0).mean() >= 0.98


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("kind", ["DEQUANTIZE", "CAST"])
def test_narrow_floats_are_read_as_their_values(tmp_path, dtype, kind):
    net, values = Builder(), normal(4, 8).astype(numpy_type(dtype))
    weights = net.op(kind, [Tensor("w", (4, 8), dtype, Weight(values))])
    y = net.op("FULLY_CONNECTED", [net.input([1, 8]), weights, None], (1, 4), FullyConnected())
    source = imported(saved(tmp_path, net.model(y)))
    assert kinds(source.model) == {"FULLY_CONNECTED": 1}
    assert_gives(source, [normal(1, 8)], [normal(1, 8) @ values.astype(np.float32).T])


@pytest.mark.parametrize("block", [1, 4])
def test_sparse_weights_become_dense(tmp_path, block):
    conv = normal(3, 3, 8, 16) * (normal(3, 3, 8, 16, seed=1) > 1)
    dense = normal(16, 32) * (normal(16 // block, 32, seed=2) > 1).repeat(block, axis=0)

    def network(x):
        return tf.reshape(tf.nn.conv2d(x, conv, 1, "SAME"), [-1, 16]) @ dense

    content = converted(network, tf.lite.Optimize.EXPERIMENTAL_SPARSITY)
    assert sum(tensor.sparsity is not None for tensor in read(content).tensors()) == 2
    source = imported(saved(tmp_path, content))
    assert "DENSIFY" not in kinds(source.model)
    assert_gives(source, [normal(*SHAPE)], [network(normal(*SHAPE)).numpy()], 1e-4)


@pytest.mark.parametrize("per_channel", [False, True])
def test_pairs_and_folded_weights_from_the_converter_become_integer(tmp_path, per_channel):
    conv, dense = normal(3, 3, 8, 8) / 8, normal(8, 8) / 3
    peak = np.abs(conv).max(axis=(0, 1, 2) if per_channel else None) * 1.3
    on_conv = fake_quant("VarsPerChannel" if per_channel else "Vars", -peak, peak, 8, True)
    on_dense = fake_quant("VarsPerChannel", -np.linspace(1, 2, 8), np.linspace(1, 2, 8), 8, True)

    def network(x):
        x = tf.nn.conv2d(fake_quant("Vars", -3, 4, 8, False)(x), on_conv(conv), 1, "SAME")
        x = fake_quant("Vars", 0, 3, 8, False)(tf.nn.relu(x))
        return fake_quant("Vars", -2, 3, 8, False)(tf.reshape(x, [-1, 8]) @ on_dense(dense))

    source = saved(tmp_path, converted(network))
    assert not violations(read(source.read_bytes()))
    report, path = quantize(source)
    assert not float_ops(path)
    assert [node.status for node in report.fake_quants] == ["kept"] * len(report.fake_quants)
    assert sum(node.kind == "weight" for node in report.fake_quants) == 2
    x = normal(*SHAPE)
    assert_nearly_equal(Session(path).run([x])[0], network(x).numpy(), 5 / 255)


def test_builtin_fake_quant_ops_keep_their_bits(tmp_path):
    net = Builder()

    def rounded(x, low, high, bits):
        return net.op("FAKE_QUANT", [x], opts=FakeQuant(min=low, max=high, num_bits=bits))

    x = rounded(net.input(SHAPE), -2, 3, 5)
    y = rounded(
        net.conv(x, 8, weights=rounded(net.weights(8, 3, 3, 8, spread=0.1), -0.3, 0.4, 4)),
        -2,
        2.5,
        3,
    )
    source = saved(tmp_path, net.model(y))
    report, path = quantize(source)
    assert sorted(node.num_bits for node in report.fake_quants) == [3, 4, 5]
    assert not float_ops(path)
    found, expected = (Session(file).run([normal(*SHAPE)])[0] for file in (path, source))
    assert len(np.unique(found)) <= 8
    assert_nearly_equal(found, expected, 4.5 / 7)


def test_hybrid_weights_keep_their_codes(tmp_path):
    weights = normal(64, 32)
    content = converted(lambda x: x @ weights, tf.lite.Optimize.DEFAULT, shape=(1, 64))
    _, path = quantize(saved(tmp_path, content), normal(20, 64), scheme="w8a8")
    before, after = (
        next(op for op in read(file).ops() if op.kind == "FULLY_CONNECTED").input(1)
        for file in (content, path.read_bytes())
    )
    np.testing.assert_array_equal(after.values, before.values)
    np.testing.assert_array_equal(after.grid.scale, before.grid.scale)
    assert not float_ops(path)


def test_a_partly_integer_model_is_finished_and_an_integer_one_is_left(tmp_path):
    source, data = write_case(tmp_path)[0], normal(32, 12, 12, 3)
    spare = [{"op": "FULLY_CONNECTED", "scheme": "float32"}]
    partly = quantize(source, data, scheme="w8a8", overrides=spare)[1].rename(tmp_path / "partly")
    expected = Session(partly).run([data[:1]])[0]
    np.testing.assert_allclose(run(imported(partly), data[:1])[0], expected, atol=0.02)

    _, whole = quantize(partly, data, scheme="w8a8")
    assert not float_ops(whole)
    assert kinds(imported(whole).model) == kinds(read(whole.read_bytes()))
    assert not imported(whole).trained_grids


def test_integer_ends_around_float_ops_become_real_values(tmp_path):
    net = Builder()
    codes = net.input([1, 8], dtype="uint8")
    codes.grid = Grid.full("uint8", 0.1, 100)
    source = imported(saved(tmp_path, net.model(net.op("ABS", [net.op("DEQUANTIZE", [codes])]))))
    assert [(f.code, f.tensor) for f in source.findings] == [("end_read_as_float32", "x")]
    assert_gives(source, [normal(1, 8)], [np.abs(normal(1, 8)).round(1)])


def test_signature_keeps_one_entry(tmp_path):
    first, second = small_classifier(0), small_classifier(1)
    names = [first.signatures[0], replace(second.signatures[0], key="other", subgraph=1)]
    path = saved(tmp_path, Model([*first.subgraphs, *second.subgraphs], names))
    source, x = imported(path, signature="other"), normal(1, 12, 12, 3)
    assert source.model.signatures == [Signature("other", 0, {"x": 0}, {"logits": 0})]
    assert_gives(source, [x], Session(serialize(second)).run([x]))
    assert "Choose from: serving_default, other" in refusal(path, signature="third").message
    assert refusal(path, outputs=["logits"]).field == "outputs"
