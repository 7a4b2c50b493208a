"""Ops that read or write at indices."""

from __future__ import annotations

from math import prod

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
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
    updates, count = g.reshape(node.input(2), (places.size, -1)), rows.shape[0]
    reduction = node.attribute("reduction", "none")
    if reduction == "add":
        inputs = [g.reshape(places, (-1, 1)), updates, rows.shape]
        return g.reshape(
            g.add(rows, g.op("SCATTER_ND", inputs, rows.shape, rows.dtype)), node.shape
        )
    if reduction != "none":
        raise Unsupported(f"with the reduction {reduction}")
    # Each row of the result is read from the data or the updates, so values only move.
    if places.is_constant:
        sources = np.arange(count)
        sources[places.values] = count + np.arange(places.size)
        chosen = g.constant(sources, "int32")
    else:
        later = g.constant(count + np.arange(places.size), "int32")
        written = g.op("UNSORTED_SEGMENT_MAX", [later, places, [count]], [count])
        chosen = g.apply("MAXIMUM", written, np.arange(count))
    return g.reshape(_rows(g, g.concat([rows, updates], 0), chosen), node.shape)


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
    "Compress": Converter(_compress),
    "Gather": Converter(_gather, moves=True),
    "GatherElements": Converter(_gather_elements),
    "GatherND": Converter(_gather_tuples),
    "OneHot": Converter(_one_hot),
    "ReverseSequence": Converter(_reverse_sequence),
    "ScatterElements": Converter(_scatter),
    "ScatterND": Converter(_scatter),
}
