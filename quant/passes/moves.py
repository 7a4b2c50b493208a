"""Spells ops that only move values, and that a device lacks, with others that do."""

from __future__ import annotations

from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from quant.backends.litert.schema import options
from quant.backends.micro import MAX_JOINED
from quant.ir.edit import Chain
from quant.ir.graph import Op, Tensor

_MAX_SLICES = 256


def moved(
    chain: Chain, kind: str, tensor: Tensor, constants: list[Any], shape: Any, opts: Any = None
) -> Tensor:
    """An op on one tensor, whose other operands are int32 constants."""
    role = f"{kind.lower()}{len(chain.ops)}"
    operands = [chain.constant(f"{role}_{i}", c, "int32") for i, c in enumerate(constants)]
    result = chain.add(role, kind, [tensor, *operands], tuple(map(int, shape)), opts)
    result.dtype = tensor.dtype
    return result


def shaped(chain: Chain, tensor: Tensor, *shape: int) -> Tensor:
    if tensor.is_constant:
        return chain.constant(f"shaped{len(chain.ops)}", tensor.values.reshape(shape), tensor.dtype)
    return chain.reshape(f"shaped{len(chain.ops)}", tensor, shape)


def transposed(chain: Chain, tensor: Tensor, *order: int) -> Tensor:
    if list(order) == sorted(order):
        return tensor
    return moved(chain, "TRANSPOSE", tensor, [order], [tensor.shape[axis] for axis in order])


def padded(chain: Chain, tensor: Tensor, amounts: list[list[int]], kind: str = "PAD") -> Tensor:
    if not np.any(amounts):
        return tensor
    opts = options("MirrorPad", mode=1) if kind == "MIRROR_PAD" else None
    return moved(chain, kind, tensor, [amounts], np.sum(amounts, axis=1) + tensor.shape, opts)


def finished(chain: Chain, tensor: Tensor) -> list[Op]:
    """The ops, with the tensor in the result's shape."""
    if not chain.ops or tensor.shape != chain.result.shape:
        moved(chain, "RESHAPE", tensor, [chain.result.shape], chain.result.shape)
    return chain.finish()


def _joined(chain: Chain, parts: list[Tensor], axis: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    opts = options("Concatenation", axis=axis)
    result = chain.add(f"joined{len(chain.ops)}", "CONCATENATION", parts, tuple(shape), opts)
    result.dtype = parts[0].dtype
    return result


def taken(chain: Chain, tensor: Tensor, axis: int, indices: Any) -> Tensor | None:
    """The values at known indices of one axis. None if that needs too many slices."""
    picks, size = np.ravel(indices).tolist(), tensor.shape[axis]
    if picks == list(range(size)):
        return tensor
    outer, inner = prod(tensor.shape[:axis]), prod(tensor.shape[axis + 1 :])
    # NPUs stride along the height and the width, so the axis becomes the width.
    rows, steps = shaped(chain, tensor, 1, outer, size, inner), set(np.diff(picks).tolist())
    breaks = [place for place, step in enumerate(np.diff(picks), 1) if step != 1]
    if picks == np.repeat(range(size), copies := len(picks) // size).tolist():
        result = moved(chain, "TILE", rows, [[1, 1, 1, copies]], (1, outer, size, inner * copies))
    elif len(steps) == 1 and min(steps) > 1:
        bounds = [[0, 0, picks[0], 0], [1, outer, picks[-1] + 1, inner], [1, 1, min(steps), 1]]
        shape = 1, outer, len(picks), inner
        result = moved(chain, "STRIDED_SLICE", rows, bounds, shape, options("StridedSlice"))
    elif len(breaks) < _MAX_SLICES:
        parts = []
        for start, end in pairwise([0, *breaks, len(picks)]):
            shape = 1, outer, end - start, inner
            parts.append(moved(chain, "SLICE", rows, [[0, 0, picks[start], 0], shape], shape))
        result = _joined(chain, parts, 2)
    else:
        return None
    return shaped(chain, result, *tensor.shape[:axis], len(picks), *tensor.shape[axis + 1 :])


def source_positions(op: Op, axis: int) -> Any:
    """For a resize: the input's side, and where in it each output row or column lies."""
    old, new, opts = op.input(0).shape[axis], op.output.shape[axis], op.options
    corners = opts.alignCorners and new > 1
    scale = np.float32(old - corners) / np.float32(new - corners)  # as the kernels round it
    return old, (np.arange(new, dtype=np.float32) + np.float32(opts.halfPixelCenters / 2)) * scale


def _picked_indices(op: Op) -> dict[int, Any] | None:
    """By axis, the indices that an op picks, if they are known before it runs."""
    shape, opts = op.input(0).shape, op.options
    if not all(tensor.is_constant for tensor in op.operands[1:]):
        return None
    numbers = [tensor.values.ravel().tolist() for tensor in op.operands[1:]]
    if op.kind == "GATHER" and not opts.batchDims:
        return {opts.axis % len(shape): numbers[0]}
    if op.kind == "REVERSE_V2":
        return {axis % len(shape): range(shape[axis])[::-1] for axis in numbers[0]}
    if op.kind == "SLICE":
        return dict(enumerate(map(range, numbers[0], np.add(numbers[0], op.output.shape))))
    if op.kind == "RESIZE_NEAREST_NEIGHBOR":
        places = {axis: source_positions(op, axis) for axis in (1, 2)}
        nudge = np.float32(opts.alignCorners / 2)
        return {a: np.minimum(at + nudge, old - 1).astype(int) for a, (old, at) in places.items()}
    if op.kind != "STRIDED_SLICE" or opts.ellipsisMask or opts.newAxisMask or opts.offset:
        return None
    picks: dict[int, Any] = {}
    for axis, (begin, end, stride) in enumerate(zip(*numbers, strict=True)):
        first = None if opts.beginMask >> axis & 1 else begin
        last = None if opts.endMask >> axis & 1 else end
        whole = range(shape[axis])
        picks[axis] = (
            [whole[first or 0]] if opts.shrinkAxisMask >> axis & 1 else whole[first:last:stride]
        )
    return picks


def as_slices(op: Op) -> list[Op] | None:
    kinds = "GATHER", "REVERSE_V2", "SLICE", "STRIDED_SLICE", "RESIZE_NEAREST_NEIGHBOR"
    if op.kind not in kinds or (picks := _picked_indices(op)) is None:
        return None
    chain, tensor = Chain(op.output), op.input(0)
    for axis, indices in picks.items():
        if (part := taken(chain, tensor, axis, indices)) is None:
            return None
        tensor = part
    return finished(chain, tensor)


def as_row_gather(op: Op) -> list[Op] | None:
    """Lookups, and gathers along other axes, as a GATHER of a matrix's rows."""
    if op.kind not in ("EMBEDDING_LOOKUP", "GATHER_ND", "GATHER"):
        return None
    chain = Chain(op.output)
    table, ids = op.operands[:: -1 if op.kind == "EMBEDDING_LOOKUP" else 1]
    axis, depth = 0, ids.shape[-1] if op.kind == "GATHER_ND" else 1
    if op.kind == "GATHER" and (
        op.options.batchDims or not (axis := op.options.axis % len(table.shape))
    ):
        return None
    outer, count = prod(table.shape[:axis]), ids.size // depth
    size, inner = prod(table.shape[axis : axis + depth]), prod(table.shape[axis + depth :])
    if depth > 1:
        ids = _flat_indices(chain, shaped(chain, ids, count, depth), table.shape[:depth])
    if outer > 1:
        table = transposed(chain, shaped(chain, table, outer, size, inner), 1, 0, 2)
    inputs = [shaped(chain, table, size, outer * inner), shaped(chain, ids, count)]
    rows = chain.add("rows", "GATHER", inputs, (count, outer * inner), options("Gather"))
    rows.dtype = table.dtype
    if outer > 1:
        rows = transposed(chain, shaped(chain, rows, count, outer, inner), 1, 0, 2)
    return finished(chain, rows)


def _flat_indices(chain: Chain, ids: Tensor, sizes: tuple[int, ...]) -> Tensor:
    strides = [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    if ids.is_constant:
        return chain.constant("flat", ids.values @ strides, "int32")
    terms = chain.apply("MUL", ids, chain.constant("strides", strides, ids.dtype))
    terms.dtype = ids.dtype
    return moved(chain, "SUM", terms, [[1]], ids.shape[:1], options("Reducer"))


def as_tiling(op: Op) -> list[Op] | None:
    if op.kind != "BROADCAST_TO":
        return None
    chain, source, shape = Chain(op.output), op.input(0), op.output.shape
    source = shaped(chain, source, *[1] * (len(shape) - len(source.shape)), *source.shape)
    return finished(
        chain, moved(chain, "TILE", source, [np.floor_divide(shape, source.shape)], shape)
    )


def as_broadcasts(op: Op) -> list[Op] | None:
    if op.kind != "TILE":
        return None
    chain, tensor, old = Chain(op.output), op.input(0), op.input(0).shape
    for axis, size in enumerate(op.output.shape):
        if size > old[axis]:
            shape = tensor.size // prod(old[axis:]), size // old[axis], prod(old[axis:])
            rows = shaped(chain, tensor, shape[0], 1, shape[2])
            tensor = moved(chain, "BROADCAST_TO", rows, [shape], shape)
            chain.ops[-1].version = 2  # LiteRT has no first version of it
    return finished(chain, tensor)


def as_nested_joins(op: Op) -> list[Op] | None:
    if op.kind != "CONCATENATION" or len(parts := op.operands) <= MAX_JOINED:
        return None
    chain, axis = Chain(op.output), op.options.axis % len(op.output.shape)
    while len(parts) > 1:
        starts = range(0, len(parts), MAX_JOINED)
        parts = [_joined(chain, parts[start : start + MAX_JOINED], axis) for start in starts]
    chain.ops[-1].options = op.options
    return chain.finish()


def as_swaps(op: Op) -> list[Op] | None:
    """Any order of any number of axes, by bringing them forward one at a time."""
    if op.kind != "TRANSPOSE" or not op.input(1).is_constant:
        return None
    chain, tensor, sizes = Chain(op.output), op.input(0), op.input(0).shape
    left, done = list(range(len(sizes))), 1
    for axis in (op.input(1).values % len(sizes)).tolist():
        passed = prod(sizes[other] for other in left[: left.index(axis)])
        left.remove(axis)
        if passed > 1 and sizes[axis] > 1:
            rest = tensor.size // (done * passed * sizes[axis])
            tensor = transposed(
                chain, shaped(chain, tensor, done, passed, sizes[axis], rest), 0, 2, 1, 3
            )
        done *= sizes[axis]
    return finished(chain, tensor)


def as_block_transposition(op: Op) -> list[Op] | None:
    """The ops that TensorFlow puts around a dilated convolution."""
    if op.kind not in ("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND") or not op.input(2).is_constant:
        return None
    chain, splits = Chain(op.output), op.kind == "SPACE_TO_BATCH_ND"
    blocks, edges = op.input(1).values.tolist(), op.input(2).values.tolist()
    space, batch = (op.input(0), op.output) if splits else (op.output, op.input(0))
    sides = [size for pair in zip(batch.shape[1:-1], blocks, strict=True) for size in pair]
    spatial = [space.shape[0], *sides, space.shape[-1]]
    order = [*range(2, len(sides) + 1, 2), 0, *range(1, len(sides), 2), len(sides) + 1]
    if splits:
        whole = padded(chain, space, [[0, 0], *edges, [0, 0]])
        return finished(chain, transposed(chain, shaped(chain, whole, *spatial), *order))
    parts = shaped(chain, batch, *(spatial[axis] for axis in order))
    whole = transposed(chain, parts, *np.argsort(order).tolist())
    whole = shaped(chain, whole, spatial[0], *np.multiply(sides[::2], blocks).tolist(), spatial[-1])
    bounds = [[0, *(edge[0] for edge in edges), 0], space.shape]
    return finished(chain, moved(chain, "SLICE", whole, bounds, space.shape))


def as_broadcast_select(op: Op) -> list[Op] | None:
    """SELECT matches a short condition with the first axis, and SELECT_V2 with the last."""
    if op.kind != "SELECT":
        return None
    chain, condition = Chain(op.output), op.input(0)
    missing = len(op.output.shape) - len(condition.shape)
    condition = shaped(chain, condition, *condition.shape, *[1] * missing)
    chain.add("select", "SELECT_V2", [condition, *op.operands[1:]], op.output.shape)
    return chain.finish()
