"""Seeded graphs that draw from every op, on float, integer and boolean tensors."""

import numpy as np

from testkit.drawing import Drawing, Unsuitable, need
from testkit.growers import GROWERS, convolution, dense, quotient, reduction
from testkit.networks import layer_norm
from testkit.transformers import CUTS, block

MAX_SIZE = 4096


def _norm(net, kind, x):
    need(x.shape[-1] >= 4)
    return layer_norm(net, net.untied(x), net.pick(["plain", "keras", "divided", "rms"]), 1e-2)


def _swish(net, kind, x):
    return net.make("MUL", [x, net.make("LOGISTIC", [x])])


def _scaled(net, kind, x):
    return net.make("MUL", [x, net.constant(net.pick([1 / 6, 1 / 6, 2]))])


def _attention(net, kind, x):
    need(2 <= len(x.shape) <= 4)
    scores = net.make("BATCH_MATMUL", [net.bounded(x), net.twin(x)], adj_y=True)
    return net.make("BATCH_MATMUL", [net.make("SOFTMAX", [scores]), x])


def _transformer(net, kind, x):
    need(x.shape[-1] in (4, 6, 8) and 2 * x.shape[-1] <= x.size <= 200)
    x = net.reshape(net.untied(x), (1, x.size // x.shape[-1], x.shape[-1]))
    spelling = net.pick(["plain", "keras", "rms"]), net.pick(CUTS), net.size(0, 3), net.size(0, 1)
    for _ in range(2):
        net.pool.append(x := block(net, x, *spelling))
    return layer_norm(net, x, spelling[0], 1e-3)


# What the passes look for comes up more often than its share of the ops.
_FAVOURED = [
    *((convolution, "CONV_2D"), (dense, "FULLY_CONNECTED"), (_scaled, "")) * 4,
    *(
        (_norm, ""),
        (_transformer, ""),
        (_swish, ""),
        (_attention, ""),
        (reduction, "MEAN"),
        (quotient, "DIV"),
    ),
]


def _grow(net, kind=None):
    if kind is None and net.size(0, 2) == 0:
        (grow, kind), types = net.pick(_FAVOURED), ("float32",)
    else:
        kind = kind or net.pick(list(GROWERS))
        grow, types = GROWERS[kind]
    suitable = [tensor for tensor in net.pool if tensor.dtype in types]
    before = len(net.ops)
    try:
        results = grow(net, kind, suitable[-1] if net.size(0, 3) else net.pick(suitable))
        results = results if isinstance(results, list) else [results]
        need(all(0 < t.size <= MAX_SIZE and 0 < len(t.shape) <= 4 for t in results))
    except Unsuitable:
        del net.ops[before:]
        return False
    net.pool += results
    return True


def random_graph(seed, kind=None):
    """A model of several ops or, given a kind, one that ends in an op of that kind."""
    net = Drawing(seed)
    net.pool = [net.input([2, 4], "flags", "bool"), net.input([4], "counts", "int32")]
    net.pool += [net.input([4, 4], "y"), net.input([1, 6, 6, 4])]
    if kind:
        while not _grow(net, kind):
            net.pool.insert(0, net.pool.pop())
    while not kind and len(net.ops) < 4 + seed % 16:
        _grow(net)
    read = {tensor for op in net.ops for tensor in op.operands}
    made = [tensor for tensor in net.pool if tensor not in net.inputs]
    net.inputs = [tensor for tensor in net.inputs if tensor in read]
    return net.model(*(t for t in made if t not in read or net.size(0, 7) == 0))


def random_inputs(model, random):
    draw = {"bool": lambda s: random.random(s) < 0.5, "int32": lambda s: random.integers(-4, 5, s)}
    return [
        np.asarray(draw.get(t.dtype, lambda s: 2 * random.standard_normal(s))(t.shape), t.dtype)
        for t in model.subgraphs[0].inputs
    ]
