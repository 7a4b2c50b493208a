"""How much work an effort buys. It goes by counts and never by the clock, so results repeat."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quant.graph import Op, Subgraph
from quant.rules import constant_filter, weight_axis

_VALUE_COST = 40  # handling an activation's value, in multiplications
_OP_COST = 300_000


def op_cost(op: Op) -> int:
    """About how many multiplications the op takes as long as."""
    cost = _OP_COST + _VALUE_COST * sum(tensor.size for tensor in op.outputs)
    if (filter := constant_filter(op)) and op.kind != "EMBEDDING_LOOKUP":
        weights = op.input(filter.index)
        cost += op.output.size * weights.size // max(weights.shape[weight_axis(op, filter)], 1)
    return cost


def run_cost(subgraph: Subgraph) -> int:
    return sum(map(op_cost, subgraph.ops)) + 1


@dataclass(frozen=True)
class Budget:
    """Work is in multiplications."""

    gradient_work: float
    refit_work: float
    batch_bytes: int
    rows_per_column: int
    patch_values: int
    joint_columns: int
    rounding_width: int
    sweeps: int

    def gradient_samples(self, subgraph: Subgraph) -> int:
        return int(np.clip(self.gradient_work / run_cost(subgraph), 4, self.gradient_work / 1e8))

    def refit_samples(self, subgraph: Subgraph) -> int:
        largest = max((t.size for t in subgraph.tensors() if not t.is_constant), default=1)
        affordable = min(
            self.refit_work / run_cost(subgraph), self.batch_bytes / (12 * largest + 1)
        )
        return int(np.clip(affordable, 4, 1024))

    def rows(self, columns: int, width: int) -> int:
        """Positions at which to fit a filter of so many columns, each reading `width` values."""
        wanted = self.rows_per_column * max(columns, 128)
        return max(min(wanted, self.patch_values // width), 256)

    def scale_choices(self, rows: int, columns: int) -> int:
        return int(np.clip(self.rounding_width // (rows * max(columns, 64)), 1, 16))


BUDGETS = {
    "balanced": Budget(4e9, 2.5e10, 300 << 20, 16, 3 << 20, 1600, 1 << 19, 0),
    "max": Budget(5e10, 4e11, 1500 << 20, 128, 40 << 20, 3072, 1 << 24, 2),
}
