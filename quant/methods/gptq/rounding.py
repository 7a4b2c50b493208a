"""Rounds a filter so that its errors cancel on the inputs that it really gets.

Arrays are batched by groups: a dense filter is one group, and a depthwise one has one per channel.
"""

from __future__ import annotations

import numpy as np

from quant.ir.grid import Array

_BLOCK = 48


def damped(covariance: Array, rows: int) -> Array:
    """With few rows per column, most of the measured correlation is chance."""
    columns = covariance.shape[-1]
    diagonal = np.diagonal(covariance, axis1=1, axis2=2)
    floor = 1e-3 * diagonal.mean(axis=1, keepdims=True) + 1e-6 * diagonal.mean() + 1e-30
    result = covariance.astype(np.float64)
    places = np.arange(columns)
    result[:, places, places] += diagonal * (0.003 + 0.3 * columns / rows) + floor
    return result


def scale_choices(bits: int, count: int) -> Array:
    """Fractions of the scale that just covers a row. Few bits gain from clipping the largest."""
    lowest, highest = {2: (0.3, 0.8), 3: (0.45, 1.0), 4: (0.6, 1.0), 5: (0.75, 1.03)}.get(
        bits, (0.97, 1.06)
    )
    if count == 1:
        return np.array([min((lowest + highest) / 2, 1.0)], np.float32)
    return np.linspace(lowest, highest, 2 * count + 1, dtype=np.float32)[1::2]


def gptq_round(
    weights: Array, covariance: Array, scales: Array, low: int, high: int, sweeps: int
) -> tuple[Array, Array]:
    """Codes for weights [groups, rows, columns], and the best of scales [groups, rows, choices].

    With covariance = L L^T the error is |L^T e|^2. Taking columns from the last, each can be
    aimed to cancel its row of L^T e, whatever the earlier ones were rounded to.
    """
    groups, rows, columns = weights.shape
    order = np.argsort(np.diagonal(covariance, axis1=1, axis2=2).sum(axis=0), kind="stable")
    covariance = covariance[:, order][:, :, order]
    lower = np.linalg.cholesky(covariance).astype(np.float32)
    pivots = np.diagonal(lower, axis1=1, axis2=2).copy()
    feedback = np.ascontiguousarray((lower / pivots[:, None, :]).mT)

    wanted = (weights.mT[:, order, :, None] / scales[:, None]).reshape(groups, columns, -1)
    aims, codes, errors = wanted.copy(), np.empty_like(wanted), np.empty_like(wanted)
    for end in range(columns, 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        aims[:, start:end] += feedback[:, start:end, end:] @ errors[:, end:]
        for column in range(end - 1, start - 1, -1):
            here, done = slice(column, column + 1), slice(column + 1, end)
            aim, code = aims[:, here], codes[:, here]
            aim += feedback[:, here, done] @ errors[:, done]
            np.rint(aim, out=code)
            np.minimum(np.maximum(code, low, out=code), high, out=code)
            np.subtract(wanted[:, here], code, out=errors[:, here])

    aims -= codes
    losses = (pivots[:, None] ** 2 @ (aims * aims)).reshape(scales.shape) * scales**2
    best = np.argmin(losses, axis=2)[:, :, None]
    codes = np.take_along_axis(codes.reshape(groups, columns, rows, -1), best[:, None], 3)[..., 0]
    scale = np.take_along_axis(scales, best, 2)[..., 0]
    for _ in range(sweeps):
        _descend(
            codes, weights.mT[:, order] / scale[:, None], covariance.astype(np.float32), low, high
        )
    return codes[:, np.argsort(order)].mT, scale


def _descend(codes: Array, wanted: Array, covariance: Array, low: int, high: int) -> None:
    """Move each code to its best value given all the others."""
    slopes = covariance / np.diagonal(covariance, axis1=1, axis2=2)[:, :, None]
    errors = wanted - codes
    for column in range(codes.shape[1] - 1, -1, -1):
        here = slice(column, column + 1)
        codes[:, here] = np.clip(np.rint(codes[:, here] + slopes[:, here] @ errors), low, high)
        errors[:, here] = wanted[:, here] - codes[:, here]
