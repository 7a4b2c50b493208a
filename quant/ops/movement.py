"""Ops that rearrange, repeat or pad all the values of one tensor."""

from __future__ import annotations

from fractions import Fraction
from functools import partial
from math import prod

import numpy as np

from quant.ir.graph import Op, Shape
from quant.ir.grid import Array
from quant.ir.options import Blocks, IndexType, MirrorPad, Squeeze
from quant.ops.chain import Chain, picking
from quant.ops.common import (
    at,
    in_int16,
    is_static_float,
    moving,
    no_slope,
    numbers,
    same_channels,
    same_channels_if,
    same_shape,
    unchanged,
)
from quant.ops.definition import ChannelMap, Domain, IntegerKernel, OpDef, Rewrite
from quant.ops.piecewise import as_single_paddings


def _reshape_shape(op: Op) -> list[Shape]:
    if len(op.operands) < 2 or len(op.input(1).shape) != 1:
        return [op.output.shape]  # old files keep the sizes in the options
    sizes = numbers(op, 1)
    return [tuple(op.input(0).size // (-prod(sizes) or 1) if n < 0 else n for n in sizes)]


def _squeeze_shape(op: Op) -> list[Shape]:
    shape = op.input(0).shape
    axes = {axis % len(shape) for axis in op.options_as(Squeeze).squeeze_dims or ()}
    return [tuple(n for axis, n in enumerate(shape) if (axis not in axes if axes else n != 1))]


def _expanded_shape(op: Op) -> list[Shape]:
    shape = op.input(0).shape
    axis = numbers(op, 1)[0] % (len(shape) + 1)
    return [(*shape[:axis], 1, *shape[axis:])]


def _padded_shape(op: Op) -> list[Shape]:
    amounts = numbers(op, 1)
    return [tuple(map(sum, zip(op.input(0).shape, amounts[::2], amounts[1::2], strict=True)))]


def _depth_shape(op: Op, power: int) -> list[Shape]:
    batch, height, width, depth = op.input(0).shape
    factor = Fraction(op.options_as(Blocks).block_size) ** power
    return [(batch, int(height * factor), int(width * factor), int(depth / factor**2))]


def _batch_shape(op: Op, splits: bool) -> list[Shape]:
    (batch, *sides), blocks, edges = op.input(0).shape, numbers(op, 1), numbers(op, 2)
    for axis, block in enumerate(blocks):
        edge = edges[2 * axis] + edges[2 * axis + 1]
        sides[axis] = (sides[axis] + edge) // block if splits else sides[axis] * block - edge
    return [(batch * prod(blocks) if splits else batch // prod(blocks), *sides)]


def _pad(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    sizes = zip(xs[1][:, 0], xs[0].shape, strict=True)
    return [g[tuple(slice(before, before + size) for before, size in sizes)]]


def _padded_channels(op: Op) -> ChannelMap | None:
    amounts = op.input(1)
    return ChannelMap([(op.input(0), int(amounts.values[-1, 0]))]) if amounts.is_constant else None


def _keeps_last_axis(op: Op) -> bool:
    return numbers(op, 1)[-1] in (-1, len(op.input(0).shape) - 1)


def _as_depth_transposition(op: Op, spreads: bool) -> list[Op] | None:
    if not is_static_float(op):
        return None
    chain, block = Chain(op.output), op.options_as(Blocks).block_size
    batch, height, width, depth = (op.input(0) if spreads else op.output).shape
    deep = (batch * height, width, block, depth // block)
    wide = (batch * height, block, width, depth // block)
    blocks = chain.reshape("blocks", op.input(0), deep if spreads else wide)
    return chain.finish(chain.transposed(blocks, 0, 2, 1, 3))


def _as_batch_transposition(op: Op, splits: bool) -> list[Op] | None:
    """The ops that TensorFlow puts around a dilated convolution."""
    if not op.input(2).is_constant:
        return None
    chain, blocks, edges = (
        Chain(op.output),
        op.input(1).values.tolist(),
        op.input(2).values.tolist(),
    )
    space, batch = (op.input(0), op.output) if splits else (op.output, op.input(0))
    sides = [size for pair in zip(batch.shape[1:-1], blocks, strict=True) for size in pair]
    spatial = [space.shape[0], *sides, space.shape[-1]]
    order = [*range(2, len(sides) + 1, 2), 0, *range(1, len(sides), 2), len(sides) + 1]
    if splits:
        whole = chain.padded(space, [[0, 0], *edges, [0, 0]])
        return chain.finish(chain.transposed(chain.shaped(whole, *spatial), *order))
    parts = chain.shaped(batch, *(spatial[axis] for axis in order))
    whole = chain.transposed(parts, *np.argsort(order).tolist())
    whole = chain.shaped(whole, spatial[0], *np.multiply(sides[::2], blocks).tolist(), spatial[-1])
    bounds = [[0, *(edge[0] for edge in edges), 0], space.shape]
    return chain.finish(chain.moved("SLICE", whole, bounds, space.shape))


def _as_reshape(op: Op) -> list[Op]:
    return Chain(op.output).finish(op.input(0))


def _as_tiling(op: Op) -> list[Op]:
    chain, source, shape = Chain(op.output), op.input(0), op.output.shape
    source = chain.shaped(source, *[1] * (len(shape) - len(source.shape)), *source.shape)
    return chain.finish(chain.moved("TILE", source, [np.floor_divide(shape, source.shape)], shape))


def _as_broadcasts(op: Op) -> list[Op]:
    chain, tensor, old = Chain(op.output), op.input(0), op.input(0).shape
    for axis, size in enumerate(op.output.shape):
        if size > old[axis]:
            shape = tensor.size // prod(old[axis:]), size // old[axis], prod(old[axis:])
            rows = chain.shaped(tensor, shape[0], 1, shape[2])
            tensor = chain.moved("BROADCAST_TO", rows, [shape], shape)
    return chain.finish(tensor)


def _as_swaps(op: Op) -> list[Op] | None:
    """Any order of any number of axes, by bringing them forward one at a time."""
    if not op.input(1).is_constant:
        return None
    chain, tensor, sizes = Chain(op.output), op.input(0), op.input(0).shape
    left, done = list(range(len(sizes))), 1
    for axis in (op.input(1).values % len(sizes)).tolist():
        passed = prod(sizes[other] for other in left[: left.index(axis)])
        left.remove(axis)
        if passed > 1 and sizes[axis] > 1:
            rest = tensor.size // (done * passed * sizes[axis])
            tensor = chain.transposed(
                chain.shaped(tensor, done, passed, sizes[axis], rest), 0, 2, 1, 3
            )
        done *= sizes[axis]
    return chain.finish(tensor)


def _as_reversed_slices(op: Op) -> list[Op] | None:
    if not op.input(1).is_constant:
        return None
    shape = op.input(0).shape
    return picking(op, {axis % len(shape): range(shape[axis])[::-1] for axis in numbers(op, 1)})


def as_padded_rows(op: Op) -> list[Op] | None:
    """The same PAD of an image, in a shape that a compiler will not merge into the next op."""
    if op.kind != "PAD" or not op.input(1).is_constant or op.input(1).values[::3].any():
        return None
    chain, (batch, height, width, depth) = Chain(op.output), op.input(0).shape
    _, rows, columns, _ = op.input(1).values
    flat = chain.shaped(op.input(0), 1, batch, height, width * depth)
    amounts = [[0, 0], [0, 0], rows.tolist(), (columns * depth).tolist()]
    return chain.finish(chain.padded(flat, amounts))


def _depth_blocks(spreads: bool) -> OpDef:
    transposition = partial(_as_depth_transposition, spreads=spreads)
    return OpDef(
        options=Blocks,
        shape=partial(_depth_shape, power=1 if spreads else -1),
        gradient="by position",
        integer=moving(),
        rewrites=(Rewrite(transposition, in_int16),),
        fallbacks=(transposition,),
    )


def _batch_blocks(splits: bool) -> OpDef:
    return OpDef(
        shape=partial(_batch_shape, splits=splits),
        gradient="by position",
        integer=moving(int16_version=4),
        channels=same_channels,
        fallbacks=(partial(_as_batch_transposition, splits=splits),),
    )


_sizes = at(1, lambda op: Domain(sizes=op.output.shape))
_reshape = partial(
    OpDef,
    roles=("reshape", "linear"),
    gradient=unchanged,
    integer=moving(int8_version=1, int16_version=1),
    channels=lambda op: ChannelMap([(op.input(0), 0)], repeated=True),
    carries="all",
)
_padding = partial(
    OpDef,
    shape=_padded_shape,
    gradient=_pad,
    integer=moving(int16_version=3),
    fallbacks=(as_single_paddings,),
)
_repeating = partial(OpDef, gradient="by position", integer=moving(int8_version=3, int16_version=3))

DEFINITIONS = {
    "RESHAPE": _reshape(shape=_reshape_shape, domain=_sizes),
    "SQUEEZE": _reshape(options=Squeeze, shape=_squeeze_shape, fallbacks=(_as_reshape,)),
    "EXPAND_DIMS": _reshape(shape=_expanded_shape, fallbacks=(_as_reshape,)),
    "TRANSPOSE": OpDef(
        roles=("linear", "transposition"),
        shape=lambda op: [tuple(op.input(0).shape[axis] for axis in numbers(op, 1))],
        gradient=lambda op, g, y, xs: [g.transpose(np.argsort(xs[1] % g.ndim))],
        integer=moving(int16_version=5),
        channels=same_channels_if(_keeps_last_axis),
        carries="all",
        fallbacks=(_as_swaps,),
    ),
    "PAD": _padding(channels=_padded_channels, carries="some"),
    "PADV2": _padding(),
    "MIRROR_PAD": _padding(options=MirrorPad, channels=same_channels_if(bool)),
    "TILE": _repeating(
        shape=lambda op: [tuple(np.multiply(op.input(0).shape, numbers(op, 1)).tolist())],
        channels=same_channels_if(bool),
        carries="all",
        fallbacks=(_as_broadcasts,),
    ),
    "BROADCAST_TO": _repeating(
        shape=lambda op: [tuple(numbers(op, 1))],
        domain=_sizes,
        carries="all",
        first_version=2,
        fallbacks=(_as_tiling,),
    ),
    "FILL": _repeating(shape=lambda op: [tuple(numbers(op, 0))]),
    "REVERSE_V2": OpDef(
        shape=same_shape,
        gradient="by position",
        integer=moving(int8_version=3, int16_version=1),
        fallbacks=(_as_reversed_slices,),
    ),
    "DEPTH_TO_SPACE": _depth_blocks(spreads=True),
    "SPACE_TO_DEPTH": _depth_blocks(spreads=False),
    "SPACE_TO_BATCH_ND": _batch_blocks(splits=True),
    "BATCH_TO_SPACE_ND": _batch_blocks(splits=False),
    "SHAPE": OpDef(
        options=IndexType,
        shape=lambda op: [(len(op.input(0).shape),)],
        gradient=no_slope,
        integer=IntegerKernel(scale="index", int8_version=1, int16_version=1),
    ),
}
