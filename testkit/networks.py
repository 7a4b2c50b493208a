"""Small networks with the traits that make real ones hard to quantize."""

import numpy as np

from quant.backends.litert.runtime import running
from quant.ir.options import BatchMatMul, Concatenation, Pool2D
from testkit.builder import Builder

RECTIFIERS = ["NONE", "RELU", "RELU6"]
CLAMPS = ["NONE", "RELU", "RELU_N1_TO_1", "RELU6"]


def float_outputs(model, inputs):
    with running(model, 0) as runner:
        return np.concatenate(runner.run(inputs), axis=None)


def _skew(net, gains):
    """Scale the last filter's output channels."""
    weights, bias = net.ops[-1].inputs[1:]
    weights.values[:] *= gains.reshape(-1, *[1] * (weights.values.ndim - 1))
    bias.values[:] *= gains


def dominant_channel_net(seed=0, ratio=300.0, activation="RELU"):
    """One channel is far wider than the rest, and the next filter makes up for it."""
    net = Builder(seed)
    gains = np.ones(8, np.float32)
    gains[3] = ratio
    x = net.conv(net.input([1, 10, 10, 3]), 8, name="wide")
    _skew(net, gains)
    x = net.depthwise(net.op(activation, [x], name="activated"), activation="RELU")
    net.ops[-1].inputs[1].values[:] /= gains
    return net.model(net.conv(x, 6, size=1, name="out"))


def deep_dense_net(seed=0, width=64, depth=4):
    net = Builder(seed)
    x = net.input([1, 16, width])
    for index in range(depth):
        x = net.dense(
            x, width, activation="RELU" if index < depth - 1 else "NONE", name=f"dense[{index}]"
        )
    return net.model(x)


def correlated_data(model, count=48, seed=0, rank=6):
    """Inputs whose channels move together, as real features do."""
    random, shape = np.random.default_rng(seed), model.subgraphs[0].inputs[0].shape
    mixing = np.random.default_rng(99).normal(size=(rank, shape[-1])) / rank**0.5
    values = random.normal(size=(count, *shape[:-1], rank)) @ mixing
    return {"x": (values + 0.05 * random.normal(size=values.shape)).astype(np.float32)}


def layer_norm(net, x, style, epsilon=1e-5):
    width = x.shape[-1]
    gain = net.constant(net.random.uniform(0.5, 1.5, width))
    offset, last = net.weights(width, spread=0.2), [len(x.shape) - 1]

    def inverse_root(variance):
        return net.op("RSQRT", [net.binary("ADD", variance, net.constant(epsilon))])

    if style == "rms":
        scale = inverse_root(net.mean(net.binary("MUL", x, x), last, keep=True))
        return net.binary("MUL", net.binary("MUL", x, scale), gain)
    mean = net.mean(x, last, keep=True)
    if style == "flax":
        square = net.mean(net.binary("MUL", x, x), last, keep=True)
        variance = net.binary("SUB", square, net.binary("MUL", mean, mean))
        scale = inverse_root(net.op("MAXIMUM", [variance, net.constant(0)]))
        return net.binary(
            "ADD",
            net.binary("MUL", net.binary("SUB", x, mean), net.binary("MUL", scale, gain)),
            offset,
        )
    if style == "keras":
        variance = net.mean(net.op("SQUARED_DIFFERENCE", [x, mean]), last, keep=True)
        scale = net.binary("MUL", inverse_root(variance), gain)
        shift = net.binary("SUB", offset, net.binary("MUL", mean, scale))
        return net.binary("ADD", net.binary("MUL", x, scale), shift)
    centred = net.binary("SUB", x, mean)
    variance = net.mean(net.binary("MUL", centred, centred), last, keep=True)
    if style == "moments":  # TensorFlow corrects the variance by the centred values' mean
        shift = net.op("SQUARE", [net.mean(centred, last, keep=True)])
        variance = net.binary("SUB", variance, shift, activation="RELU")
    if style == "divided":
        root = net.op("SQRT", [net.binary("ADD", variance, net.constant(epsilon))])
        unit = net.binary("DIV", centred, root)
    else:
        unit = net.binary("MUL", centred, inverse_root(variance))
    return net.binary("ADD", net.binary("MUL", unit, gain), offset)


def attention_net(seed=0, masked=-10000.0, outlier=40.0, tokens=8, width=32):
    """Masked attention, a residual with an outlier channel, and layer norm."""
    net = Builder(seed)
    x, mask = net.input([1, tokens, width]), net.input([1, 1, tokens], "mask")
    query, key, value = (net.dense(x, width) for _ in range(3))
    opts = BatchMatMul(adj_y=True)
    scores = net.op("BATCH_MATMUL", [query, key], (1, tokens, tokens), opts)
    scores = net.binary("MUL", scores, net.constant(width**-0.5))
    scores = net.binary("ADD", scores, net.binary("MUL", mask, net.constant(masked)))
    context = net.op("BATCH_MATMUL", [net.softmax(scores), value], x.shape, BatchMatMul())
    mixed = net.dense(context, width)
    _skew(net, np.where(np.arange(width) == 5, outlier, 1).astype(np.float32))
    normed = layer_norm(net, net.binary("ADD", net.dense(x, width), mixed), "plain")
    result = net.dense(normed, 16, name="out")
    net.ops[-1].inputs[1].values[:, 5] = 0
    return net.model(result)


def attention_data(count=48, seed=0, tokens=8, width=32):
    random = np.random.default_rng(seed)
    lengths = random.integers(3, tokens + 1, (count, 1, 1, 1))
    return {
        "x": random.normal(size=(count, 1, tokens, width)).astype(np.float32),
        "mask": (np.arange(tokens) >= lengths).astype(np.float32),
    }


def random_conv_net(seed):
    """A seeded mix of every path that channel factors can take."""
    net = Builder(seed)
    random = net.random
    x = net.conv(net.input([1, 8, 8, 3]), 6, activation=str(random.choice(RECTIFIERS)))
    for _ in range(5):
        block = _BLOCKS[random.integers(len(_BLOCKS))]
        x = block(net, x)
        if random.random() < 0.5:
            x = net.conv(x, 6, size=1, activation=str(random.choice(CLAMPS)))
            _skew(net, np.exp(random.normal(size=6)).astype(np.float32))
    flat = net.reshape(x, (1, x.size)) if seed % 2 else net.mean(x, [1, 2])
    return net.model(net.dense(flat, 5))


def _excite(net, x):
    gate = net.op("LOGISTIC", [net.conv(net.mean(x, [1, 2], keep=True), x.shape[3], size=1)])
    return net.binary("MUL", *([gate, x] if net.random.random() < 0.5 else [x, gate]))


def _joined(net, x):
    shape = (*x.shape[:3], x.shape[3] + 4)
    return net.op("CONCATENATION", [net.conv(x, 4), x], shape, Concatenation(axis=-1))


def _padded(net, x):
    padded = net.op("PAD", [x, [[0, 0]] * 3 + [[1, 2]]], (*x.shape[:3], x.shape[3] + 3))
    return net.binary("ADD", padded, net.conv(x, x.shape[3] + 3), activation="RELU")


def _pooled(kind):
    def block(net, x):
        opts = Pool2D(padding="VALID", stride_h=1, stride_w=1, filter_height=2, filter_width=2)
        return net.op(kind, [x], (1, x.shape[1] - 1, x.shape[2] - 1, x.shape[3]), opts)

    return block


def _hard_sigmoid(net, x):
    gate = net.binary(
        "MUL", net.conv(x, x.shape[3], size=1, activation="RELU6"), net.constant(1 / 6)
    )
    return net.binary("MUL", x, gate)


_BLOCKS = [
    lambda net, x: net.depthwise(x, activation=str(net.random.choice(RECTIFIERS))),
    lambda net, x: net.binary("ADD", x, net.conv(x, x.shape[3])),
    lambda net, x: net.binary("SUB", net.weights(x.shape[3]), x),
    lambda net, x: net.binary("MUL", x, net.weights(x.shape[3])),
    lambda net, x: net.op("HARD_SWISH", [x]),
    lambda net, x: net.binary("MUL", x, net.op("LOGISTIC", [x])),
    lambda net, x: net.op("PRELU", [x, net.weights(1, 1, x.shape[3], spread=0.3)]),
    lambda net, x: net.op("TANH", [x]),
    lambda net, x: net.op("TRANSPOSE", [x, [0, 2, 1, 3]]),
    lambda net, x: layer_norm(net, x, "keras"),
    _excite,
    _joined,
    _padded,
    _hard_sigmoid,
    _pooled("MAX_POOL_2D"),
    _pooled("AVERAGE_POOL_2D"),
]
