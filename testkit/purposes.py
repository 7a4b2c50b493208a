"""Small models that each stand for a use: detectors, wake words, regressors and streams."""

import numpy as np

from quant.ir.options import Concatenation, Gather, Reducer
from testkit.builder import Builder


def joined(net, parts, axis=-1, name=None):
    return net.op("CONCATENATION", parts, opts=Concatenation(axis=axis), name=name)


def columns(net, x, start, end):
    return net.op("SLICE", [x, [0] * (len(x.shape) - 1) + [start], [*x.shape[:-1], end - start]])


def affine(net, x, gain, offset):
    return net.binary("ADD", net.binary("MUL", x, net.constant(gain)), net.constant(offset))


def yolo(ending=lambda net, rows: rows, seed=0):
    """Each of 64 rows has a box in pixels and four scores. It takes normal values."""
    net = Builder(seed)
    x = net.reshape(net.conv(net.input([1, 16, 16, 3]), 8, size=4, stride=2), (1, 64, 8))
    boxes = net.binary("MUL", net.op("LOGISTIC", [columns(net, x, 0, 4)]), net.constant(640.0))
    scores = net.op("LOGISTIC", [affine(net, columns(net, x, 4, 8), 2.5, -3.0)])
    return net.model(ending(net, joined(net, [boxes, scores], name="rows")))


def sliced_and_divided(net, rows):
    boxes = net.binary("MUL", columns(net, rows, 0, 4), net.constant(1 / 640))
    return joined(net, [boxes, columns(net, rows, 4, 8)])


def transposed_and_divided(net, rows):
    sizes = net.constant(np.repeat([640.0, 1.0], 4)[:, None])
    return net.binary("DIV", net.op("TRANSPOSE", [rows, [0, 2, 1]]), sizes)


def best_rows(net, rows):
    """The 20 best rows, each a box and its score."""
    rows = net.reshape(rows, (64, 8))
    best = net.op("REDUCE_MAX", [columns(net, rows, 4, 8), [1]], opts=Reducer())
    scores = net.op("TOPK_V2", [best, 20], (20,))
    places = net.op("TOPK_V2", [best, 20], (20,), dtype="int32")
    net.ops.pop()
    net.ops[-1].outputs.append(places)
    boxes = net.op("GATHER", [columns(net, rows, 0, 4), places], (20, 4), Gather())
    return joined(net, [boxes, net.reshape(scores, (20, 1))])


def anchor_logits(seed=0, count=40):
    """Most logits lie near -8, a tail reaches -450, and one in each sample is a little over 0."""
    net, random = Builder(), np.random.default_rng(seed)
    x = net.conv(net.input([1, 24, 24, 2]), 1, size=1, weights=net.constant([[[[-100, 0.01]]]]))
    net.ops[-1].inputs[2] = net.constant([3.0])
    data = random.normal(size=(count, 1, 24, 24, 2))
    data[..., 0] = np.minimum(np.exp(data[..., 0] * 1.4 + 2.1), 450) / 100 + 0.05
    data[np.arange(count), 0, *random.integers(0, 24, (2, count)), 0] = 0.01
    return net.model(net.reshape(x, (1, 576, 1))), {"x": data.astype(np.float32)}


def wake_word(seed=0):
    """The model, samples on which it never fires, and some on which it does."""
    net, random = Builder(), np.random.default_rng(seed)
    weights = random.normal(0, 0.4, (1, 32))
    logit = net.dense(net.input([1, 32]), 1, weights=net.constant(weights))
    net.ops[-1].inputs[2] = net.constant([-6.0])
    quiet = random.normal(size=(200, 1, 32))
    spoken = random.normal(0, 0.2, (20, 1, 32)) + weights * 9 / (weights**2).sum()
    samples = quiet[(quiet @ weights.T).ravel() < 5], spoken
    return net.model(net.op("LOGISTIC", [logit])), *({"x": x.astype(np.float32)} for x in samples)


def regressor(offset=0.0, gains=1.0, seed=0):
    net = Builder(seed)
    hidden = net.dense(net.input([1, 8]), 32, activation="RELU")
    weights = net.random.normal(0, 0.3, (np.size(gains), 32)) * np.reshape(gains, (-1, 1))
    result = net.dense(hidden, len(weights), weights=net.constant(weights), name="y")
    net.ops[-1].inputs[2] = net.constant(np.broadcast_to(offset, len(weights)))
    return net.model(result)


def stream(names=("state", "state_out"), seed=0):
    """A frame and a slowly decaying state go in, and a frame and the next state come out."""
    net = Builder(seed)
    frame, state = net.input([1, 8]), net.input([1, 16], names[0])
    kept = net.binary("MUL", state, net.constant(net.random.uniform(0.8, 0.97, 16)))
    new = net.binary("ADD", kept, net.op("TANH", [net.dense(frame, 16)]))
    new.name = names[1]
    result = net.dense(net.op("TANH", [net.binary("MUL", new, net.constant(0.2))]), 8, name="y")
    return net.model(result, new)
