import numpy as np
import pytest

from quant.api.recipe import Recipe
from quant.backends.litert.writer import serialize
from quant.importers.onnx import pipeline
from quant.ir.edit import clone
from quant.passes.canonicalize import canonicalize
from quant.passes.layout.orders import gathered, reshaped, simplest
from quant.passes.layout.transposes import cancel_transposes
from testkit.jobs import convert
from testkit.onnx_models import Net, checked, imported, kinds, results

SIDE, DEPTH = 6, 4


def gated(net, x, earlier):
    squeezed = net.Gemm(net.ReduceMean(x, [2, 3], keepdims=0), net.normal(DEPTH, DEPTH))
    return net.Mul(x, net.Sigmoid(net.Reshape(squeezed, [1, DEPTH, 1, 1])))


def as_tokens(net, x, earlier):
    tokens = net.Transpose(net.Reshape(x, [1, DEPTH, -1]), perm=[0, 2, 1])
    tokens = net.MatMul(net.LayerNormalization(tokens, net.normal(DEPTH)), net.normal(DEPTH, DEPTH))
    return net.Reshape(net.Transpose(tokens, perm=[0, 2, 1]), [1, DEPTH, SIDE, SIDE])


def in_groups(net, x, earlier):
    groups = net.InstanceNormalization(net.Reshape(x, [1, 2, -1]), np.ones(2), np.zeros(2))
    return net.Mul(net.Reshape(groups, [1, DEPTH, SIDE, SIDE]), net.normal(DEPTH, 1, 1))


def as_signal(net, x, earlier):
    signal = net.Conv(net.Reshape(x, [1, DEPTH, -1]), net.normal(DEPTH, DEPTH, 3), pads=[1, 1])
    return net.Reshape(net.PRelu(signal, net.normal(DEPTH, 1)), [1, DEPTH, SIDE, SIDE])


def halved(net, x):
    return net.Slice(x, [0, 1], [SIDE, SIDE], [2, 3], [2, 2])


# Each keeps the image's shape, and needs no transpose of its own.
BLOCKS = [
    lambda n, x, e: n.conv(x, DEPTH, DEPTH),
    lambda n, x, e: n.conv(x, DEPTH, DEPTH, group=DEPTH),
    lambda n, x, e: n.Add(x, e),
    lambda n, x, e: n.Mul(n.ReduceMax(e, [1]), n.Tanh(x)),
    lambda n, x, e: n.Sub(n.normal(SIDE, 1), x),
    lambda n, x, e: n.Where(n.Less(x, n.normal(DEPTH, 1, 1)), x, e),
    lambda n, x, e: n.Softmax(x, axis=1),
    lambda n, x, e: n.Concat(*n.Split(x, axis=1, num_outputs=2, outputs=2)[::-1], axis=-3),
    lambda n, x, e: n.Pad(n.Slice(x, [1], [-1], [2]), [0, 0, 1, 0] * 2, mode="reflect"),
    lambda n, x, e: n.Gather(x, [2, 0, 3, 1], axis=1),
    lambda n, x, e: n.Tile(halved(n, x), [1, 1, 2, 2]),
    lambda n, x, e: n.Resize(halved(n, x), "", [1.0, 1, 2, 2], mode="linear"),
    lambda n, x, e: n.DepthToSpace(n.conv(halved(n, x), DEPTH, 16), blocksize=2, mode="CRD"),
    lambda n, x, e: n.InstanceNormalization(x, n.normal(DEPTH), n.normal(DEPTH)),
    gated,
    as_tokens,
    in_groups,
    as_signal,
]


def drawn_conv_net(seed):
    net = Net(seed)
    images = [net.conv(net.Sub(net.input(1, 3, SIDE, SIDE), net.normal(3, 1, 1)), 3, DEPTH)]
    for block in net.random.choice(BLOCKS, 5):
        images.append(block(net, images[-1], images[net.random.integers(len(images))]))
    flat = net.Gemm(net.Flatten(images[-2]), net.normal(DEPTH * SIDE**2, 3, scale=0.1))
    return net, net.conv(images[-1], DEPTH, 2), flat


@pytest.mark.parametrize("seed", range(40))
def test_a_conv_net_has_one_transpose_at_each_end(tmp_path, seed):
    assert kinds(checked(tmp_path, *drawn_conv_net(seed))).count("TRANSPOSE") == 2
    turned = imported(tmp_path / "model.onnx", layout="channels-last").model
    assert "TRANSPOSE" not in kinds(turned)


def drawn_shape(random, size):
    sides = []
    while size > 1 and len(sides) < 4:
        sides.append(int(random.choice([n for n in range(1, size + 1) if not size % n][:4])))
        size //= sides[-1]
    return tuple(random.permutation([*sides, size]).tolist())


@pytest.mark.parametrize("seed", range(60))
def test_any_chain_of_moves_keeps_its_values(tmp_path, seed):
    net = Net(seed)
    shape = drawn_shape(net.random, 72)
    x, outputs = net.input(*shape), []
    for step in net.random.integers(6, size=10):
        axis = int(net.random.integers(len(shape)))
        if step < 2:
            axes = net.random.permutation(len(shape)).tolist()
            x, shape = net.Transpose(x, perm=axes), tuple(shape[axis] for axis in axes)
        elif step == 2:
            shape = drawn_shape(net.random, 72)
            x = net.Reshape(x, shape)
        elif step == 3:
            x = net.Add(net.Tanh(x), net.normal(*shape[axis:]))
        elif step == 4:
            x = net.Sub(x, net.ReduceMean(x, [axis]))
        else:
            outputs += [net.ReduceSum(x, [axis], keepdims=0), net.Softmax(x, axis=axis)]
    checked(tmp_path, net, *outputs, net.Identity(x))


def test_the_algebra_of_orders_agrees_with_numpy():
    random = np.random.default_rng(0)
    for _ in range(300):
        old, new = drawn_shape(random, 48), drawn_shape(random, 48)
        values, order = np.arange(48).reshape(old), tuple(random.permutation(len(old)).tolist())
        shape, axes = simplest(old, order)
        memory = values.transpose(order).ravel()
        assert (values.reshape(shape).transpose(axes).ravel() == memory).all()
        if found := reshaped(old, order, new):
            assert (values.reshape(new).transpose(found).ravel() == memory).all()
        assert reshaped(old, gathered(old, order, new), new)


@pytest.fixture
def channels_first(tmp_path, monkeypatch):
    """A .tflite model with transposes around each convolution, as other converters leave them."""
    net, *outputs = drawn_conv_net(0)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "cancel_transposes", lambda subgraph, always: None)
        return net, imported(net.save(tmp_path, *outputs)).model


def test_a_tflite_file_gets_the_same_pass(tmp_path, channels_first):
    net, model = channels_first
    before, simple = serialize(model), canonicalize(model, Recipe())[0]
    assert serialize(model) == before and kinds(model).count("TRANSPOSE") > 4
    assert kinds(simple).count("TRANSPOSE") == 2
    for found, wanted in zip(results(simple, net.feeds), results(model, net.feeds), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-4)
    again = clone(simple)
    cancel_transposes(again.subgraphs[0])
    assert serialize(again) == serialize(simple)

    result = convert(tmp_path, model, scheme="float16", layout="channels-last")
    assert not result.ops("TRANSPOSE") and result.report.sqnr_db > 40
    assert result.report.inputs[0].shape == [1, SIDE, SIDE, 3]
    assert result.report.outputs[0].shape == [1, SIDE, SIDE, 2]
