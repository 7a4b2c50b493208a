"""Finds the tensors that hold the same channels, row by row, so that one matrix can change all."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ops.convolution import is_grouped
from quant.ops.registry import definition
from quant.ops.roles import constant_filter, filter_layout, has_role, real_operands, weights_of

# Each row of the result is a row of an operand, or a mean of rows.
ROW_MOVES = (
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "GATHER"),
    *("CONCATENATION", "TILE", "MEAN"),
)


@dataclass
class Rows:
    """`inside` has the ops between the tensors. A writer or a reader of None is the model's end."""

    tensors: dict[Tensor, None] = field(default_factory=dict)
    inside: dict[Op, None] = field(default_factory=dict)
    writers: list[tuple[Tensor, Op | None]] = field(default_factory=list)
    readers: list[tuple[Tensor, Op | None]] = field(default_factory=list)


class RowFinder:
    def __init__(self, subgraph: Subgraph, kinds: Collection[str], shared: set[Tensor]) -> None:
        """`kinds` are the ops to pass through, and `shared` the weights that must not change."""
        self.kinds = kinds
        self.shared = shared
        self.outputs = set(subgraph.outputs)
        self.producers, self.consumers = subgraph.producers(), subgraph.consumers()

    def around(self, start: Tensor, source: Op | None = None) -> Rows:
        """The walk does not go back through `source`."""
        rows, pending = Rows(), [start]
        while pending:
            if (tensor := pending.pop()) in rows.tensors:
                continue
            rows.tensors[tensor] = None
            sides = [(self.producers.get(tensor), rows.writers)]
            sides += [(op, rows.readers) for op in self.consumers[tensor]]
            for op, boundary in sides + [(None, rows.readers)] * (tensor in self.outputs):
                if op is None or op is source or not self._passes(op):
                    boundary.append((tensor, op))
                else:
                    rows.inside[op] = None
                    pending += [t for t in (*real_operands(op), op.output) if not t.is_constant]
        return rows

    def _passes(self, op: Op) -> bool:
        if op.kind not in self.kinds or op.activation != "NONE" or not op.output.is_static:
            return False
        if any(tensor in self.shared or tensor.trained for tensor in op.operands):
            return False
        passage = definition(op).channels(op)
        if passage is None:
            return has_role(op, "block")
        width = op.output.shape[-1:]
        return all(start == 0 and t.shape[-1:] == width for t, start in passage.carriers)

    def can_write(self, op: Op | None) -> bool:
        """Whether a matrix on the op's result can go into its weights."""
        if op is None or op.activation != "NONE" or not self._is_free(op):
            return False
        return filter_layout(op) == "dense" or (
            filter_layout(op) == "convolution" and not is_grouped(op)
        )

    def can_read(self, op: Op | None) -> bool:
        """Whether a matrix on the op's input can."""
        if op is None or filter_layout(op) != "dense" or not self._is_free(op):
            return False
        return op.input(0).shape[-1:] == op.input(1).shape[-1:]

    def _is_free(self, op: Op) -> bool:
        weights = weights_of(op)
        return bool(
            constant_filter(op) and weights and not weights.trained and weights not in self.shared
        )


def with_filter(op: Op, weights: Array, bias: Array | None) -> None:
    """Give a dense layer or a convolution other constants."""
    offsets = None if bias is None else Tensor.constant(f"{op.layer[0]}/bias", bias)
    op.inputs = [
        op.input(0),
        op.input(1).with_values(np.ascontiguousarray(weights, np.float32)),
        offsets,
    ]


def bias_of(op: Op) -> Array:
    bias = op.optional_input(2)
    return bias.values if bias else np.zeros(op.input(1).shape[0], np.float32)
