"""What the end of a graph shows of its outputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

import numpy as np

from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import Concatenation, Pack
from quant.ops.registry import definition
from quant.ops.roles import (
    clamp_of,
    filter_of,
    has_role,
    live_operands,
    only_moves,
    real_operands,
    selects,
    shares_grid,
)

Origin = Literal["linear", "sigmoid", "other"]


class Structure:
    """Answers questions about one subgraph's tensors."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.producers = subgraph.producers()

    def ancestors(self, *tensors: Tensor) -> set[Tensor]:
        found = set(tensors)
        for op in reversed(self.subgraph.ops):
            if not found.isdisjoint(op.outputs):
                found.update(op.operands)
        return found

    def moved_from(self, tensor: Tensor) -> set[Tensor]:
        """The tensor, and those whose very values it holds."""
        found = {tensor}
        for op in reversed(self.subgraph.ops):
            if only_moves(op) and not found.isdisjoint(op.outputs):
                found.update(live_operands(op))
        return found

    def origin(self, tensor: Tensor) -> Origin:
        """The kind of layer that gave the values, whatever moved, scaled or averaged them since."""
        pending, origins = {tensor}, set[Origin]()
        for op in reversed(self.subgraph.ops):
            if pending.isdisjoint(op.outputs):
                continue
            pending.difference_update(op.outputs)
            if clamp_of(op)[0] > -np.inf:
                origins.add("other")
            elif _is_affine(op):
                pending.update(live_operands(op))
            elif filter_of(op):
                origins.add("linear")
            else:
                origins.add("sigmoid" if has_role(op, "sigmoid") else "other")
        return origins.pop() if len(origins) == 1 and not pending else "other"

    def is_selected(self, tensor: Tensor) -> bool:
        """Whether its rows may have been picked or ordered by their values."""
        ancestors = self.ancestors(tensor)
        return any(selects(op) and ancestors & {*op.outputs} for op in self.subgraph.ops)

    def is_joined(self, tensor: Tensor) -> bool:
        """Whether pieces were put together after the last layer with weights."""
        found = {tensor}
        for op in reversed(self.subgraph.ops):
            if not found.isdisjoint(op.outputs) and not filter_of(op):
                if has_role(op, "join"):
                    return True
                found.update(live_operands(op))
        return False

    def channel_axis(self, tensor: Tensor) -> int:
        """Layers write their channels last. A model from PyTorch then moves them to the front."""
        op = self.producers.get(tensor)
        while op and not has_role(op, "transposition"):
            alike = [operand for operand in live_operands(op) if operand.shape == tensor.shape]
            op = self.producers.get(alike[0]) if alike and not filter_of(op) else None
        if op is None or not op.input(1).is_constant:
            return -1
        axis = int(np.argmax(op.input(1).values % len(tensor.shape)))
        return 1 if axis == 1 else -1

    def pieces(self, tensor: Tensor) -> list[tuple[Tensor, Array]]:
        """The tensors that were joined into this one, each with its values' flat positions."""
        if tensor.open_shape and -1 in tensor.open_shape[1:]:
            return []
        return list(self._pieces(tensor, np.arange(tensor.size).reshape(tensor.shape), 0))

    def _pieces(self, tensor: Tensor, places: Array, depth: int) -> Iterator[tuple[Tensor, Array]]:
        op = self.producers.get(tensor)
        found: list[tuple[Tensor, Array]] = []
        for operand, picked in unjoined(op, places) if op and depth < 16 else ():
            found += self._pieces(operand, picked, depth + 1)
        yield from found if len(found) > 1 else [(tensor, places)]

    def vocabulary(self) -> tuple[int, int] | None:
        """The size of the largest table that is looked up, and the input that has the ids."""
        lookups = [
            (table, ids)
            for op in self.subgraph.ops
            if definition(op).table is not None
            for table, ids in (op.operands[:2], op.operands[1::-1])
            if len(table.shape) == 2 and not ids.is_constant and not ids.is_float
        ]
        if not lookups:
            return None
        table, ids = max(lookups, key=lambda lookup: lookup[0].shape[0])
        sources = self.ancestors(ids)
        places = [place for place, t in enumerate(self.subgraph.inputs) if t in sources]
        return (table.shape[0], places[0]) if places and table.shape[0] != table.shape[1] else None


def unjoined(op: Op, places: Array) -> list[tuple[Tensor, Array]]:
    """Where each operand's values lie, given where the result's do."""
    if sum(tensor.size for tensor in real_operands(op)) != places.size:
        return []
    if has_role(op, "join"):
        axis = (op.options if isinstance(op.options, Pack) else op.options_as(Concatenation)).axis
        sizes = [tensor.size * places.shape[axis] // max(places.size, 1) for tensor in op.operands]
        split = np.split(places, np.cumsum(sizes[:-1], dtype=int), axis)
        return [(t, piece.reshape(t.shape)) for t, piece in zip(op.operands, split, strict=True)]
    if has_role(op, "transposition") and op.input(1).is_constant:
        return [(op.input(0), places.transpose(np.argsort(op.input(1).values % places.ndim)))]
    reshapes = op.trained_grid or has_role(op, "reshape")
    return [(op.input(0), places.reshape(op.input(0).shape))] if reshapes else []


def _is_affine(op: Op) -> bool:
    if has_role(op, "product", "quotient"):
        return op.input(1).is_constant or (has_role(op, "product") and op.input(0).is_constant)
    return shares_grid(op) or has_role(op, "arithmetic", "sum") or bool(op.trained_grid)
