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
        if not (tensor.is_float and tensor.is_static) or tensor in finder.outputs:
            continue
        cuts = {op: _cuts(op, tensor) for op in readers}
        if not all(cuts.values()):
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
    if not all(t is tensor or t.is_constant for t in op.operands):
        return []
    if (axis := _split_axis(op)) is not None:
        sizes = [result.size * tensor.shape[axis] // tensor.size for result in op.outputs]
        return [_Cut(axis % rank, sum(sizes[:place]), size) for place, size in enumerate(sizes)]
    if op.kind == "GATHER" and op.input(1).size == 1 and not op.options_as(Gather).batch_dims:
        return [_Cut(op.options_as(Gather).axis % rank, numbers(op, 1)[0], 1)]
    runs = enumerate(_sliced_runs(op))
    cut = [(axis, run) for axis, run in runs if run != range(tensor.shape[axis])]
    return [_Cut(axis, run.start, len(run)) for axis, run in cut if len(cut) == 1 and run.step == 1]


def _split_axis(op: Op) -> int | None:
    if op.kind == "UNPACK":
        return op.options_as(Unpack).axis
    place = {"SPLIT": 0, "SPLIT_V": 2}.get(op.kind)
    return None if place is None else numbers(op, place)[0]


def _sliced_runs(op: Op) -> list[range]:
    """What a slice keeps of each axis, from the first. Empty for any other op."""
    if op.kind == "SLICE":
        sides = zip(numbers(op, 1), op.output.shape, strict=True)
        return [range(start, start + size) for start, size in sides]
    indices = subscript(op) if op.kind == "STRIDED_SLICE" else ()
    if None in indices or ... in indices:
        return []
    picks = [range(side)[index] for side, index in zip(op.input(0).shape, indices, strict=False)]
    return [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]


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
    shape = _narrowed(tensor.shape, cut)
    starts = [cut.start if axis == cut.axis else 0 for axis in range(len(shape))]
    chain = Chain(Tensor(f"{result.name}/cut", shape))
    chain.moved("SLICE", tensor, [starts, shape], shape)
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
