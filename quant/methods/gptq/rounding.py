"""GPTQ (Frantar et al., 2022): rounds a filter so that its errors cancel on its real inputs.

Arrays are batched by groups: a dense filter is one group, and a depthwise one has one per channel.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from quant.ir.grid import Array

_LAZY_COLUMNS = 48  # rounded one by one, between two updates by a matrix product

# From the values that share a scale, [groups, columns, rows], to [groups, choices, rows].
ScaleChoices = Callable[[Array], Array]


@dataclass(frozen=True)
class Factor:
    """A Hessian as L L^T, with its columns in `order`. The error of a row is |L^T e|^2.

    Taking columns from the last, each can be aimed to cancel its row of L^T e, whatever the
    earlier ones were rounded to. What is left of its own rounding counts by its pivot.
    """

    order: Array
    pivots: Array  # [groups, columns]: the diagonal of L
    feedback: Array  # [groups, columns, columns]: L^T over its diagonal
    block: int  # the columns that share a scale

    @classmethod
    def of(cls, hessian: Array, block: int = 0) -> Factor:
        """The largest inputs go first (act-order), and a block's columns stay together."""
        sizes = np.diagonal(hessian, axis1=1, axis2=2).sum(axis=0)
        blocks = sizes.reshape(-1, block or len(sizes))
        ranks = np.argsort(blocks.sum(axis=1), kind="stable")
        inside = np.argsort(blocks, axis=1, kind="stable")[ranks]
        order = (ranks[:, None] * blocks.shape[1] + inside).ravel()
        upper = np.linalg.cholesky(hessian[:, order[:, None], order], upper=True)
        pivots = np.diagonal(upper, axis1=1, axis2=2).copy()
        upper /= pivots[:, :, None]
        return cls(order, pivots.astype(np.float32), upper.astype(np.float32), blocks.shape[1])

    def divided(self, divisors: Array) -> Factor:
        """For inputs whose columns are divided by these, [groups, columns]."""
        ordered = divisors[:, self.order]
        feedback = self.feedback * ordered[:, :, None]
        feedback /= ordered[:, None]
        return replace(self, pivots=self.pivots / ordered, feedback=feedback)


def scale_fractions(bits: int, count: int, columns: int) -> Array:
    """Fractions of the scale that just covers so many weights. Few bits gain from clipping."""
    # Long rows have outliers to cut. In a short block most of the gain is a lucky fit.
    spans = {2: (0.3, 0.8), 3: (0.45, 1.0), 4: (0.6, 1.0), 5: (0.75, 1.03)}
    if columns <= 64:
        spans |= {2: (0.45, 1.0), 3: (0.62, 1.06), 4: (0.78, 1.1)}
    lowest, highest = spans.get(bits, (0.97, 1.06))
    if count == 1:
        return np.array([min((lowest + highest) / 2, 1.0)], np.float32)
    return np.linspace(lowest, highest, 2 * count + 1, dtype=np.float32)[1::2]


def gptq(
    weights: Array,
    factor: Factor,
    choices: ScaleChoices,
    limits: tuple[int, int],
    tied: int = 1,
    sweeps: int = 0,
) -> tuple[Array, Array]:
    """Codes for weights [groups, rows, columns], and scales [groups, rows, blocks].

    Every choice of scale is taken through its block, and each row keeps its best. Runs of `tied`
    groups are parts of one row, and keep the same choice.
    """
    wanted = np.ascontiguousarray(weights.mT[:, factor.order])
    groups, columns, rows = wanted.shape
    errors, codes = np.empty_like(wanted), np.empty_like(wanted)
    scales = np.empty((groups, columns // factor.block, rows), np.float32)
    for end in range(columns, 0, -factor.block):
        here = slice(end - factor.block, end)
        aims = wanted[:, here] + factor.feedback[:, here, end:] @ errors[:, end:]
        tried = choices(aims)
        found, misses = _feed_back(
            (wanted[:, here, None] / tried[:, None]).reshape(groups, factor.block, -1),
            (aims[:, :, None] / tried[:, None]).reshape(groups, factor.block, -1),
            factor.feedback[:, here, here],
            *limits,
        )
        losses = (factor.pivots[:, None, here] ** 2 @ np.square(misses, out=misses)).reshape(
            tried.shape
        )
        losses = (losses * tried**2).reshape(-1, tied, *tried.shape[1:]).sum(axis=1)
        best = np.repeat(np.argmin(losses, axis=1), tied, axis=0)[:, None]
        scale = np.take_along_axis(tried, best, 1)
        found = found.reshape(groups, factor.block, -1, rows)
        codes[:, here] = np.take_along_axis(found, best[:, None], 2)[:, :, 0]
        errors[:, here] = wanted[:, here] - codes[:, here] * scale
        scales[:, here.start // factor.block] = scale[:, 0]
    for _ in range(sweeps):
        _descend(codes, errors, scales, factor, *limits)
    blocks = np.argsort(factor.order[:: factor.block])
    return codes.astype(np.int8)[:, np.argsort(factor.order)].mT, scales[:, blocks].mT


def _feed_back(
    wanted: Array, aims: Array, feedback: Array, low: int, high: int
) -> tuple[Array, Array]:
    """The codes, and how far each is from its aim. All are in steps; `wanted` is used up."""
    codes, errors = np.empty_like(wanted), wanted
    for end in range(wanted.shape[1], 0, -_LAZY_COLUMNS):
        start = max(end - _LAZY_COLUMNS, 0)
        if end < wanted.shape[1]:
            aims[:, start:end] += feedback[:, start:end, end:] @ errors[:, end:]
        for column in range(end - 1, start - 1, -1):
            here, done = slice(column, column + 1), slice(column + 1, end)
            aim, code = aims[:, here], codes[:, here]
            aim += feedback[:, here, done] @ errors[:, done]
            np.rint(aim, out=code)
            np.minimum(np.maximum(code, low, out=code), high, out=code)
            errors[:, here] -= code
    aims -= codes
    return codes, aims


def _descend(
    codes: Array, errors: Array, scales: Array, factor: Factor, low: int, high: int
) -> None:
    """Move each code to its best value given all the others."""
    upper = factor.feedback * factor.pivots[:, :, None]
    for end in range(codes.shape[1], 0, -_LAZY_COLUMNS):
        start = max(end - _LAZY_COLUMNS, 0)
        hessian = upper[:, :end, start:end].mT @ upper[:, :end]
        slopes, near = hessian @ errors, hessian[:, :, start:end]
        moves = np.zeros_like(slopes)
        for place in range(end - start - 1, -1, -1):
            here, column = slice(place, place + 1), slice(start + place, start + place + 1)
            scale = scales[:, column.start // factor.block, None]
            wish = (slopes[:, here] - near[:, here] @ moves) / (near[:, here, here] * scale)
            code = np.clip(np.rint(codes[:, column] + wish), low, high)
            moves[:, here] = (code - codes[:, column]) * scale
            codes[:, column] = code
        errors[:, start:end] -= moves
