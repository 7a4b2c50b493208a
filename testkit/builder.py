"""Builds small float models in code, with seeded weights."""

import numpy as np

from quant.backends.litert.writer import serialize
from quant.ir.graph import Model, Op, Signature, Subgraph, Tensor
from quant.ir.options import Arithmetic, FullyConnected, Reducer, Softmax
from quant.ops.registry import OPS
from quant.ops.roles import result_shapes


def tensor_of(name, shape, dtype="float32"):
    open_shape = tuple(shape) if -1 in shape else None
    return Tensor(name, tuple(map(abs, shape)), dtype, open_shape=open_shape)


class Builder:
    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self.inputs, self.ops = [], []

    def input(self, shape, name="x", dtype="float32"):
        """A size of -1 is open."""
        self.inputs.append(tensor_of(name, shape, dtype))
        return self.inputs[-1]

    def constant(self, values, dtype="float32"):
        return Tensor.constant(f"constant{len(self.ops)}_{np.size(values)}", values, dtype)

    def weights(self, *shape, spread=1.0):
        return self.constant(self.random.normal(0, spread, shape))

    def op(self, kind, inputs, shape=None, opts=None, dtype="float32", name=None):
        """Lists among the inputs become int32 constants. With no shape, the op's rule gives it."""
        inputs = [self.constant(x, "int32") if isinstance(x, list | int) else x for x in inputs]
        if shape is None:
            shapes = result_shapes(Op(kind, inputs, [inputs[0]], opts))
            shape = shapes[0] if shapes else inputs[0].open_shape or inputs[0].shape
        output = tensor_of(name or f"{kind.lower()}{len(self.ops)}", shape, dtype)
        self.ops.append(Op(kind, inputs, [output], opts))
        return output

    def conv(self, x, channels, size=3, stride=1, activation="NONE", weights=None, name=None):
        depth = x.shape[3]
        spread = (size * size * depth) ** -0.5
        weights = weights or self.weights(channels, size, size, depth, spread=spread)
        return self._window("CONV_2D", x, weights, channels, stride, activation, name)

    def depthwise(self, x, size=3, stride=1, activation="NONE", name=None):
        weights = self.weights(1, size, size, x.shape[3], spread=1 / size)
        return self._window("DEPTHWISE_CONV_2D", x, weights, x.shape[3], stride, activation, name)

    def _window(self, kind, x, weights, channels, stride, activation, name):
        opts = OPS[kind].options(stride_h=stride, stride_w=stride, activation=activation)
        shape = (x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), channels)
        bias = self.weights(channels, spread=0.1)
        return self.op(kind, [x, weights, bias], shape, opts, name=name)

    def dense(self, x, units, activation="NONE", weights=None, name=None):
        weights = weights or self.weights(units, x.shape[-1], spread=x.shape[-1] ** -0.5)
        opts = FullyConnected(activation=activation, keep_num_dims=len(x.shape) > 2)
        inputs = [x, weights, self.weights(units, spread=0.1)]
        return self.op("FULLY_CONNECTED", inputs, (*x.shape[:-1], units), opts, name=name)

    def binary(self, kind, a, b, activation="NONE"):
        opts = Arithmetic(activation=activation)
        return self.op(kind, [a, b], np.broadcast_shapes(a.shape, b.shape), opts)

    def mean(self, x, axes, keep=False):
        shape = np.zeros(x.shape).mean(tuple(axes), keepdims=keep).shape
        return self.op("MEAN", [x, list(axes)], shape, Reducer(keep_dims=keep))

    def reshape(self, x, shape):
        return self.op("RESHAPE", [x, list(shape)], shape)

    def softmax(self, x):
        return self.op("SOFTMAX", [x], opts=Softmax(beta=1.0))

    def model(self, *outputs):
        def positions(tensors):
            return {tensor.name: index for index, tensor in enumerate(tensors)}

        signature = Signature("serving_default", 0, positions(self.inputs), positions(outputs))
        return Model([Subgraph(self.inputs, list(outputs), self.ops)], [signature])


def small_classifier(seed=0):
    """Takes x of [1, 12, 12, 3] and gives logits of [1, 5]."""
    net = Builder(seed)
    x = net.conv(net.input([1, 12, 12, 3]), 8, stride=2, activation="RELU")
    x = net.conv(net.depthwise(x, activation="RELU6"), 16, size=1, activation="RELU")
    return net.model(net.dense(net.mean(x, [1, 2]), 5, name="logits"))


def write_case(folder, model=None, samples=64, seed=0):
    """Write model.tflite and normal samples as data.npz, and return both paths."""
    model = model or small_classifier(seed)
    random = np.random.default_rng(seed)
    entry = model.entries()[0]
    arrays = {
        name: random.normal(size=(samples, *tensor.shape)).astype(np.float32)
        for name, tensor in zip(entry.input_names, entry.subgraph.inputs, strict=True)
    }
    (folder / "model.tflite").write_bytes(serialize(model))
    np.savez(folder / "data.npz", **arrays)
    return folder / "model.tflite", folder / "data.npz"
