"""Ops that pick rows by indices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from math import prod

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.grid import Array
from quant.ir.options import Gather, OneHot, Reducer
from quant.ops.chain import Chain, picking
from quant.ops.common import at, moving, no_slope, numbers, same_channels, with_integer_weights
from quant.ops.definition import ChannelMap, Domain, Filter, IntegerKernel, OpDef, Rewrite


def _gather_axis(op: Op) -> int:
    return op.options_as(Gather).axis % max(len(op.input(0).shape), 1)


def _gather_shape(op: Op) -> list[Shape]:
    table, ids, axis = op.input(0).shape, op.input(1).shape, _gather_axis(op)
    return [(*table[:axis], *ids[op.options_as(Gather).batch_dims :], *table[axis + 1 :])]


def _gather_nd_shape(op: Op) -> list[Shape]:
    *outer, depth = op.input(1).shape
    return [(*outer, *op.input(0).shape[depth:])]


def _one_hot_shape(op: Op) -> list[Shape]:
    ids = op.input(0).shape
    axis = op.options_as(OneHot).axis % (len(ids) + 1)
    return [(*ids[:axis], *numbers(op, 1), *ids[axis:])]


def _scattered(g: Array, places: Array, table: Array) -> list[Array | None]:
    """`places` are those in the flat table from which the result's values came."""
    totals = np.bincount(places.ravel(), g.ravel(), table.size)
    return [totals.astype(np.float32).reshape(table.shape)]


def _gather_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    (table, ids), batch = xs, op.options_as(Gather).batch_dims
    places, axis = np.arange(table.size).reshape(table.shape), _gather_axis(op) - batch
    picked = [places[index].take(ids[index], axis) for index in np.ndindex(ids.shape[:batch])]
    return _scattered(g, np.array(picked), table)


def _gather_nd_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    table, ids = xs
    return _scattered(
        g, np.arange(table.size).reshape(table.shape)[*np.moveaxis(ids, -1, 0)], table
    )


def _gather_channels(op: Op) -> ChannelMap | None:
    if _gather_axis(op) == len(op.input(0).shape) - 1:
        return None
    return ChannelMap(constants=[0]) if op.input(0).is_constant else same_channels(op)


def _rows_of(table: Tensor, axis: int) -> Domain | None:
    return Domain(rows=table.shape[axis], strict=not table.open_shape) if table.shape else None


def _gather_nd_domain(op: Op) -> Domain:
    return Domain(rows=min(op.input(0).shape[: sum(op.input(1).shape[-1:])], default=None))


def _one_hot_domain(op: Op) -> Domain | None:
    depth = op.input(1)
    return Domain(rows=int(depth.values.max(initial=0))) if depth.is_constant else None


def _embedding_features(op: Op) -> list[tuple[int, bool]]:
    table = op.input(1)
    return [(3, True), (4, table.per_axis or table.dtype == "int4"), (5, table.dtype == "int2")]


def _as_embedding_lookup(op: Op) -> list[Op] | None:
    """GATHER of a table's rows as EMBEDDING_LOOKUP, which takes a scale per row."""
    (table, ids), chain = op.operands, Chain(op.output)
    plain = op.options_as(Gather) == Gather() and ids.dtype == "int32"
    if not (plain and table.is_constant and table.is_float and len(table.shape) == 2):
        return None
    if ids.open_shape:
        return _as_open_lookup(chain, table, ids, (*ids.open_shape, table.shape[1]))
    flat = chain.reshape("ids", ids, (ids.size,))
    rows = chain.add("rows", "EMBEDDING_LOOKUP", [flat, table], (ids.size, table.shape[1]))
    chain.reshape("shaped", rows, op.output.shape)
    return chain.finish()


def _as_open_lookup(chain: Chain, table: Tensor, ids: Tensor, shape: Shape) -> list[Op] | None:
    """RESHAPE works out one open size by itself."""
    if shape.count(-1) > 1:
        return None
    flat = chain.moved("RESHAPE", ids, [[-1]], [ids.size])
    rows = chain.add("rows", "EMBEDDING_LOOKUP", [flat, table], (ids.size, table.shape[1]))
    flat.open_shape, rows.open_shape = (-1,), (-1, table.shape[1])
    chain.moved("RESHAPE", rows, [shape], chain.result.shape)
    return chain.finish()


def _as_gathered_slices(op: Op) -> list[Op] | None:
    known = op.input(1).is_constant and not op.options_as(Gather).batch_dims
    return picking(op, {_gather_axis(op): numbers(op, 1)}) if known else None


def _as_first_axis_gather(op: Op) -> list[Op] | None:
    if op.options_as(Gather).batch_dims or not _gather_axis(op):
        return None
    return _row_gather(op, op.input(0), op.input(1), axis=_gather_axis(op))


def _row_gather(op: Op, table: Tensor, ids: Tensor, axis: int = 0, depth: int = 1) -> list[Op]:
    """A GATHER of a matrix's rows, for indices into `depth` axes from `axis` on."""
    chain, outer, count = Chain(op.output), prod(table.shape[:axis]), ids.size // depth
    size, inner = prod(table.shape[axis : axis + depth]), prod(table.shape[axis + depth :])
    if depth > 1:
        ids = _flat_indices(chain, chain.shaped(ids, count, depth), table.shape[:depth])
    if outer > 1:
        table = chain.transposed(chain.shaped(table, outer, size, inner), 1, 0, 2)
    inputs = [chain.shaped(table, size, outer * inner), chain.shaped(ids, count)]
    rows = chain.add("rows", "GATHER", inputs, (count, outer * inner), Gather(), table.dtype)
    if outer > 1:
        rows = chain.transposed(chain.shaped(rows, count, outer, inner), 1, 0, 2)
    return chain.finish(rows)


def _flat_indices(chain: Chain, ids: Tensor, sizes: Shape) -> Tensor:
    strides = [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if ids.is_constant:
        return chain.constant("flat", ids.values @ strides, "int32")
    terms = chain.apply("MUL", ids, chain.constant("strides", strides, ids.dtype))
    return chain.moved("SUM", terms, [[1]], ids.shape[:1], Reducer())


def as_table_of_codes(op: Op, function: Callable[[Array], Array]) -> list[Op]:
    """For a written op from int8 to int8: its result for each of the 256 codes, picked by code."""
    source, chain = op.input(0), Chain(op.output)
    assert source.grid and op.output.grid
    results = op.output.grid.encode(function(source.grid.decode(np.arange(-128, 128))))
    table = replace(chain.constant("table", results, "int8"), grid=op.output.grid)
    codes = chain.add("codes", "CAST", [source], source.shape, dtype="int32")
    places = chain.apply("ADD", codes, chain.constant("lowest", 128, "int32"))
    codes.open_shape = places.open_shape = source.open_shape
    chain.add("picked", "GATHER", [table, places], source.shape, Gather())
    return chain.finish()


DEFINITIONS = {
    "EMBEDDING_LOOKUP": OpDef(
        roles=("bulk weights", "quick when dynamic"),
        shape=lambda op: [(*op.input(0).shape, *op.input(1).shape[1:])],
        gradient="by position",
        table=1,
        filter=Filter(layout="table", axis=0, int8=(8,), int16=(), hybrid=(2, 4, 8)),
        integer=IntegerKernel(scale="move", int8_version=3, features=_embedding_features),
        domain=at(0, lambda op: _rows_of(op.input(1), 0)),
        fallbacks=(lambda op: _row_gather(op, op.input(1), op.input(0)),),
    ),
    "GATHER": OpDef(
        options=Gather,
        roles=("quick when dynamic",),
        shape=_gather_shape,
        gradient=_gather_gradient,
        table=0,
        integer=moving(int16_version=4),
        channels=_gather_channels,
        domain=at(1, lambda op: _rows_of(op.input(0), _gather_axis(op))),
        carries="some",
        rewrites=(
            Rewrite(_as_embedding_lookup, lambda p: with_integer_weights(p) and not p.is_integer),
        ),
        fallbacks=(_as_gathered_slices, _as_first_axis_gather),
    ),
    "GATHER_ND": OpDef(
        shape=_gather_nd_shape,
        gradient=_gather_nd_gradient,
        table=0,
        integer=moving(int8_version=1, int16_version=3),
        domain=at(1, _gather_nd_domain),
        fallbacks=(
            lambda op: _row_gather(op, op.input(0), op.input(1), depth=op.input(1).shape[-1]),
        ),
    ),
    "ONE_HOT": OpDef(
        options=OneHot, shape=_one_hot_shape, gradient=no_slope, domain=at(0, _one_hot_domain)
    ),
}
