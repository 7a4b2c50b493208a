"""How much fitting an effort buys. It goes by counts and never by the clock, so results repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quant.analysis.budget import run_cost
from quant.api.recipe import Recipe
from quant.ir.graph import Op, Subgraph
from quant.ir.grid import Array, Grid
from quant.ir.precision import Precision
from quant.ops.roles import filter_layout, multiplications
from quant.plan import Plan

_MIN_SAMPLES = 4


@dataclass(frozen=True)
class Effort:
    work: float  # in multiplications
    most_samples: int
    batch_bytes: int
    rows_per_column: int
    patch_values: int
    joint_columns: int
    rounding_width: int
    sweeps: int
    # With float activations, the fit is all that the job does. See benchmarks/language.py.
    tokens: int
    block_choices: int

    def samples(self, subgraph: Subgraph, plan: Plan, typical: Sequence[Array]) -> int:
        """`typical` is a sample, which tells how far the open sizes stretch."""
        stretch = max(
            x.size / max(t.size, 1) for x, t in zip(typical, subgraph.inputs, strict=True)
        )
        largest = max((t.size for t in subgraph.tensors() if not t.is_constant), default=1)
        affordable = min(self.work / run_cost(subgraph), self.batch_bytes / (12 * largest + 1))
        count = int(np.clip(affordable / max(stretch, 1), _MIN_SAMPLES, self.most_samples))
        dense = [op for op in subgraph.ops if is_float_dense(op, plan.steps[op].precision)]
        if 2 * sum(map(multiplications, dense)) <= sum(map(multiplications, subgraph.ops)):
            return count
        positions = np.median([_positions(op, stretch) for op in dense])
        bits = min(plan.steps[op].precision.weight_bits for op in dense)
        return max(count, min(int(self.tokens_for(bits) / positions), 4 * self.most_samples))

    def tokens_for(self, bits: int) -> int:
        """At 8 bits nearly all the gain is from smoothing, which needs only the channels' sizes."""
        return self.tokens if bits < 8 else self.tokens // 4

    def rows(self, op: Op, precision: Precision) -> int:
        """The positions at which to fit the op's filter."""
        weights, depthwise = op.input(1), filter_layout(op) == "depthwise"
        columns = weights.size // weights.shape[3 if depthwise else 0]
        wanted = self.rows_per_column * max(columns, 128)
        rows = max(min(wanted, self.patch_values // (weights.size if depthwise else columns)), 256)
        return max(rows, min(wanted, self.tokens)) if is_float_dense(op, precision) else rows

    def parts(self, columns: int, rows: int) -> int:
        """With twice as many rows as columns, the sums cost more than their factoring does."""
        return -(-columns // max(self.joint_columns, rows // 2))

    def scale_choices(self, grid: Grid, rows: int, columns: int, precision: Precision) -> int:
        if grid.block or not grid.per_axis:
            return self.block_choices if grid.block else 1
        least = 4 if grid.num_bits <= 4 and not precision.is_integer else 1
        return int(np.clip(self.rounding_width // (rows * max(columns, 64)), least, 16))


def is_float_dense(op: Op, precision: Precision) -> bool:
    shrinks = precision.weights == "integer" and not precision.is_integer
    return shrinks and filter_layout(op) == "dense"


def _positions(op: Op, stretch: float) -> float:
    return max(op.output.size // op.input(1).shape[0] * (stretch if op.output.open_shape else 1), 1)


EFFORTS = {
    "balanced": Effort(
        work=2.5e10,
        most_samples=192,
        batch_bytes=300 << 20,
        rows_per_column=16,
        patch_values=3 << 20,
        joint_columns=1600,
        rounding_width=1 << 19,
        sweeps=0,
        tokens=8192,
        block_choices=12,
    ),
    "max": Effort(
        work=4e11,
        most_samples=1024,
        batch_bytes=1500 << 20,
        rows_per_column=128,
        patch_values=40 << 20,
        joint_columns=3072,
        rounding_width=1 << 24,
        sweeps=2,
        tokens=32_768,
        block_choices=24,
    ),
}


def effort_of(recipe: Recipe) -> Effort:
    return EFFORTS["max" if recipe.effort == "max" else "balanced"]
