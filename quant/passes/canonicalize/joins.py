"""Moves slices and scales in front of the joins at the end of a graph.

A detector may join boxes in pixels with scores, and only then scale the boxes down. Joined on one
grid, the scores are lost, though every result lies from 0 to 1.
"""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np

from quant.ir.edit import expand
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import Concatenation
from quant.ops.chain import Chain
from quant.ops.roles import filter_of, has_role, has_trained_grids
from quant.ops.slicing import subscript

_ROUNDS = 4  # each takes one join out of a chain of them
_MAX_DEPTH = 64  # of a chain of joins: far above a detector's, and far below Python's recursion


def hoist_over_joins(subgraph: Subgraph) -> None:
    for _ in range(0 if has_trained_grids(subgraph) else _ROUNDS):
        before = [op.signature for op in subgraph.ops]
        expand(subgraph, _Hoisting(subgraph).rule)
        if [op.signature for op in subgraph.ops] == before:
            return


def shallow_producers(subgraph: Subgraph) -> dict[Tensor, Op]:
    """With gaps that end a walk back through a long chain of joins, as unrolled loops leave."""
    producers, depths = subgraph.producers(), dict[Tensor, int]()
    for op in subgraph.ops:
        if has_role(op, "join", "reshape", "transposition"):
            depth = 1 + max(depths.get(tensor, 0) for tensor in op.operands)
            if depth > _MAX_DEPTH:
                del producers[op.output]
            else:
                depths[op.output] = depth
    return producers


def joined_axes(op: Op | None, axis: int) -> list[tuple[Tensor, int]]:
    """The operands of an op that only arranges values, each with the axis that becomes this."""
    if op is None or op.activation != "NONE" or any(t.open_shape for t in op.operands):
        return []
    if op.kind == "CONCATENATION":
        return [(operand, axis) for operand in op.operands]
    if has_role(op, "transposition") and op.input(1).is_constant:
        return [(op.input(0), int(op.input(1).values[axis]) % len(op.output.shape))]
    if not has_role(op, "reshape"):
        return []
    old, new = op.input(0).shape, op.output.shape
    kept = (a for a in range(len(old)) if (old[a], prod(old[a:])) == (new[axis], prod(new[axis:])))
    return [(op.input(0), found) for found in kept][:1]


def joins_along(op: Op, axis: int) -> bool:
    rank = len(op.output.shape)
    return op.kind == "CONCATENATION" and op.options_as(Concatenation).axis % rank == axis


def seams(producers: Mapping[Tensor, Op], tensor: Tensor, axis: int) -> list[int]:
    """The places along an axis at which one joined piece ends and the next begins."""
    op = producers.get(tensor)
    if not (op and (operands := joined_axes(op, axis))):
        return []
    if joins_along(op, axis):
        ends = np.cumsum([operand.shape[axis] for operand in op.operands])
        return sorted(set(ends.tolist()) - {0, tensor.shape[axis]})
    return sorted(set.intersection(*(set(seams(producers, *pair)) for pair in operands)))


class _Hoisting:
    def __init__(self, subgraph: Subgraph) -> None:
        self.producers = shallow_producers(subgraph)
        self.head = set(subgraph.outputs)
        for op in reversed(subgraph.ops):
            if not self.head.isdisjoint(op.outputs) and not filter_of(op):
                self.head.update(op.operands)

    def rule(self, op: Op) -> list[Op] | None:
        live = [tensor for tensor in op.operands if not tensor.is_constant]
        if self.head.isdisjoint(op.outputs) or len(live) != 1 or not live[0].is_float:
            return None
        source = live[0]
        cuts = {axis: seams(self.producers, source, axis) for axis in range(len(source.shape))}
        for axis in (axis for axis, found in cuts.items() if found and source.size):
            if ops := self._scaled(op, source, axis, cuts[axis]) or self._sliced(op, source, axis):
                return ops
        return None

    def _scaled(self, op: Op, source: Tensor, axis: int, cuts: list[int]) -> list[Op] | None:
        scales = op.kind == "MUL" or (op.kind == "DIV" and source is op.inputs[0])
        if not scales or op.output.shape != source.shape or op.activation != "NONE":
            return None
        factors = next(tensor for tensor in op.operands if tensor.is_constant).values
        factors = factors.reshape((1,) * (len(source.shape) - factors.ndim) + factors.shape)
        if factors.shape[axis] == 1:
            return None
        chain = Chain(op.output)
        parts: list[Tensor] = []
        for picks in np.split(np.arange(source.shape[axis]), cuts):
            part, own = self._taken(chain, source, axis, picks), factors.take(picks, axis)
            own = own.reshape(-1)[0] if (own == own.flat[0]).all() else own
            constant = chain.constant(f"factors{len(parts)}", own)
            parts.append(part if np.all(own == 1) else chain.apply(op.kind, part, constant))
        return chain.finish(chain.joined(parts, axis))

    def _sliced(self, op: Op, source: Tensor, axis: int) -> list[Op] | None:
        ops: list[Op] = []
        for result, picks in zip(op.outputs, _picks(op, source, axis), strict=False):
            chain = Chain(result)
            ops += chain.finish(self._taken(chain, source, axis, picks))
        return ops or None

    def _taken(self, chain: Chain, tensor: Tensor, axis: int, picks: Array) -> Tensor:
        """A run along an axis, from as far before the joins as it can be had."""
        shape = (*tensor.shape[:axis], len(picks), *tensor.shape[axis + 1 :])
        if shape == tensor.shape:
            return tensor
        if not seams(self.producers, tensor, axis):
            starts = [int(picks[0]) * (other == axis) for other in range(len(shape))]
            return chain.moved("SLICE", tensor, [starts, shape], shape)
        op, parts, start = self.producers[tensor], list[Tensor](), 0
        for operand, inner in joined_axes(op, axis):
            own = picks[(picks >= start) & (picks < start + operand.shape[inner])] - start
            parts += [self._taken(chain, operand, inner, own)] if len(own) else []
            start += operand.shape[inner] * joins_along(op, axis)
        if op.kind == "CONCATENATION":
            return chain.joined(parts, op.options_as(Concatenation).axis % len(shape))
        if has_role(op, "reshape"):
            return chain.shaped(parts[0], *shape)
        return chain.transposed(parts[0], *(op.input(1).values % len(shape)).tolist())


def _picks(op: Op, source: Tensor, axis: int) -> list[Array]:
    """The run along the axis that each result holds. Empty if the op does anything else."""
    places = np.arange(source.size).reshape(source.shape)
    if any(result.open_shape or not result.size for result in op.outputs):
        return []
    if op.kind == "STRIDED_SLICE":
        results = [np.asarray(places[subscript(op)])]
    elif op.kind == "SLICE":
        sides = zip(op.input(1).values, op.output.shape, strict=True)
        results = [places[tuple(slice(start, start + size) for start, size in sides)]]
    elif op.kind in ("SPLIT", "SPLIT_V") and op.output.shape[axis] < source.shape[axis]:
        results = np.split(places, np.cumsum([t.shape[axis] for t in op.outputs[:-1]]), axis)
    else:
        return []
    runs = []
    for result in results:
        first, last = (np.unravel_index(result.flat[end], source.shape)[axis] for end in (0, -1))
        runs.append(np.arange(first, last + 1))
        whole = len(runs[-1]) == source.shape[axis]
        if whole or not np.array_equal(places.take(runs[-1], axis).ravel(), result.ravel()):
            return []
    return runs
