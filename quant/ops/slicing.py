"""Ops that take tensors apart, or put them together."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from quant.ir.graph import Op, Shape
from quant.ir.grid import Array
from quant.ir.options import Concatenation, Pack, Split, StridedSlice, Unpack
from quant.ops.chain import Chain, picking
from quant.ops.common import moving, numbers, same_channels_if, same_shape
from quant.ops.definition import ChannelMap, OpDef

MAX_JOINED = 10  # kMaxInputNum in Micro's concatenation.cc


def _slice_shape(op: Op) -> list[Shape]:
    sizes = numbers(op, 2)
    starts = numbers(op, 1) if -1 in sizes else sizes
    sides = zip(op.input(0).shape, starts, sizes, strict=True)
    return [tuple(side - start if size < 0 else size for side, start, size in sides)]


def subscript(op: Op) -> tuple[Any, ...]:
    """What a STRIDED_SLICE does, as an index for NumPy."""
    options, index = op.options_as(StridedSlice), list[Any]()
    for place, (begin, end, stride) in enumerate(
        zip(*(numbers(op, i) for i in (1, 2, 3)), strict=True)
    ):
        first = None if options.begin_mask >> place & 1 else begin
        last = None if options.end_mask >> place & 1 else end + begin * options.offset
        if options.ellipsis_mask >> place & 1:
            index.append(...)
        elif options.new_axis_mask >> place & 1:
            index.append(None)
        elif options.shrink_axis_mask >> place & 1:
            index.append(first or 0)
        else:
            index.append(slice(first, last, stride))
    return tuple(index)


def _with_side(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if place == axis % len(shape) else n for place, n in enumerate(shape))


def _split_shapes(op: Op) -> list[Shape]:
    (axis,), shape, count = numbers(op, 0), op.input(1).shape, len(op.outputs)
    return [_with_side(shape, axis, shape[axis] // count)] * count


def _uneven_split_shapes(op: Op) -> list[Shape]:
    shape, sizes, (axis,) = op.input(0).shape, numbers(op, 1), numbers(op, 2)
    return [_with_side(shape, axis, shape[axis] - sum(sizes) - 1 if n < 0 else n) for n in sizes]


def _unpacked_shapes(op: Op) -> list[Shape]:
    shape = list(op.input(0).shape)
    count = shape.pop(op.options_as(Unpack).axis)
    return [tuple(shape)] * count


def _packed_shape(op: Op) -> list[Shape]:
    shape = op.input(0).shape
    axis = op.options_as(Pack).axis % (len(shape) + 1)
    return [(*shape[:axis], len(op.inputs), *shape[axis:])]


def _joined_shape(op: Op) -> list[Shape]:
    axis = op.options_as(Concatenation).axis
    if not op.input(0).shape:  # the kernel joins scalars as if they had one value each
        return [(len(op.inputs),)]
    return [_with_side(op.input(0).shape, axis, sum(t.shape[axis] for t in op.operands))]


def _joined_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    axis = op.options_as(Concatenation).axis
    return list(np.split(g, np.cumsum([x.shape[axis] for x in xs[:-1]], dtype=int), axis))


def _joined_channels(op: Op) -> ChannelMap:
    rank = len(op.output.shape)
    along_channels = op.options_as(Concatenation).axis % rank == rank - 1
    sizes = [sum(tensor.shape[-1:]) * along_channels for tensor in op.operands]
    return ChannelMap(list(zip(op.operands, np.cumsum([0, *sizes[:-1]]).tolist(), strict=True)))


def _strides_forwards(op: Op) -> bool:
    options = op.options_as(StridedSlice)
    drops_last = options.shrink_axis_mask >> len(op.input(0).shape) - 1 or options.ellipsis_mask
    return not drops_last and min(numbers(op, 3)) > 0


def _as_plain_slices(op: Op) -> list[Op] | None:
    if not all(tensor.is_constant for tensor in op.operands[1:]):
        return None
    starts = numbers(op, 1)
    return picking(op, dict(enumerate(map(range, starts, np.add(starts, op.output.shape)))))


def _as_strided_slices(op: Op) -> list[Op] | None:
    options, known = op.options_as(StridedSlice), all(t.is_constant for t in op.operands[1:])
    if not known or options.ellipsis_mask or options.new_axis_mask:
        return None
    sides = zip(op.input(0).shape, subscript(op), strict=False)
    return picking(op, {axis: np.arange(side)[index] for axis, (side, index) in enumerate(sides)})


def _as_nested_joins(op: Op) -> list[Op] | None:
    if len(parts := op.operands) <= MAX_JOINED:
        return None
    chain, axis = Chain(op.output), op.options_as(Concatenation).axis % len(op.output.shape)
    while len(parts) > 1:
        starts = range(0, len(parts), MAX_JOINED)
        parts = [chain.joined(parts[start : start + MAX_JOINED], axis) for start in starts]
    chain.ops[-1].options = op.options
    return chain.finish()


_moving = partial(OpDef, gradient="by position")

DEFINITIONS = {
    "SLICE": _moving(
        shape=_slice_shape,
        integer=moving(int16_version=4),
        channels=same_channels_if(bool),
        carries="some",
        fallbacks=(_as_plain_slices,),
    ),
    "STRIDED_SLICE": _moving(
        options=StridedSlice,
        shape=lambda op: [np.broadcast_to(0, op.input(0).shape)[subscript(op)].shape],
        integer=moving(int16_version=2),
        channels=same_channels_if(_strides_forwards),
        carries="some",
        fallbacks=(_as_strided_slices,),
    ),
    "SPLIT": _moving(options=Split, shape=_split_shapes, integer=moving(int16_version=4)),
    "SPLIT_V": _moving(options=Split, shape=_uneven_split_shapes, integer=moving(int16_version=2)),
    "UNPACK": _moving(
        options=Unpack, shape=_unpacked_shapes, integer=moving(int16_version=4), carries="some"
    ),
    "PACK": _moving(
        options=Pack,
        roles=("join",),
        shape=_packed_shape,
        integer=moving(int16_version=3),
        carries="near",
    ),
    "CONCATENATION": OpDef(
        options=Concatenation,
        roles=("join",),
        shape=_joined_shape,
        gradient=_joined_gradient,
        integer=moving(int16_version=3),
        channels=_joined_channels,
        carries="near",
        fallbacks=(_as_nested_joins,),
    ),
    "DYNAMIC_UPDATE_SLICE": _moving(
        roles=("updates slice",), shape=same_shape, integer=moving(int8_version=1, int16_version=4)
    ),
}
