"""The rules that ops of several families have in common."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.grid import Array
from quant.ir.precision import Precision
from quant.ops.definition import ChannelMap, ComputedAtRunTime, Domain, IntegerKernel


def numbers(op: Op, place: int) -> list[int]:
    """The values of an operand that gives sizes, axes or places."""
    if not op.input(place).is_constant:
        raise ComputedAtRunTime
    return list(map(int, op.input(place).values.flat))


def axes_of(op: Op, place: int = 1) -> set[int]:
    rank = len(op.input(0).shape)
    return {axis % rank for axis in numbers(op, place) if rank}


def same_shape(op: Op) -> list[Shape]:
    return [op.input(0).shape]


def elementwise(op: Op) -> list[Shape]:
    """The shape rule of ops that work value by value, and of no others."""
    return [np.broadcast_shapes(*(tensor.shape for tensor in op.operands))]


def unchanged(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    """The gradient of a reshape, a rounding or a clamp, which the caller applies."""
    return [g.reshape(xs[0].shape)]


def no_slope(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return []


def same_channels(op: Op) -> ChannelMap | None:
    source = op.input(0)
    kept = source.shape and source.shape[-1] == op.output.shape[-1]
    return ChannelMap([(source, 0)]) if kept else None


def same_channels_if(test: Callable[[Op], bool]) -> Callable[[Op], ChannelMap | None]:
    """For an op whose other operands must be constants, which the test may read."""

    def channels(op: Op) -> ChannelMap | None:
        fixed = all(tensor.is_constant for tensor in op.operands[1:])
        return same_channels(op) if op.input(0).shape and fixed and test(op) else None

    return channels


def always(op: Op, non_negative: Callable[[Tensor], bool]) -> bool:
    return True


def if_operands_are(op: Op, non_negative: Callable[[Tensor], bool]) -> bool:
    """Sizes and indices have another type than the result, and do not count."""
    values = [tensor for tensor in op.operands if tensor.dtype == op.output.dtype]
    return bool(values) and all(map(non_negative, values))


def at(place: int, domain: Callable[[Op], Domain | None]) -> Callable[[Op, int], Domain | None]:
    return lambda op, asked: domain(op) if asked == place else None


def positive_at(place: int) -> Callable[[Op, int], Domain | None]:
    return at(place, lambda op: Domain(positive=True))


def moving(int8_version: int = 2, int16_version: int | None = None) -> IntegerKernel:
    return IntegerKernel(scale="move", int8_version=int8_version, int16_version=int16_version)


def in_integers(precision: Precision) -> bool:
    return precision.is_integer


def in_int8(precision: Precision) -> bool:
    return precision.compute == "int8"


def in_int16(precision: Precision) -> bool:
    return precision.compute == "int16"


def with_integer_weights(precision: Precision) -> bool:
    return precision.weights == "integer"


def is_static_float(op: Op) -> bool:
    return op.output.is_float and op.output.is_static


def scalar_operand(op: Op) -> tuple[Tensor, float] | None:
    """The live operand and the number, for a binary op with a constant scalar."""
    for live, constant in (op.operands, op.operands[::-1]):
        scalar = constant.is_constant and constant.is_float and constant.size == 1
        if scalar and not live.is_constant and live.shape == op.output.shape:
            return live, float(constant.values.item())
    return None
