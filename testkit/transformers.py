"""Small transformers, spelled as the exporters spell them."""

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.options import BatchMatMul, Concatenation, Gather, Gelu, Split, StridedSlice, Unpack
from testkit.builder import Builder
from testkit.networks import layer_norm

CUTS = ["SLICE", "STRIDED_SLICE", "GATHER", "UNPACK", "SPLIT"]


def _thirds(net, fused, cut):
    """Of [3, heads, tokens, width]."""
    shape = fused.shape[1:]
    if cut in ("UNPACK", "SPLIT"):
        parts = [Tensor(f"{fused.name}/{i}", (1, *shape)[cut == "UNPACK" :]) for i in range(3)]
        if cut == "UNPACK":
            net.ops.append(Op(cut, [fused], parts, Unpack(num=3)))
        else:
            net.ops.append(Op(cut, [net.constant(0, "int32"), fused], parts, Split(num_splits=3)))
    elif cut == "SLICE":
        parts = [net.op(cut, [fused, [i, 0, 0, 0], [1, *shape]]) for i in range(3)]
    elif cut == "GATHER":
        parts = [net.op(cut, [fused, i], opts=Gather()) for i in range(3)]
    else:
        shrunk = StridedSlice(shrink_axis_mask=1)
        parts = [net.op(cut, [fused, [i], [i + 1], [1]], opts=shrunk) for i in range(3)]
    return [net.reshape(part, shape) for part in parts]


def self_attention(net, x, cut="SLICE", heads=2):
    _, tokens, width = x.shape
    fused = net.reshape(net.dense(x, 3 * width), (tokens, 3, heads, width // heads))
    query, key, value = _thirds(net, net.op("TRANSPOSE", [fused, [1, 2, 0, 3]]), cut)
    query = net.binary("MUL", query, net.constant((width / heads) ** -0.5))
    scores = net.op("BATCH_MATMUL", [query, key], opts=BatchMatMul(adj_y=True))
    mixed = net.op("BATCH_MATMUL", [net.softmax(scores), value], opts=BatchMatMul())
    return net.dense(net.reshape(net.op("TRANSPOSE", [mixed, [1, 0, 2]]), x.shape), width)


def feed_forward(net, x):
    hidden = net.op("GELU", [net.dense(x, 2 * x.shape[-1])], opts=Gelu())
    layer_scale = net.constant(net.random.uniform(0.5, 1, x.shape[-1]))
    return net.binary("MUL", net.dense(hidden, x.shape[-1]), layer_scale)


def block(net, x, style="plain", cut="SLICE", before=True, windows=False):
    """With its norms `before` its two halves, or after them."""

    def attend(x):
        if not windows:
            return self_attention(net, x, cut)
        shifted = net.op("GATHER", [x, np.roll(range(x.shape[1]), 1).tolist()], opts=Gather(axis=1))
        return self_attention(net, shifted, cut)

    for half in (attend, lambda x: feed_forward(net, x)):
        if before:
            x = net.binary("ADD", x, half(layer_norm(net, x, style, 1e-3)))
        else:
            x = layer_norm(net, net.binary("ADD", x, half(x)), style, 1e-3)
    return x


def vision_transformer(seed=0, side=12, width=32, depth=2, outlier=0.0, **spelling):
    """Takes x of [1, side, side, 3]. `outlier` is added to one channel of the stream."""
    net = Builder(seed)
    patches = net.conv(net.input([1, side, side, 3]), width, size=4, stride=4)
    parts = [net.weights(1, 1, width), net.reshape(patches, (1, patches.size // width, width))]
    x = net.op("CONCATENATION", parts, opts=Concatenation(axis=1))
    positions = net.random.normal(size=x.shape) + outlier * (np.arange(width) == 3)
    x = net.binary("ADD", x, net.constant(positions))
    for _ in range(depth):
        x = block(net, x, **spelling)
    x = layer_norm(net, x, spelling.get("style", "plain"), 1e-3)
    return net.model(net.dense(net.op("SLICE", [x, [0, 0, 0], [1, 1, width]]), 10, name="logits"))
