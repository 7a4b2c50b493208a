"""The grid of each kind of fake-quant node. All arithmetic is float32, in TensorFlow's order."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from quant.api.errors import InputError
from quant.ir.grid import Array, Grid, TrainedGrid

FAKE_QUANT_OPS = (
    "FakeQuantWithMinMaxArgs",
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxVarsPerChannel",
)
ROUND_TRIP_OPS = (
    "QuantizeAndDequantize",
    "QuantizeAndDequantizeV2",
    "QuantizeAndDequantizeV3",
    "QuantizeAndDequantizeV4",
)
MIN_BITS, MAX_BITS = 2, 16


def fake_quant_grid(
    name: str, op: str, minimum: Any, maximum: Any, num_bits: int, narrow: bool, axis: int | None
) -> TrainedGrid:
    """The range is shifted until zero is a code (kernels/fake_quant_ops_functor.h, `Nudge`)."""
    minimum, maximum, empty = _checked_range(name, minimum, maximum, num_bits)
    lowest, highest = np.float32(narrow), np.float32(2**num_bits - 1)
    width = np.where(empty, highest - lowest, maximum - minimum)
    scale = width / (highest - lowest)
    exact = np.clip(lowest - minimum / scale, lowest, highest)
    zero_point = np.floor(exact.astype(np.float64) + 0.5).astype(np.int64)
    low = np.where(empty, 0, int(lowest) - zero_point)
    high = np.where(empty, 0, int(highest) - zero_point)
    inverse = None if op == "FakeQuantWithMinMaxVars" else (highest - lowest) / width
    scale = fill_unused(scale, empty)
    return TrainedGrid(
        name, op, num_bits, narrow, scale, zero_point, low, high, axis, "up", inverse
    )


def round_trip_grid(
    name: str,
    op: str,
    minimum: Any,
    maximum: Any,
    num_bits: int,
    narrow: bool,
    axis: int | None,
    signed: bool,
    ties: Literal["up", "even"],
) -> TrainedGrid:
    """The side of the range that needs the wider step sets it (quantize_and_dequantize_op.h)."""
    minimum, maximum, _ = _checked_range(name, minimum, maximum, num_bits, may_be_a_point=True)
    narrow = narrow and signed
    lowest = np.float32(narrow - 2 ** (num_bits - 1) if signed else 0)
    highest = np.float32(2 ** (num_bits - signed) - 1)
    with np.errstate(all="ignore"):
        from_low = np.where(lowest * minimum > 0, lowest / minimum, np.inf)
        from_high = np.where(highest * maximum > 0, highest / maximum, np.inf)
        scale = np.where(from_low < from_high, minimum / lowest, maximum / highest)
    inverse = np.minimum(from_low, from_high)
    empty = np.isinf(inverse)
    low, high = np.where(empty, 0, int(lowest)), np.where(empty, 0, int(highest))
    scale, inverse = fill_unused(scale, empty), np.where(empty, np.float32(1), inverse)
    zero_point = np.zeros_like(low)
    return TrainedGrid(
        name, op, num_bits, narrow, scale, zero_point, low, high, axis, ties, inverse
    )


def moving_grid(name: str, op: str, num_bits: int, narrow: bool) -> TrainedGrid:
    """A node that takes its range from each input, and so has no scale."""
    none = np.zeros(0, np.float32)
    return TrainedGrid(name, op, num_bits, narrow, none, none, none, none)


def stored_grid(name: str, op: str, grid: Grid) -> TrainedGrid:
    """The grid of an integer tensor in a .tflite file."""
    low, high = grid.low - grid.zero_point, grid.high - grid.zero_point
    unused = ~(grid.scale > 0)
    scale = fill_unused(grid.scale, unused)
    return TrainedGrid(
        name,
        op,
        grid.num_bits,
        (grid.high - grid.low) % 2 == 0,
        scale,
        grid.zero_point,
        np.where(unused, 0, low),
        np.where(unused, 0, high),
        grid.axis if grid.per_axis else None,
        "even",
        1 / scale,
    )


def fill_unused(scale: Array, unused: Array) -> Array:
    """Give channels that hold only zeros a scale like the others', since their bias needs one."""
    typical = np.float32(1 / 256 if unused.all() else np.median(scale[~unused]))
    return np.where(unused, typical, scale).astype(np.float32)


def _checked_range(
    name: str, minimum: Any, maximum: Any, num_bits: int, may_be_a_point: bool = False
) -> tuple[Array, Array, Array]:
    """The two ends as vectors, and where both are zero."""
    if not MIN_BITS <= num_bits <= MAX_BITS:
        raise InputError(
            "unsupported_model",
            f"Fake-quant node {name} has num_bits {num_bits}. "
            f"Train with {MIN_BITS} to {MAX_BITS} bits.",
        )
    low, high = (np.asarray(end, np.float32).reshape(-1) for end in (minimum, maximum))
    empty = (low == 0) & (high == 0)
    sound = np.isfinite(low) & np.isfinite(high) & (low <= high if may_be_a_point else low < high)
    for channel in np.flatnonzero(~(sound | empty)):
        raise InputError(
            "bad_model",
            f"Fake-quant node {name} has the range [{low[channel]:g}, {high[channel]:g}], which "
            "holds no grid. Train the model until each range has a minimum below its maximum.",
        )
    return low, high, empty
