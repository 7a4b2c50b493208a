"""Ops that combine the values along some axes."""

from __future__ import annotations

from functools import partial

import numpy as np

from quant.ir.graph import Op, Shape
from quant.ir.grid import Array
from quant.ir.options import Cumsum, IndexType, Reducer
from quant.ops.chain import Chain
from quant.ops.common import (
    axes_of,
    if_operands_are,
    moving,
    no_slope,
    numbers,
    same_channels_if,
    same_shape,
)
from quant.ops.definition import IntegerKernel, OpDef


def _kept_shape(shape: Shape, axes: set[int]) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def _shape(op: Op) -> list[Shape]:
    shape, axes = op.input(0).shape, axes_of(op)
    if op.options_as(Reducer).keep_dims:
        return [_kept_shape(shape, axes)]
    return [tuple(size for axis, size in enumerate(shape) if axis not in axes)]


def _unreduced(values: Array, xs: list[Array]) -> Array:
    return values.reshape(_kept_shape(xs[0].shape, set((np.ravel(xs[1]) % xs[0].ndim).tolist())))


def _sum_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [np.broadcast_to(_unreduced(g, xs), xs[0].shape)]


def _mean_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return _sum_gradient(op, g * (g.size / xs[0].size), y, xs)


def _extreme_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [_unreduced(g, xs) * (xs[0] == _unreduced(y, xs))]


def _running_sum_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    options, axis = op.options_as(Cumsum), xs[1].item()
    total = g.cumsum(axis) if options.reverse else np.flip(np.flip(g, axis).cumsum(axis), axis)
    return [total - g * options.exclusive]


def _top_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    result = np.zeros_like(xs[0])
    np.put_along_axis(result, np.argsort(-xs[0], kind="stable")[..., : g.shape[-1]], g, -1)
    return [result]


def _as_scaled_sum(op: Op) -> list[Op] | None:
    if not op.output.is_float:
        return None
    chain = Chain(op.output)
    total = chain.add("total", "SUM", op.inputs, op.output.shape, op.options)
    chain.with_number("MUL", total, op.output.size / op.input(0).size)
    return chain.finish()


def _as_largest_of_last_axis(op: Op, negated: bool) -> list[Op] | None:
    chain, source = Chain(op.output), op.input(0)
    if not op.input(1).is_constant or not source.is_float:
        return None
    (axis,), last = axes_of(op), len(source.shape) - 1
    if axis == last and not negated:
        return None
    if negated:
        source = chain.with_number("MUL", source, -1)
    source = chain.transposed(source, *np.delete(range(last + 1), axis).tolist(), axis)
    chain.moved("ARG_MAX", source, [last], source.shape[:-1], op.options_as(IndexType))
    return chain.finish()


def _as_extreme_of_columns(op: Op) -> list[Op] | None:
    """An NPU compares whole rows of channels at once, and not the channels of one row."""
    source, chain = op.input(0), Chain(op.output)
    if not op.input(1).is_constant or axes_of(op) != {len(source.shape) - 1} or op.output.size < 2:
        return None
    rows = chain.shaped(source, 1, op.output.size, source.shape[-1])
    return chain.finish(
        chain.moved(op.kind, chain.transposed(rows, 0, 2, 1), [[1]], (1, op.output.size), Reducer())
    )


def _position(negated: bool) -> OpDef:
    return OpDef(
        options=IndexType,
        shape=_shape,
        gradient=no_slope,
        integer=IntegerKernel(scale="index"),
        fallbacks=(partial(_as_largest_of_last_axis, negated=negated),),
    )


_reducer = partial(OpDef, options=Reducer, shape=_shape)
_across_positions = same_channels_if(lambda op: len(op.input(0).shape) - 1 not in axes_of(op))
_summing = partial(
    _reducer,
    roles=("sum", "linear"),
    channels=_across_positions,
    non_negative=if_operands_are,
    carries="some",
)
_extreme = partial(
    _reducer,
    gradient=_extreme_gradient,
    fallbacks=(_as_extreme_of_columns,),
    integer=moving(int16_version=3),
    channels=_across_positions,
)

DEFINITIONS = {
    "MEAN": _summing(
        gradient=_mean_gradient,
        integer=IntegerKernel(scale="free", int16_version=3, rescale="each"),
        fallbacks=(_as_scaled_sum,),
    ),
    "SUM": _summing(
        gradient=_sum_gradient, integer=IntegerKernel(scale="free", int16_version=2, rescale="each")
    ),
    "REDUCE_MAX": _extreme(carries="some"),
    "REDUCE_MIN": _extreme(),
    "REDUCE_PROD": _reducer(gradient=lambda op, g, y, xs: [_unreduced(g * y, xs) / xs[0]]),
    **dict.fromkeys(("REDUCE_ALL", "REDUCE_ANY"), _reducer(gradient=no_slope)),
    "CUMSUM": OpDef(options=Cumsum, shape=same_shape, gradient=_running_sum_gradient),
    "TOPK_V2": OpDef(
        roles=("selects",),
        shape=lambda op: [(*op.input(0).shape[:-1], *numbers(op, 1))] * 2,
        gradient=_top_gradient,
        integer=moving(int16_version=3),
    ),
    "ARG_MAX": _position(negated=False),
    "ARG_MIN": _position(negated=True),
}
