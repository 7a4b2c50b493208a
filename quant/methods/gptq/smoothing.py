"""Evens out the input of a dense layer, as SmoothQuant and AWQ do (Xiao, Lin et al., 2023).

A dynamic kernel rounds each row of its input to 8 bits over that row's range, so one large channel
coarsens all the others. Dividing the channel and multiplying its weights moves the error into the
weights. The choice here has the least sum of both errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from quant.ir.grid import Array
from quant.methods.gptq.hessian import Moments, Rows
from quant.methods.gptq.layers import Layer, Parts
from quant.methods.gptq.rounding import Factor
from quant.plan import Step

_INPUT_STEPS = 255  # XNNPACK's qd8 rows
_SAMPLED_ROWS = 192
_MIN_COLUMN_BITS = 1024  # a divisor takes 32, which is then at most 3% more
# Powers of a channel's pivot and of its size, each over the size of its weights.
_POWERS = list(product((0.0, 0.25), (0.0, 0.15, 0.3, 0.5, 0.75)))
_MAX_DIVISOR = 64.0  # a channel that the samples left quiet may wake up
# Dividing and centring each cost an op at run time, so each has to cut the error to this share.
_WORTH_DIVIDING = 0.9
_WORTH_CENTRING = 0.6


@dataclass(frozen=True, eq=False)
class Smoothing:
    """The layer reads (x - centre) / divisors, and its columns are multiplied by the divisors."""

    divisors: Array
    centre: Array | None

    def applied(self, rows: Array) -> Array:
        return np.asarray((rows if self.centre is None else rows - self.centre) / self.divisors)


def can_smooth(layer: Layer, steps: Sequence[Step]) -> bool:
    """Whether its input is float, with channels that each have enough weights to pay for it."""
    if not layer.is_dense or steps[0].precision.is_integer:
        return False
    pairs = [(op.input(1).shape, step.input(1)) for op, step in zip(layer.ops, steps, strict=True)]
    return (
        layer.source.shape[-1:] == pairs[0][0][1:]
        and all(grid.per_axis for _, grid in pairs)
        and sum(shape[0] * grid.num_bits for shape, grid in pairs) >= _MIN_COLUMN_BITS
    )


def choose_smoothing(
    filters: Sequence[tuple[Array, Step]],
    moments: Moments,
    rows: Rows,
    factor: Factor,
    parts: Parts,
    is_free: bool,
) -> Smoothing | None:
    """For dense matrices that read one input."""
    picked = _spread(len(rows.trust))
    inputs = parts.join(rows.seen[:, picked])[0]
    trust = rows.trust[picked] / rows.trust[picked].sum()
    pivots, mean, variances = (
        parts.join(values.reshape(parts.count, 1, -1)).ravel()
        for values in (factor.pivots[:, np.argsort(factor.order)], moments.mean, moments.variances)
    )
    sampled = [(m[0, _spread(m.shape[1])], m.shape[1], step.input(1)) for m, step in filters]
    # Blocks have only the kernel that rounds its input, whatever the scheme.
    rounds_input = any(s.precision.compute == "dynamic" or s.input(1).block for _, s in filters)
    energy = sum(count * np.square(matrix).mean(axis=0) for matrix, count, _ in sampled)
    weights = np.sqrt(energy + 1e-3 * np.mean(energy) + 1e-30)

    def error(smoothing: Smoothing) -> float:
        divisors, total = smoothing.divisors, 0.0
        for matrix, count, grid in sampled:
            block = grid.block or len(divisors)
            reach = np.abs(matrix * divisors).reshape(len(matrix), -1, block).max(axis=2)
            steps = np.square(2 * reach / (grid.high - grid.low)).mean(axis=0)
            total += count * steps @ np.square(pivots / divisors).reshape(-1, block).sum(axis=1)
        if rounds_input:
            read = smoothing.applied(inputs)
            spans = read.max(axis=1, initial=0) - read.min(axis=1, initial=0)
            total += (trust @ np.square(spans / _INPUT_STEPS)) * (energy @ np.square(divisors))
        return float(total)

    def candidates(centre: Array | None) -> list[Smoothing]:
        squares = variances + mean**2 * (centre is None)
        sizes = np.sqrt(squares + 1e-2 * np.median(squares) + 1e-30)
        logs = (a * np.log(pivots / weights) + b * np.log(sizes / weights) for a, b in _POWERS)
        found = (np.exp(log - np.median(log)).clip(4 / _MAX_DIVISOR, _MAX_DIVISOR) for log in logs)
        return [Smoothing(divisors.astype(np.float32), centre) for divisors in found]

    plain, *divided = candidates(None)
    costs: list[tuple[float, Smoothing | None]] = [(error(plain), None)]
    worth = 1.0 if is_free else _WORTH_DIVIDING
    costs += [(error(choice) / worth, choice) for choice in divided]
    if rounds_input and moments.is_mostly_constant:
        worth *= _WORTH_CENTRING
        costs += [(error(choice) / worth, choice) for choice in candidates(mean)]
    return min(costs, key=lambda cost: cost[0])[1]


def _spread(count: int) -> Array:
    """At random, since a stride would keep meeting the same position of each sample."""
    return np.sort(np.random.default_rng(0).permutation(count)[:_SAMPLED_ROWS])
