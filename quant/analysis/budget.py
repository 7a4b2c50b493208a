"""How much work an effort buys. It goes by counts and never by the clock, so results repeat.

These costs are of the job's own float runs. A backend's cost model is of the result on its target.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from quant.ir.graph import Op, Subgraph
from quant.ops.roles import constant_filter, multiplications

_VALUE_COST = 40  # handling an activation's value, in multiplications
_OP_COST = 300_000


def _op_cost(op: Op) -> int:
    """About how many multiplications the op takes as long as."""
    cost = _OP_COST + _VALUE_COST * sum(tensor.size for tensor in op.outputs)
    return cost + (multiplications(op) if constant_filter(op) else 0)


def run_cost(subgraph: Subgraph) -> int:
    return sum(map(_op_cost, subgraph.ops)) + 1


@dataclass(frozen=True)
class Budget:
    """Work is in multiplications."""

    gradient_work: float
    least_samples: int = 4

    def gradient_samples(self, subgraph: Subgraph) -> int:
        wanted = self.gradient_work / run_cost(subgraph)
        return int(np.clip(wanted, self.least_samples, max(self.gradient_work / 1e8, 16)))


BUDGETS = {
    "fast": Budget(gradient_work=5e8, least_samples=2),  # only to say why a file is degraded
    "balanced": Budget(gradient_work=4e9),
    "max": Budget(gradient_work=5e10),
}
