"""Normalizations, in the plain spelling that the engine recognizes."""

from __future__ import annotations

from collections.abc import Sequence

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor


def _per_channel(g: Builder, values: Tensor, rank: int) -> Tensor:
    return g.reshape(values, (-1, *[1] * (rank - 2)))


def _inverse_root(g: Builder, x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return g.apply("RSQRT", g.add(g.reduce("MEAN", g.mul(x, x), axes), epsilon))


def _batch_norm(g: Builder, node: Node) -> Tensor:
    if node.attribute("training_mode") or any(node.wanted[1:]):
        raise Unsupported("in training mode")
    scale, offset, mean, variance = (
        _per_channel(g, t, len(node.x.shape)) for t in node.tensors[1:]
    )
    gain = g.mul(scale, g.apply("RSQRT", g.add(variance, node.attribute("epsilon"))))
    return g.add(g.mul(node.x, gain), g.sub(offset, g.mul(mean, gain)))


def _layer_norm(g: Builder, node: Node) -> list[Tensor | None]:
    x, axes, offset = node.x, range(node.axis(-1), len(node.x.shape)), node.optional(2)
    centres = node.kind == "LayerNormalization"
    mean = g.reduce("MEAN", x, axes) if centres else None
    centred = g.sub(x, mean) if mean else x
    inverse = _inverse_root(g, centred, axes, node.attribute("epsilon", 1e-5))
    result = g.mul(g.mul(centred, inverse), node.input(1))
    result = g.add(result, offset) if offset else result
    return [result, mean, inverse] if centres else [result, inverse]


def _group_norm(g: Builder, node: Node) -> Tensor:
    """An instance norm has a group for each channel."""
    x, (batch, channels) = node.x, node.x.shape[:2]
    groups = node.attribute("num_groups", channels)
    # PyTorch exports a group norm as an instance norm between reshapes. Splitting the channels of
    # the image before those keeps the groups apart from the pixels, and so needs no transposes.
    image = g.origin(x, "RESHAPE")
    if len(image.shape) < 3 or image.shape[0] != batch or image.shape[1] % channels:
        image = x
    grouped = g.reshape(image, (batch, groups, image.shape[1] // groups, -1))
    grouped = image if image.shape[1] == groups else grouped
    axes = range(2, len(grouped.shape))
    centred = g.sub(grouped, g.reduce("MEAN", grouped, axes))
    result = g.mul(centred, _inverse_root(g, centred, axes, node.attribute("epsilon")))
    if node.input(1).size != groups:
        result = g.reshape(result, x.shape)
    scale, offset = (_per_channel(g, t, len(result.shape)) for t in node.tensors[1:])
    return g.reshape(g.add(g.mul(result, scale), offset), x.shape)


def _lp_norm(g: Builder, node: Node) -> Tensor:
    x, axes = node.x, [node.axis()]
    if node.attribute("p") == 1:
        size = g.reduce("SUM", g.apply("ABS", x), axes)
    else:
        size = g.apply("SQRT", g.reduce("SUM", g.mul(x, x), axes))
    return g.apply("DIV", x, g.apply("MAXIMUM", size, 1e-30))  # a vector of zeros stays one


def _response_norm(g: Builder, node: Node) -> Tensor:
    x, size = node.x, node.attribute("size")
    alpha, beta, bias = (
        node.attribute("alpha") / size,
        node.attribute("beta"),
        node.attribute("bias"),
    )
    if size % 2 and len(x.shape) == 4:
        fields = {"radius": size // 2, "bias": bias, "alpha": alpha, "beta": beta}
        image = g.apply("LOCAL_RESPONSE_NORMALIZATION", g.move_axis(x, 1, -1), **fields)
        return g.move_axis(image, -1, 1)
    raise Unsupported("with an even size, or on other than images")


CONVERTERS = {
    "BatchNormalization": Converter(_batch_norm, floats=True, folds=False),
    "GroupNormalization": Converter(_group_norm, floats=True),
    "InstanceNormalization": Converter(_group_norm, floats=True),
    "LRN": Converter(_response_norm, floats=True, folds=False),
    "LayerNormalization": Converter(_layer_norm, floats=True),
    "LpNormalization": Converter(_lp_norm, floats=True, folds=False),
    "RMSNormalization": Converter(_layer_norm, floats=True),
    "SimplifiedLayerNormalization": Converter(_layer_norm, floats=True),
}
