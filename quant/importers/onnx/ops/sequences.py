"""Sequences of tensors, which exist only while the graph is converted."""

from __future__ import annotations

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.ir.graph import Tensor


def _at(g: Builder, node: Node) -> Tensor:
    return node.sequence()[int(node.constant(1).item())]


def _insert(g: Builder, node: Node) -> list[list[Tensor]]:
    items = list(node.sequence())
    (place,) = node.numbers("position") or [len(items)]
    items.insert(place, node.input(1))
    return [items]


def _erase(g: Builder, node: Node) -> list[list[Tensor]]:
    items = list(node.sequence())
    (place,) = node.numbers("position") or [-1]
    del items[place]
    return [items]


def _split(g: Builder, node: Node) -> list[list[Tensor]]:
    x, axis, given = node.x, node.axis(), node.optional(1)
    sizes, whole = node.numbers("split") or [1], x.shape[axis]
    if not given or not given.shape:
        sizes = [min(sizes[0], whole - start) for start in range(0, whole, sizes[0])]
    parts = g.split(x, sizes, axis)
    if given or node.attribute("keepdims"):
        return [parts]
    return [[g.reshape(part, (*x.shape[:axis], *x.shape[axis + 1 :])) for part in parts]]


def _join(g: Builder, node: Node) -> Tensor:
    items, axis = node.sequence(), node.attribute("axis")
    if node.attribute("new_axis"):
        return g.stack(items, axis % (len(items[0].shape) + 1))
    return g.concat(items, axis)


CONVERTERS = {
    "ConcatFromSequence": Converter(_join),
    "SequenceAt": Converter(_at),
    "SequenceConstruct": Converter(lambda g, node: [node.tensors], folds=False, own_types=True),
    "SequenceEmpty": Converter(lambda g, node: [[]], folds=False),
    "SequenceErase": Converter(_erase),
    "SequenceInsert": Converter(_insert, own_types=True),
    "SequenceLength": Converter(lambda g, node: g.constant(len(node.sequence()), "int64")),
    "SplitToSequence": Converter(_split, folds=False),
}
