"""What Vela places on Ethos-U55 and Ethos-U85. Any other op would be left to the CPU.

Vela's own list is `vela --supported-ops-report`. Where its deeds differ, this follows those.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from math import prod

import numpy as np

from quant.backends.backend import Backend, Limit, constant, gives, max_rank, one_grid, rows
from quant.ir.graph import Op, Tensor
from quant.ir.options import Gather, Resize, Windowed
from quant.ir.window import Window
from quant.ops.common import axes_of

_MAX_SIDE = 1 << 16
_MAX_STRIDE = 3
_MAX_WEIGHT_SUM = 127 << 16


def with_padding_absorbed(op: Op, producers: Mapping[Tensor, Op]) -> Op:
    """Vela merges a PAD into the convolution after it, and stops if the NPU cannot run that."""
    pad = producers.get(op.input(0)) if op.kind == "CONV_2D" else None
    if pad is None or pad.kind not in ("PAD", "PADV2"):
        return op
    return replace(op, inputs=[pad.input(0), *op.inputs[1:]])


def _strides(op: Op) -> tuple[int, int]:
    return op.options_as(Windowed).strides


def _is_padded(op: Op) -> bool:
    return Window.of(op, op.input(0).shape, op.output.shape).is_padded


def _window(op: Op) -> tuple[int, int]:
    return Window.of(op, op.output.shape).taps


def _short_stride(op: Op) -> str | None:
    return f"its stride can be {_MAX_STRIDE} at most" if max(_strides(op)) > _MAX_STRIDE else None


def _short_stride_unless_plain(op: Op) -> str | None:
    dilated = prod(op.options_as(Windowed).dilations) > 1
    fault = _short_stride(op) if dilated or _is_padded(op) else None
    return fault and f"{fault}, with padding or dilation"


def _small_pool(op: Op) -> str | None:
    height, width = _window(op)
    if op.kind == "AVERAGE_POOL_2D" and _is_padded(op) and max(height, width) > 8:
        return "with padding its window can be 8x8 at most"
    large = height > 256 or height * width > _MAX_SIDE
    return f"its window can have 256 rows and {_MAX_SIDE} values at most" if large else None


def _whole_upscale(op: Op) -> str | None:
    sizes = zip(
        op.input(2).shape[1:3], op.output.shape[1:3], _strides(op), _window(op), strict=True
    )
    valid = op.options_as(Windowed).padding == "VALID"
    whole = all(new == old * step + valid * max(taps - step, 0) for old, new, step, taps in sizes)
    return None if whole else "its result's size must follow from its stride and padding"


def _doubling_stride(op: Op) -> str | None:
    sizes = zip(_strides(op), op.input(2).shape[1:3], _window(op), strict=True)
    strides = {stride for stride, size, taps in sizes if stride * size * taps > 1}
    return None if strides <= {1} or strides == {2} else "its stride must be 1x1 or 2x2"


def _light_weights(op: Op) -> str | None:
    weights = op.input(1)
    if op.kind == "FULLY_CONNECTED" and weights.shape[-1] > _MAX_SIDE:
        return f"it takes {_MAX_SIDE} inputs at most"
    if weights.grid and weights.is_constant and prod(weights.shape[1:]) > _MAX_SIDE:
        sums = np.abs(weights.values.reshape(weights.shape[0], -1).astype(np.int16)).sum(axis=1)
        if sums.max() > _MAX_WEIGHT_SUM:
            return f"the codes of one channel can add up to {_MAX_WEIGHT_SUM} at most"
    return None


def _plain_mean(op: Op) -> str | None:
    shape, axes = op.input(0).shape, axes_of(op)
    if prod(shape[:-3]) > 1:
        return "it takes a batch of 1"
    if len(shape) - 1 in axes and len(shape) > 2 and 1 not in shape[-3:]:
        return "it reduces channels only if the height or the width is 1"
    sizes = [shape[axis] for axis in axes]
    large = max(sizes, default=0) > 4096 or prod(sizes) > (1 << 24)
    large |= op.output.dtype != "int8" and prod(sizes) > _MAX_SIDE
    return "it averages too many values" if large else None


def _short_sum(op: Op) -> str | None:
    grid = op.input(0).grid
    long = any(op.input(0).shape[axis] > _MAX_SIDE for axis in axes_of(op))
    long &= grid is None or grid.zero != 0
    return f"it sums {_MAX_SIDE} values along an axis at most" if long else None


def _few_classes(op: Op) -> str | None:
    shape = op.input(0).shape
    fits = axes_of(op) == {len(shape) - 1} and shape[-1] <= 127
    return None if fits else "it takes the last axis, of 127 values at most"


def _few_rows(op: Op) -> str | None:
    many = prod(op.input(0).shape[-3:-1]) > _MAX_SIDE
    return f"height times width can be {_MAX_SIDE} at most" if many else None


def _factors(op: Op) -> list[Fraction]:
    """By how much a resize scales each side, leaving out a side that is 1 and stays so."""
    corners = int(op.options_as(Resize).align_corners)
    sides = zip(op.input(0).shape[1:3], op.output.shape[1:3], strict=True)
    return [Fraction(new - corners, max(old - corners, 1)) for old, new in sides if old * new > 1]


def _resizes_nothing(op: Op) -> bool:
    return op.input(0).shape[1:3] in ((1, 1), op.output.shape[1:3])


def _small_factor(op: Op) -> str | None:
    centred = op.kind == "RESIZE_BILINEAR" and op.options_as(Resize).half_pixel_centers
    factors = set(_factors(op))
    if _resizes_nothing(op) or (len(factors) == 1 and factors <= ({2} if centred else {2, 4, 8})):
        return None
    return f"it scales both sides alike, by {'2' if centred else '2, 4 or 8'}"


def _binary_factor(op: Op) -> str | None:
    powers = {2**exponent for exponent in range(11)}
    fits = _resizes_nothing(op) or powers.issuperset(_factors(op))
    return None if fits else "it scales by a power of two"


def _plane_strides(op: Op) -> str | None:
    strides = op.input(3).values.tolist()
    strides += [1] * (len(op.input(0).shape) - len(strides))
    fits = min(strides) > 0 and prod(strides[:-3]) * strides[-1] == 1
    return None if fits else "it strides only forwards, along the height and the width"


def _small_transpose(op: Op) -> str | None:
    shape, order = op.input(0).shape, op.input(1).values.tolist()
    in_plane = prod(shape[:-3]) == 1 and order[:-3] == sorted(order)[:-3]
    fits = max(shape) <= _MAX_SIDE if in_plane else prod(sorted(shape)[2:]) <= _MAX_SIDE
    return None if fits else "it is too large for this order of axes"


def _first_axis(op: Op) -> str | None:
    axis = op.options_as(Gather).axis % len(op.input(0).shape)
    return (
        None if axis == op.options_as(Gather).batch_dims else "it picks only along the first axis"
    )


def _quantized(op: Op) -> str | None:
    bare = op.input(0).dtype in ("int8", "uint8", "int16") and not op.input(0).grid
    return "its operand needs a scale" if bare else None


def _is_slow(op: Op) -> bool:
    """By Vela's estimates for DeiT-tiny, these took 43% and 29% of the cycles."""
    if op.kind == "CONV_2D":  # Vela splits one with a long stride into a convolution per patch
        return max(_strides(op)) > _MAX_STRIDE and _window(op) == _strides(op)
    extreme = op.kind in ("REDUCE_MAX", "REDUCE_MIN") and op.input(1).is_constant
    return extreme and axes_of(op) == {len(op.input(0).shape) - 1}


_WIDTHS = "int8 uint8 int16"
_ANY = f"{_WIDTHS} int32 int64 bool"
_FILTERS = {"int8": "int8*", "uint8": "uint8", "int16": "int8*"}
_NOT_FLOAT: Limit = gives(**dict.fromkeys(_ANY.split(), _ANY))

_SHARED = {
    **rows("FULLY_CONNECTED", _WIDTHS, constant(2), _light_weights, **_FILTERS),
    **rows("UNIDIRECTIONAL_SEQUENCE_LSTM LOG RSQRT", "int8 int16"),
    **rows("ADD SUB MUL NEG", f"{_WIDTHS} int32"),
    **rows("EXP LOGISTIC TANH PRELU QUANTIZE SQUARED_DIFFERENCE", _WIDTHS),
    **rows("RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1", _WIDTHS),
    **rows("GELU HARD_SWISH", "int8 uint8"),
    **rows("ELU", "int8"),
    **rows("SOFTMAX", _WIDTHS, _few_rows),
    **rows("MEAN", _WIDTHS, constant(1), _plain_mean),
}

_U55 = _SHARED | {
    **rows("CONV_2D", _WIDTHS, constant(2), _light_weights, _short_stride_unless_plain, **_FILTERS),
    **rows("DEPTHWISE_CONV_2D", _WIDTHS, constant(2), _short_stride, **_FILTERS),
    **rows("TRANSPOSE_CONV", _WIDTHS, constant(3), _whole_upscale, _doubling_stride, **_FILTERS),
    **rows("BATCH_MATMUL", "int8", int8="int8"),
    **rows("AVERAGE_POOL_2D MAX_POOL_2D", _WIDTHS, _small_pool, _short_stride_unless_plain),
    **rows("ABS LEAKY_RELU CONCATENATION PACK UNPACK SPLIT SPLIT_V", _WIDTHS),
    **rows("MAXIMUM MINIMUM", _WIDTHS, one_grid),
    **rows("SUM", f"{_WIDTHS} int32", constant(1), _short_sum),
    **rows("ARG_MAX", "int8 uint8", constant(1), _few_classes),
    **rows("RESHAPE SQUEEZE EXPAND_DIMS MIRROR_PAD", f"{_WIDTHS} int32", constant(1)),
    **rows("REDUCE_MAX REDUCE_MIN PAD PADV2 TILE SLICE", _WIDTHS, constant(1, 2)),
    **rows("STRIDED_SLICE", _WIDTHS, constant(1, 2, 3), _plane_strides),
    **rows("TRANSPOSE", _WIDTHS, constant(1), max_rank(8), _small_transpose),
    **rows("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", _WIDTHS, _small_factor),
}

_U85 = _SHARED | {
    **rows("CONV_2D", _WIDTHS, constant(2), _light_weights, **_FILTERS),
    **rows("DEPTHWISE_CONV_2D", _WIDTHS, constant(2), **_FILTERS),
    **rows("TRANSPOSE_CONV", _WIDTHS, constant(3), _whole_upscale, **_FILTERS),
    **rows("BATCH_MATMUL", _WIDTHS, int8="int8", uint8="uint8", int16="int8 int16"),
    **rows("AVERAGE_POOL_2D MAX_POOL_2D", _WIDTHS, _small_pool),
    **rows("ABS DIV LEAKY_RELU", f"{_WIDTHS} int32"),
    **rows("MAXIMUM MINIMUM", f"{_WIDTHS} int32", one_grid),
    **rows("SUM REDUCE_MAX REDUCE_MIN", f"{_WIDTHS} int32", constant(1)),
    **rows("ARG_MAX", "int8 uint8", constant(1)),
    **rows("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", f"{_WIDTHS} int32 bool"),
    **rows("LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL REDUCE_ANY", "bool"),
    **rows("SELECT SELECT_V2", "int8 int16 int32 bool"),
    **rows("CAST", _ANY, _NOT_FLOAT, _quantized),
    **rows("CONCATENATION PACK UNPACK SPLIT SPLIT_V READ_VARIABLE ASSIGN_VARIABLE", _ANY),
    **rows("RESHAPE SQUEEZE EXPAND_DIMS MIRROR_PAD PAD PADV2 TILE SLICE", _ANY, constant(1, 2)),
    **rows("REVERSE_V2 TRANSPOSE", _ANY, constant(1), max_rank(8)),
    **rows("STRIDED_SLICE", _ANY, constant(1, 2, 3), _plane_strides),
    **rows("GATHER", _ANY, _first_axis),
    **rows("VAR_HANDLE CALL_ONCE", ""),
    **rows("SCATTER_ND", _ANY, constant(0, 2)),
    **rows("RESIZE_BILINEAR", _WIDTHS, _binary_factor),
    **rows("RESIZE_NEAREST_NEIGHBOR", _WIDTHS),
}

U55 = Backend(name="ethos-u55", kernels=_U55, is_slow=_is_slow)
U85 = Backend(name="ethos-u85", kernels=_U85, is_slow=_is_slow)
