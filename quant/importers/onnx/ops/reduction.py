"""Ops that sum, rank or normalize along axes."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from quant.importers.onnx.builder import MAX_RANK, Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Op, Tensor

_REDUCERS = {
    "ReduceMax": "REDUCE_MAX",
    "ReduceMean": "MEAN",
    "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
    "ReduceSum": "SUM",
}
_ON_BOOLEANS = {"REDUCE_MAX": "REDUCE_ANY", "REDUCE_MIN": "REDUCE_ALL"}


def _axes(node: Node) -> list[int]:
    every = [] if node.attribute("noop_with_empty_axes") else list(range(len(node.x.shape)))
    return node.axes() or every


def _reduced(g: Builder, node: Node, kept: Tensor) -> Tensor:
    axes = [] if node.attribute("keepdims") else _axes(node)
    return g.reshape(kept, [size for axis, size in enumerate(kept.shape) if axis not in axes])


def _reduce(kind: str, g: Builder, node: Node) -> Tensor:
    x, axes = node.x, _axes(node)
    if kind == "MEAN" and not x.is_float:
        total = g.reduce("SUM", x, axes)
        return _reduced(g, node, g.apply("DIV", total, x.size // total.size))
    return _reduced(g, node, g.reduce(_ON_BOOLEANS[kind] if x.dtype == "bool" else kind, x, axes))


def _log_sum_exp(g: Builder, node: Node) -> Tensor:
    axes, limit = _axes(node), float(np.finfo(np.float32).max)
    peak = g.reduce("REDUCE_MAX", node.x, axes)
    peak = g.apply("MINIMUM", g.apply("MAXIMUM", peak, -limit), limit)  # or inf - inf is NaN
    total = g.reduce("SUM", g.apply("EXP", g.sub(node.x, peak)), axes)
    return _reduced(g, node, g.add(g.apply("LOG", total), peak))


def _arg(g: Builder, kind: str, x: Tensor, axis: int) -> Tensor:
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return g.op(kind, [x, axis], shape, "int64", output_type="int64")


def _extreme_index(kind: str, g: Builder, node: Node) -> Tensor:
    axis = node.axis()
    if not node.attribute("select_last_index"):
        return g.reshape(_arg(g, kind, node.x, axis), node.shape)
    size = node.x.shape[axis]
    from_end = _arg(g, kind, g.slice(node.x, {axis: range(size)[::-1]}), axis)
    return g.reshape(g.sub(size - 1, from_end), node.shape)


def _top(g: Builder, node: Node) -> list[Tensor]:
    axis, count = node.axis(), int(node.constant(1).item())
    sign = 1 if node.attribute("largest", 1) else -1
    rows = g.mul(g.move_axis(node.x, axis, -1), sign)
    shape = (*rows.shape[:-1], count)
    values, indices = g.tensor("top", shape, rows.dtype), g.tensor("places", shape, "int32")
    inputs: list[Tensor | None] = [rows, g.constant(count, "int32")]
    g.append(Op("TOPK_V2", inputs, [values, indices]))
    return [g.move_axis(result, -1, axis) for result in (g.mul(values, sign), indices)]


def _cumulative_sum(g: Builder, node: Node) -> Tensor:
    axis = range(len(node.x.shape))[node.constant(1).item()]
    flags = {name: bool(node.attribute(name)) for name in ("exclusive", "reverse")}
    return g.op("CUMSUM", [node.x, axis], node.x.shape, node.x.dtype, **flags)


def softmax(g: Builder, kind: str, x: Tensor, axis: int, flattens: bool) -> Tensor:
    """Before opset 13 these ops flatten all axes from `axis` on."""
    if flattens and prod(x.shape[axis + 1 :]) > 1:
        return g.reshape(
            softmax(g, kind, g.reshape(x, (*x.shape[:axis], -1)), axis, False), x.shape
        )
    rows = g.move_axis(x, axis, -1)
    if kind == "HARDMAX":
        top = g.reshape(_arg(g, "ARG_MAX", rows, len(rows.shape) - 1), (*rows.shape[:-1], 1))
        result = g.cast(g.apply("EQUAL", top, np.arange(rows.shape[-1])), "float32")
    else:
        flat = g.reshape(rows, (-1, x.shape[axis])) if len(x.shape) > MAX_RANK else rows
        result = g.reshape(g.apply(kind, flat), rows.shape)
    return g.move_axis(result, -1, axis)


def _softmax(kind: str, g: Builder, node: Node) -> Tensor:
    if not node.x.shape:
        raise Unsupported("of a scalar")
    return softmax(g, kind, node.x, node.axis(), node.version < 13)


CONVERTERS = {
    **{name: Converter(partial(_reduce, kind)) for name, kind in _REDUCERS.items()},
    "ArgMax": Converter(partial(_extreme_index, "ARG_MAX")),
    "ArgMin": Converter(partial(_extreme_index, "ARG_MIN")),
    "CumSum": Converter(_cumulative_sum),
    "Hardmax": Converter(partial(_softmax, "HARDMAX"), floats=True, folds=False),
    "LogSoftmax": Converter(partial(_softmax, "LOG_SOFTMAX"), floats=True, folds=False),
    "ReduceLogSumExp": Converter(_log_sum_exp, floats=True),
    "Softmax": Converter(partial(_softmax, "SOFTMAX"), floats=True, folds=False),
    "TopK": Converter(_top),
}
