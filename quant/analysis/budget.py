"""How much work an effort buys. It goes by counts and never by the clock, so results repeat."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quant.ir.graph import Op, Subgraph
from quant.ops.roles import constant_filter, multiplications

_VALUE_COST = 40  # handling an activation's value, in multiplications
_OP_COST = 300_000


def op_cost(op: Op) -> int:
    """About how many multiplications the op takes as long as."""
    cost = _OP_COST + _VALUE_COST * sum(tensor.size for tensor in op.outputs)
    return cost + (multiplications(op) if constant_filter(op) else 0)


def run_cost(subgraph: Subgraph) -> int:
    return sum(map(op_cost, subgraph.ops)) + 1


@dataclass(frozen=True)
class Budget:
    """Work is in multiplications."""

    gradient_work: float
    refit_work: float
    most_samples: int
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
        return int(np.clip(affordable, 4, self.most_samples))

    def rows(self, columns: int, width: int) -> int:
        """Positions at which to fit a filter of so many columns, each reading `width` values."""
        wanted = self.rows_per_column * max(columns, 128)
        return max(min(wanted, self.patch_values // width), 256)

    def scale_choices(self, rows: int, columns: int) -> int:
        return int(np.clip(self.rounding_width // (rows * max(columns, 64)), 1, 16))


BUDGETS = {
    "balanced": Budget(
        gradient_work=4e9,
        refit_work=2.5e10,
        most_samples=192,
        batch_bytes=300 << 20,
        rows_per_column=16,
        patch_values=3 << 20,
        joint_columns=1600,
        rounding_width=1 << 19,
        sweeps=0,
    ),
    "max": Budget(
        gradient_work=5e10,
        refit_work=4e11,
        most_samples=1024,
        batch_bytes=1500 << 20,
        rows_per_column=128,
        patch_values=40 << 20,
        joint_columns=3072,
        rounding_width=1 << 24,
        sweeps=2,
    ),
}
