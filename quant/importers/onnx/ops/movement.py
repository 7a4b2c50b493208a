"""Ops that rearrange values, and those that tell of a shape."""

from __future__ import annotations

import numpy as np

from quant.importers.onnx import tensors
from quant.importers.onnx.builder import MAX_RANK, Builder
from quant.importers.onnx.node import Converter, Node, Value
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor

_LISTED = {"float": "float32", "int": "int64"}


def _constant(g: Builder, node: Node) -> Tensor:
    ((name, attribute),) = node.attributes.items()
    if name == "value":
        return tensors.constant(g.scope, node.shared.file.array(attribute.t))
    if not (dtype := _LISTED.get(name.removeprefix("value_").removesuffix("s"))):
        raise Unsupported(f"with a {name}")
    return Tensor.constant(g.scope, node.attribute(name), dtype)


def _identity(g: Builder, node: Node) -> list[Value | None]:
    return node.inputs


def _shape(g: Builder, node: Node) -> Tensor:
    return g.constant(node.x.shape[node.attribute("start") : node.attribute("end")], "int64")


def _eye(g: Builder, node: Node) -> Tensor:
    return g.constant(np.eye(node.x.shape[0], node.x.shape[1], k=node.attribute("k")), node.dtype)


def _reshape(g: Builder, node: Node) -> Tensor:
    return g.reshape(node.x, node.shape)


def _transpose(g: Builder, node: Node) -> Tensor:
    return g.transpose(node.x, node.attribute("perm", range(len(node.x.shape))[::-1]))


def _split(g: Builder, node: Node) -> list[Tensor]:
    axis, count = node.axis(), len(node.wanted)
    whole = node.x.shape[axis]
    each = -(-whole // count)
    sizes = node.numbers("split") or np.diff(np.minimum(np.arange(count + 1) * each, whole))
    return g.split(node.x, list(map(int, sizes)), axis)


def _slice(g: Builder, node: Node) -> Tensor:
    starts = node.numbers("starts")
    axes, steps = node.axes() or range(len(starts)), node.numbers("steps") or [1] * len(starts)
    picks = {}
    for axis, start, end, step in zip(axes, starts, node.numbers("ends"), steps, strict=True):
        size = node.x.shape[axis]
        picks[axis] = range(size)[max(start, -size) : end : step]
    return g.slice(node.x, picks)


def _tile(g: Builder, node: Node) -> Tensor:
    repeats = node.constant(1)
    return g.op("TILE", [node.x, repeats], node.shape) if (repeats != 1).any() else node.x


def _pad(g: Builder, node: Node) -> Tensor:
    x, mode, rank = node.x, node.attribute("mode"), len(node.x.shape)
    amounts = np.zeros((rank, 2), np.int64)
    amounts[node.axes() or slice(None)] = np.reshape(node.numbers("pads"), (2, -1)).T
    cuts, amounts = np.maximum(-amounts, 0), np.maximum(amounts, 0)

    def cut(t: Tensor) -> Tensor:
        return g.slice(
            t, {a: range(first, t.shape[a] - last) for a, (first, last) in enumerate(cuts)}
        )

    if mode == "constant":
        value = node.optional(2)
        return cut(g.pad(x, amounts.tolist(), value if value and value.size else None))
    x = cut(x)
    mirrors = mode == "reflect" and np.less(amounts.T, x.shape).all()
    if rank <= MAX_RANK and amounts.any() and (mirrors or (mode == "edge" and amounts.max() == 1)):
        shape = amounts.sum(axis=1) + x.shape
        return g.op("MIRROR_PAD", [x, amounts], shape, mode="REFLECT" if mirrors else "SYMMETRIC")
    for axis, amount in enumerate(amounts):
        x = g.take(x, np.pad(np.arange(x.shape[axis]), amount, mode), axis)
    return x


def _depth_to_space(g: Builder, node: Node) -> Tensor:
    x, block = node.x, node.attribute("blocksize")
    if node.attribute("mode") == "CRD":  # PyTorch's pixel shuffle counts channels first
        x = g.take(x, np.arange(x.shape[1]).reshape(-1, block**2).T.ravel(), 1)
    return _on_image(g, "DEPTH_TO_SPACE", x, node)


def _space_to_depth(g: Builder, node: Node) -> Tensor:
    x, block = _on_image(g, "SPACE_TO_DEPTH", node.x, node), node.attribute("blocksize")
    if node.attribute("mode") == "CRD":
        x = g.take(x, np.arange(x.shape[1]).reshape(block**2, -1).T.ravel(), 1)
    return x


def _on_image(g: Builder, kind: str, x: Tensor, node: Node) -> Tensor:
    batch, channels, height, width = node.shape
    shape, block = (batch, height, width, channels), node.attribute("blocksize")
    return g.move_axis(g.op(kind, [g.move_axis(x, 1, -1)], shape, block_size=block), -1, 1)


def _triangle(g: Builder, node: Node) -> Tensor:
    rows, columns = np.indices(node.x.shape[-2:])
    diagonal = g.reshape(g.narrowed(node.optional(1) or g.constant(0, "int32")), ())
    kind = "LESS_EQUAL" if node.attribute("upper") else "GREATER_EQUAL"
    return g.select(g.apply(kind, diagonal, columns - rows), node.x, 0)


CONVERTERS = {
    "Concat": Converter(lambda g, node: g.concat(node.tensors, node.axis()), moves=True),
    "Constant": Converter(_constant, folds=False),
    "DepthToSpace": Converter(_depth_to_space, moves=True),
    "Expand": Converter(lambda g, node: g.broadcast(node.x, node.shape), moves=True),
    "EyeLike": Converter(_eye),
    "Flatten": Converter(_reshape, moves=True),
    "Identity": Converter(_identity, folds=False, own_types=True),
    "Pad": Converter(_pad),
    "Reshape": Converter(_reshape, moves=True),
    "Shape": Converter(_shape, folds=False, own_types=True),
    "Size": Converter(lambda g, node: g.constant(node.x.size, "int64"), own_types=True),
    "Slice": Converter(_slice, moves=True),
    "SpaceToDepth": Converter(_space_to_depth, moves=True),
    "Split": Converter(_split, moves=True),
    "Squeeze": Converter(_reshape, moves=True),
    "Tile": Converter(_tile, moves=True),
    "Transpose": Converter(_transpose, moves=True),
    "Trilu": Converter(_triangle),
    "Unsqueeze": Converter(_reshape, moves=True),
}
