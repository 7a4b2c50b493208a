"""Ops that read or write at indices."""

from __future__ import annotations

from math import prod

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.ops.windows import tap_indices, windows_of
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor
from quant.ir.grid import Array


def _wrapped(g: Builder, indices: Tensor, sizes: Array | int) -> Tensor:
    """As int32, and counted from the start. ONNX counts negative ones from the end."""
    if indices.is_constant:
        if ((indices.values < -sizes) | (indices.values >= sizes)).any():
            raise ValueError("an index is out of range")
        return g.constant(indices.values % sizes, "int32")
    indices = g.narrowed(indices)
    return g.select(g.apply("LESS", indices, 0), g.add(indices, sizes), indices)


def _rows(g: Builder, table: Tensor, places: Tensor) -> Tensor:
    return g.take(table, places.values, 0) if places.is_constant else g.gather(table, places, 0)


def _gather(g: Builder, node: Node) -> Tensor:
    (x, indices), axis = node.tensors, node.axis()
    if indices.is_constant:
        return g.take(x, indices.values, axis)
    # No framework lets an embedding's ids be negative, and LiteRT stops at one that is.
    is_embedding = x.is_constant and x.is_float and len(x.shape) == 2 and not axis
    ids = g.narrowed(indices) if is_embedding else _wrapped(g, indices, x.shape[axis])
    return g.gather(x, ids, axis)


def _element_places(g: Builder, node: Node) -> Tensor:
    """Where in the flat data each of the indices of a GatherElements or ScatterElements points."""
    shape, indices, axis = node.x.shape, node.input(1), node.axis()
    positions = list(np.indices(indices.shape))
    positions[axis] = 0 * positions[axis]
    steps = g.mul(_wrapped(g, indices, shape[axis]), prod(shape[axis + 1 :]))
    return g.reshape(g.add(steps, np.ravel_multi_index(positions, shape)), [-1])


def _tuple_places(g: Builder, node: Node, batch_axes: int = 0) -> tuple[Tensor, Tensor]:
    """The data as rows, and the row to which each tuple of a GatherND or ScatterND points."""
    x, indices = node.x, node.input(1)
    end = batch_axes + indices.shape[-1]
    sizes, batches = x.shape[batch_axes:end], prod(x.shape[:batch_axes])
    if not sizes:
        raise Unsupported("with indices of no axes")
    tuples = _wrapped(g, g.reshape(indices, (batches, -1, len(sizes))), np.array(sizes))
    places = g.constant(np.arange(batches).reshape(-1, 1, 1) * prod(sizes), "int32")
    for axis, column in enumerate(g.split(tuples, [1] * len(sizes), 2)):
        places = g.add(g.mul(column, prod(sizes[axis + 1 :])), places)
    return g.reshape(x, (prod(x.shape[:end]), -1)), g.reshape(places, [-1])


def _gather_elements(g: Builder, node: Node) -> Tensor:
    return g.reshape(_rows(g, g.reshape(node.x, [-1]), _element_places(g, node)), node.shape)


def _gather_tuples(g: Builder, node: Node) -> Tensor:
    rows = _rows(g, *_tuple_places(g, node, node.attribute("batch_dims", 0)))
    return g.reshape(rows, node.shape)


def _scatter(g: Builder, node: Node) -> Tensor:
    if not node.input(1).size:
        return node.x
    if node.kind == "ScatterND":
        rows, places = _tuple_places(g, node)
    else:
        rows, places = g.reshape(node.x, (-1, 1)), _element_places(g, node)
    updates = g.reshape(node.input(2), (places.size, -1))
    reduction = node.attribute("reduction", "none")
    if reduction == "add":
        return g.reshape(g.add(rows, _sums(g, places, updates, rows.shape[0])), node.shape)
    if reduction != "none":
        raise Unsupported(f"with the reduction {reduction}")
    return g.reshape(_overwritten(g, rows, places, updates), node.shape)


def _sums(g: Builder, places: Tensor, updates: Tensor, count: int) -> Tensor:
    shape = count, updates.shape[1]
    return g.op("SCATTER_ND", [g.reshape(places, (-1, 1)), updates, shape], shape, updates.dtype)


def _overwritten(g: Builder, rows: Tensor, places: Tensor, updates: Tensor) -> Tensor:
    """Each row of the result is read from the data or the updates, so values only move."""
    count = rows.shape[0]
    if places.is_constant:
        sources = np.arange(count)
        sources[places.values] = count + np.arange(places.size)
        chosen = g.constant(sources, "int32")
    else:
        later = g.constant(count + np.arange(places.size), "int32")
        written = g.op("UNSORTED_SEGMENT_MAX", [later, places, [count]], [count])
        chosen = g.apply("MAXIMUM", written, np.arange(count))
    return _rows(g, g.concat([rows, updates], 0), chosen)


def _unpool(g: Builder, node: Node) -> Tensor:
    if node.optional(2):
        raise Unsupported(
            "with an output_shape, which onnxruntime and the standard read differently"
        )
    size = prod(node.shape)
    zeros = g.op("TILE", [g.constant([[0]]), [size, 1]], (size, 1))
    places, updates = g.reshape(g.narrowed(node.input(1)), [-1]), g.reshape(node.x, (-1, 1))
    return g.reshape(_overwritten(g, zeros, places, updates), node.shape)


def _columns_to_image(g: Builder, node: Node) -> Tensor:
    sides, block = (tuple(node.constant(place).tolist()) for place in (1, 2))
    windows = windows_of(node, Tensor("", (1, 1, *sides)), block)
    padded = [window.before + window.size + window.after for window in windows]
    taps = tap_indices([window.indices + window.before for window in windows])
    places = g.constant(np.ravel_multi_index(taps, padded).T, "int32")
    sums = _sums(g, places, g.move_axis(g.reshape(node.x, (-1, places.size)), 0, 1), prod(padded))
    whole = g.reshape(g.move_axis(sums, 1, 0), (node.x.shape[0], -1, *padded))
    return g.slice(whole, {a: range(w.before, w.before + w.size) for a, w in enumerate(windows, 2)})


def _one_hot(g: Builder, node: Node) -> Tensor:
    depth, indices = int(node.constant(1).item()), g.narrowed(node.x)
    indices = g.select(g.apply("LESS", indices, 0), g.add(indices, depth), indices)
    hits = g.apply("EQUAL", g.reshape(indices, (*indices.shape, 1)), np.arange(depth))
    off, on = (g.reshape(value, ()) for value in g.split(node.input(2), [1, 1], 0))
    return g.move_axis(g.select(hits, on, off), -1, node.attribute("axis"))


def _compress(g: Builder, node: Node) -> Tensor:
    flat = node.attribute("axis") is None
    x = g.reshape(node.x, [-1]) if flat else node.x
    return g.take(x, np.flatnonzero(node.constant(1)), 0 if flat else node.axis())


def _reverse_sequence(g: Builder, node: Node) -> Tensor:
    batch_axis, x = node.attribute("batch_axis"), node.x
    steps, batch = x.shape[1 - batch_axis], x.shape[batch_axis]
    times, lengths = np.arange(steps)[:, None], g.narrowed(node.input(1))
    sources = g.select(g.apply("GREATER", lengths, times), g.sub(lengths, times + 1), times)
    places = g.add(g.mul(sources, batch), np.arange(batch))
    ordered = g.move_axis(x, batch_axis, 1)
    rows = g.gather(g.reshape(ordered, (steps * batch, -1)), places, 0)
    return g.move_axis(g.reshape(rows, ordered.shape), 1, batch_axis)


CONVERTERS = {
    "Col2Im": Converter(_columns_to_image, floats=True),
    "MaxUnpool": Converter(_unpool, floats=True),
    "Compress": Converter(_compress),
    "Gather": Converter(_gather, moves=True),
    "GatherElements": Converter(_gather_elements),
    "GatherND": Converter(_gather_tuples),
    "OneHot": Converter(_one_hot),
    "ReverseSequence": Converter(_reverse_sequence),
    "ScatterElements": Converter(_scatter),
    "ScatterND": Converter(_scatter),
}
