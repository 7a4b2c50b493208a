"""Rewrites ops to work on many inputs at once, along a new first axis, as `vmap` does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.options import BatchMatMul, Concatenation, FullyConnected, Reducer
from quant.ops.chain import Chain
from quant.ops.roles import filter_layout, has_role, is_elementwise


class Batcher:
    """`batched` has, for each tensor that differs between the inputs, the one that holds all."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.batched: dict[Tensor, Tensor] = {}
        self.ops: list[Op] = []

    def add(self, op: Op) -> None:
        if self.batched.keys().isdisjoint(op.operands):
            self.ops.append(op)
            return
        chain, rule = Chain(op.output), _rule(op)
        result = rule(self, chain, op) if rule and len(op.outputs) == 1 else None
        results = [result] if result else _one_by_one(self, chain, op)
        for old, new in zip(op.outputs, results, strict=True):
            self.batched[old] = chain.shaped(new, self.count, *old.shape)
        self.ops += chain.ops

    def aligned(self, chain: Chain, tensor: Tensor, rank: int) -> Tensor:
        """An operand that broadcasts against the batch of a tensor with so many axes."""
        if tensor not in self.batched:
            return tensor
        ones = (1,) * (rank - len(tensor.shape))
        return chain.shaped(self.batched[tensor], self.count, *ones, *tensor.shape)

    def alone(self, op: Op, place: int = 0) -> Tensor | None:
        """That operand's batch, if the other operands are constants."""
        others = (t for index, t in enumerate(op.inputs) if t and index != place)
        return self.batched.get(op.input(place)) if all(t.is_constant for t in others) else None


# Gives a tensor with the batch's results in order, or None if the op is not of the form it knows.
_Rule = Callable[[Batcher, Chain, Op], Tensor | None]


def _like(chain: Chain, op: Op, inputs: list[Tensor | None], shape: Shape) -> Tensor:
    result = Tensor(op.name, shape, op.output.dtype)
    chain.ops.append(replace(op, inputs=inputs, outputs=[result]))
    return result


def _elementwise(batcher: Batcher, chain: Chain, op: Op) -> Tensor:
    shape = op.output.shape
    inputs = [t and batcher.aligned(chain, t, len(shape)) for t in op.inputs]
    return _like(chain, op, inputs, (batcher.count, *shape))


def _reshape(batcher: Batcher, chain: Chain, op: Op) -> Tensor | None:
    return batcher.batched.get(op.input(0))


def _dense(batcher: Batcher, chain: Chain, op: Op) -> Tensor | None:
    if (source := batcher.alone(op)) is None:
        return None
    units, columns = op.input(1).shape
    flat = replace(op, options=replace(op.options_as(FullyConnected), keep_num_dims=False))
    return _like(chain, flat, [source, *op.inputs[1:]], (source.size // columns, units))


def _lookup(batcher: Batcher, chain: Chain, op: Op) -> Tensor | None:
    if (ids := batcher.alone(op)) is None:
        return None
    inputs = [chain.shaped(ids, ids.size), op.inputs[1]]
    return _like(chain, op, inputs, (ids.size, *op.input(1).shape[1:]))


def _product(batcher: Batcher, chain: Chain, op: Op) -> Tensor:
    """Against one shared matrix, the batch becomes more rows of a single product."""
    (left, right), shape, count = op.operands, op.output.shape, batcher.count
    if (
        right in batcher.batched
        or op.options_as(BatchMatMul).adj_x
        or left.shape[:-1] != shape[:-1]
    ):
        return _elementwise(batcher, chain, op)
    *outer, rows, depth = left.shape
    axes = len(outer)
    moved = chain.transposed(batcher.batched[left], *range(1, axes + 1), 0, axes + 1, axes + 2)
    inputs: list[Tensor | None] = [chain.shaped(moved, *outer, count * rows, depth), right]
    result = _like(chain, op, inputs, (*outer, count * rows, shape[-1]))
    result = chain.shaped(result, *outer, count, rows, shape[-1])
    return chain.transposed(result, axes, *range(axes), axes + 1, axes + 2)


def _with_constants(change: Callable[[Op, int], list[list[int]]]) -> _Rule:
    """For an op whose other operands name axes or sizes."""

    def rule(batcher: Batcher, chain: Chain, op: Op) -> Tensor | None:
        if (source := batcher.alone(op)) is None:
            return None
        shape = batcher.count, *op.output.shape
        return chain.moved(op.kind, source, change(op, batcher.count), shape, op.options)

    return rule


def _axes(op: Op) -> list[int]:
    return [axis % len(op.input(0).shape) + 1 for axis in op.input(1).values.ravel().tolist()]


def _concatenation(batcher: Batcher, chain: Chain, op: Op) -> Tensor | None:
    options = op.options_as(Concatenation)
    if any(tensor not in batcher.batched for tensor in op.operands):
        return None
    moved = replace(op, options=replace(options, axis=options.axis % len(op.output.shape) + 1))
    return _elementwise(batcher, chain, moved)


def _one_by_one(batcher: Batcher, chain: Chain, op: Op) -> list[Tensor]:
    """Right for any op, and slow."""

    def one(tensor: Tensor, index: int) -> Tensor:
        if tensor not in batcher.batched:
            return tensor
        rows, size = chain.shaped(batcher.batched[tensor], batcher.count, tensor.size), tensor.size
        return chain.shaped(
            chain.moved("SLICE", rows, [[index, 0], [1, size]], (1, size)), *tensor.shape
        )

    results = []
    for index in range(batcher.count):
        inputs, outputs = [t and one(t, index) for t in op.inputs], [replace(t) for t in op.outputs]
        chain.ops.append(replace(op, inputs=inputs, outputs=outputs))
        results.append([chain.shaped(tensor, 1, tensor.size) for tensor in outputs])
    return [chain.joined(list(rows), 0) for rows in zip(*results, strict=True)]


_BY_LAYOUT: dict[str | None, _Rule] = {"dense": _dense, "table": _lookup, "batched": _product}
_BY_KIND: dict[str, _Rule] = {
    "CONCATENATION": _concatenation,
    "TRANSPOSE": _with_constants(lambda op, count: [[0, *_axes(op)]]),
    "SLICE": _with_constants(
        lambda op, count: [[0, *op.input(1).values.tolist()], [count, *op.output.shape]]
    ),
}


def _rule(op: Op) -> _Rule | None:
    if is_elementwise(op) or has_role(op, "softmax"):
        return _elementwise
    if has_role(op, "reshape"):
        return _reshape
    if isinstance(op.options, Reducer):
        return _with_constants(lambda op, count: [_axes(op)])
    return _BY_LAYOUT.get(filter_layout(op)) or _BY_KIND.get(op.kind)
