"""Takes slices as early as it can.

A dense layer that gives queries, keys and values at once becomes three, each with its own grid.
A last norm is left with the class token alone.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from quant.ir.edit import prune, sole_consumers
from quant.ir.graph import Op, Shape, Subgraph, Tensor
from quant.ir.options import Gather, Unpack
from quant.ops.chain import Chain
from quant.ops.common import numbers
from quant.ops.roles import filter_of, has_role
from quant.ops.slicing import subscript
from quant.passes.recognize.rows import RowFinder, bias_of, with_filter

_ROW_BY_ROW = ("AFFINE", "LAYER_NORM")


class _Cut(NamedTuple):
    axis: int
    start: int
    size: int


def hoist_cuts(subgraph: Subgraph, shared: set[Tensor]) -> None:
    finder, spelled = RowFinder(subgraph, (), shared), dict[Op, list[Op]]()
    sole = sole_consumers(subgraph)
    for tensor, readers in finder.consumers.items():
        cuts = {op: found for op in readers if (found := _cuts(op, tensor))}
        if (
            not readers
            or len(cuts) < len(readers)
            or tensor in finder.outputs
            or not tensor.is_static
        ):
            continue
        if sum(result.size for op in readers for result in op.outputs) > tensor.size:
            continue  # overlapping cuts would be computed twice
        found = {
            op: [
                _hoisted(tensor, cut, result, finder, sole)
                for cut, result in zip(cuts[op], op.outputs, strict=True)
            ]
            for op in readers
        }
        if all(map(all, found.values())):
            spelled |= {op: [new for ops in found[op] for new in ops] for op in readers}
    subgraph.ops = [new for op in subgraph.ops for new in spelled.get(op, [op])]
    prune(subgraph)


def _cuts(op: Op, tensor: Tensor) -> list[_Cut]:
    """For each result of an op that takes runs along one axis of the tensor: which run."""
    rank = len(tensor.shape)
    if (
        not tensor.is_float
        or not all(t is tensor or t.is_constant for t in op.operands)
        or not rank
    ):
        return []
    if op.kind in ("SPLIT", "SPLIT_V", "UNPACK"):
        axis = (
            op.options_as(Unpack).axis
            if op.kind == "UNPACK"
            else numbers(op, 2 * (op.kind == "SPLIT_V"))[0]
        )
        sizes = [result.size * tensor.shape[axis] // max(tensor.size, 1) for result in op.outputs]
        return [_Cut(axis % rank, sum(sizes[:place]), size) for place, size in enumerate(sizes)]
    if op.kind == "GATHER" and op.input(1).size == 1 and not op.options_as(Gather).batch_dims:
        return [_Cut(op.options_as(Gather).axis % rank, numbers(op, 1)[0], 1)]
    if op.kind == "SLICE":
        runs = [
            range(start, start + size)
            for start, size in zip(numbers(op, 1), op.output.shape, strict=True)
        ]
    elif op.kind == "STRIDED_SLICE" and not {None, ...} & {
        i for i in subscript(op) if not isinstance(i, slice)
    }:
        picks = [
            range(side)[index] for side, index in zip(tensor.shape, subscript(op), strict=False)
        ]
        runs = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
    else:
        return []
    cut = [(axis, run) for axis, run in enumerate(runs) if run != range(tensor.shape[axis])]
    return [_Cut(axis, run.start, len(run)) for axis, run in cut if len(cut) == 1 and run.step == 1]


def _hoisted(
    tensor: Tensor, cut: _Cut, result: Tensor, finder: RowFinder, sole: Mapping[Tensor, Op]
) -> list[Op]:
    """Ops that compute just the cut, or none if that would gain nothing."""
    path: list[tuple[Op, _Cut]] = []
    while (op := finder.producers.get(tensor)) and (not path or tensor in sole):
        if finder.can_read(op) and cut.axis == len(tensor.shape) - 1:
            return _spelled(result, op.input(0), [(op, cut), *path])
        if not op.operands or (before := _before(op, cut)) is None:
            break
        path.insert(0, (op, cut))
        tensor, cut = op.input(0), before
    if not any(op.kind in _ROW_BY_ROW for op, _ in path):
        return []
    chain, shape = (
        Chain(Tensor(f"{result.name}/cut", _narrowed(tensor.shape, cut))),
        _narrowed(tensor.shape, cut),
    )
    chain.moved(
        "SLICE",
        tensor,
        [[cut.start * (axis == cut.axis) for axis in range(len(shape))], shape],
        shape,
    )
    first = replace(chain.finish()[0], origin=finder.producers[result].layer)
    return [first, *_spelled(result, first.output, path)]


def _before(op: Op, cut: _Cut) -> _Cut | None:
    """The cut of the op's operand from which the cut of its result comes."""
    old, new = op.input(0).shape, op.output.shape
    if op.kind in _ROW_BY_ROW:
        return cut if cut.axis < len(new) - 1 else None
    if op.kind == "TRANSPOSE" and op.input(1).is_constant:
        return cut._replace(axis=numbers(op, 1)[cut.axis] % len(old))
    if has_role(op, "reshape") and op.input(0).is_static:
        for axis, side in enumerate(old):
            if prod(old[:axis]) == prod(new[: cut.axis]) and side % new[cut.axis] == 0:
                return _Cut(axis, *(count * side // new[cut.axis] for count in cut[1:]))
    return None


def _narrowed(shape: Shape, cut: _Cut) -> Shape:
    return (*shape[: cut.axis], cut.size, *shape[cut.axis + 1 :])


def _spelled(result: Tensor, tensor: Tensor, path: list[tuple[Op, _Cut]]) -> list[Op]:
    """The ops of the path once more, each for the cut of its result."""
    chain = Chain(result)
    for op, cut in path:
        shape, count = _narrowed(op.output.shape, cut), len(chain.ops)
        if has_role(op, "reshape"):
            tensor = chain.shaped(tensor, *shape)
        else:
            tensor = chain.add(f"cut{count}", op.kind, [tensor, *op.inputs[1:]], shape, op.options)
        for new in chain.ops[count:]:
            new.origin = op.layer
        if filter_of(op):
            rows = slice(cut.start, cut.start + cut.size)
            with_filter(chain.ops[-1], op.input(1).values[rows], bias_of(op)[rows])
    return [replace(new, origin=new.origin or path[-1][0].layer) for new in chain.finish(tensor)]
