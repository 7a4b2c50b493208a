"""Tensor lists in a loop that is being unrolled.

Converters keep a list as one tensor, which each step cuts up and joins again. Here it is a row of
pieces along axis 0, so that only the last join is left in the graph.
"""

from __future__ import annotations

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.options import Concatenation, Gather, Unpack
from quant.ops.chain import Chain


class Lists:
    """Appends to `ops`. Most of what it appends is never read, and is pruned."""

    def __init__(self, ops: list[Op]) -> None:
        self.ops = ops
        self.pieces: dict[Tensor, list[Tensor]] = {}
        self.rows: dict[Tensor, list[Tensor]] = {}

    def access(self, op: Op) -> Tensor | None:
        """The result of an op that reads or writes whole rows at constant places, or None."""
        if any(tensor.open_shape for tensor in op.operands) or not op.output.is_float:
            return None
        whole = op.input(0)
        if op.kind == "CONCATENATION" and op.options_as(Concatenation) == Concatenation():
            return self._join(op, [piece for t in op.operands for piece in self._pieces(t)])
        place = op.input(-1 if op.kind == "DYNAMIC_UPDATE_SLICE" else min(1, len(op.inputs) - 1))
        if not place.is_constant or not place.size or not whole.shape:
            return None
        start, *others = place.values.ravel().tolist()
        if any(others) or not 0 <= start <= whole.shape[0]:
            return None
        if op.kind == "GATHER" and not place.shape and not op.options_as(Gather).axis:
            readable = start < whole.shape[0] and whole not in self.pieces
            return self._rows(op, whole)[start] if readable and not whole.is_constant else None
        if op.kind == "SLICE" and op.input(2).is_constant:
            count, *sizes = op.input(2).values.tolist()
            stop = whole.shape[0] if count == -1 else start + count
            full = all(
                size in (-1, side) for size, side in zip(sizes, whole.shape[1:], strict=True)
            )
            if full and start <= stop <= whole.shape[0]:
                return self._join(op, self._between(whole, start, stop))
        if op.kind == "DYNAMIC_UPDATE_SLICE" and op.input(1).shape[1:] == whole.shape[1:]:
            stop = start + op.input(1).shape[0]
            if stop <= whole.shape[0]:
                after = self._between(whole, stop, whole.shape[0])
                return self._join(op, [*self._between(whole, 0, start), op.input(1), *after])
        return None

    def _pieces(self, tensor: Tensor) -> list[Tensor]:
        return self.pieces.get(tensor, [tensor] if tensor.shape[0] else [])

    def _rows(self, op: Op, whole: Tensor) -> list[Tensor]:
        if whole not in self.rows:
            count = whole.shape[0]
            rows = [Tensor(f"{op.name}/{row}", whole.shape[1:]) for row in range(count)]
            self.ops.append(Op("UNPACK", [whole], rows, Unpack(num=count), origin=op.layer))
            self.rows[whole] = rows
        return self.rows[whole]

    def _between(self, whole: Tensor, start: int, stop: int) -> list[Tensor]:
        found = []
        for piece in self._pieces(whole):
            count = piece.shape[0]
            if start <= 0 and count <= stop:
                found.append(piece)
            elif max(start, 0) < min(stop, count):
                found.append(self._cut(piece, max(start, 0), min(stop, count)))
            start, stop = start - count, stop - count
        return found

    def _cut(self, piece: Tensor, start: int, stop: int) -> Tensor:
        shape = (stop - start, *piece.shape[1:])
        if piece.is_constant:
            return Tensor.constant(piece.name, piece.values[start:stop])
        chain = Chain(Tensor(piece.name, shape))
        begin = chain.constant("begin", [start] + [0] * (len(shape) - 1), "int32")
        chain.add("cut", "SLICE", [piece, begin, chain.constant("size", shape, "int32")], shape)
        self.ops += chain.finish()
        return chain.result

    def _join(self, op: Op, pieces: list[Tensor]) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        shape = (sum(piece.shape[0] for piece in pieces), *op.input(0).shape[1:])
        if not pieces:
            return Tensor.constant(op.name, np.zeros(shape))
        joined = Tensor(op.name, shape)
        self.pieces[joined] = pieces
        opts = Concatenation()
        self.ops.append(Op("CONCATENATION", list(pieces), [joined], opts, origin=op.layer))
        return joined
