"""Ops on two or more tensors, value by value."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.grid import EVERYTHING, Array, Range
from quant.ir.options import Arithmetic
from quant.ops.chain import Chain
from quant.ops.common import (
    always,
    elementwise,
    if_operands_are,
    in_int16,
    in_integers,
    is_static_float,
    moving,
    positive_at,
    scalar_operand,
)
from quant.ops.definition import ChannelMap, Domain, IntegerKernel, OpDef, Rewrite, Sight
from quant.ops.piecewise import as_equal_ranks, as_equal_shapes

TINY = 1e-12  # keeps a logarithm or an inverse root finite


def _shared_channels(op: Op) -> ChannelMap | None:
    live = [tensor for tensor in op.operands if not tensor.is_constant]
    if any(tensor.shape[-1:] != op.output.shape[-1:] for tensor in live):
        return None
    constants = [place for place, tensor in enumerate(op.operands) if tensor.is_constant]
    return ChannelMap([(tensor, 0) for tensor in live], constants)


def _bound_channels(op: Op) -> ChannelMap | None:
    """A constant bound would have to share the result's grid."""
    return None if any(tensor.is_constant for tensor in op.operands) else _shared_channels(op)


def _product_channels(op: Op) -> ChannelMap | None:
    carriers = [
        t for t in op.operands if not t.is_constant and t.shape[-1:] == op.output.shape[-1:]
    ]
    if not carriers or is_square(op):
        return None
    return ChannelMap([(tensor, 0) for tensor in carriers], any_one=True)


def is_square(op: Op) -> bool:
    return len(op.inputs) == 2 and op.inputs[0] is op.inputs[1]


def _visible_in_sum(op: Op, tensor: Tensor, sight: Sight, sign: int) -> Range:
    """For x + sign * y."""
    others = [operand for operand in op.operands if operand is not tensor]
    if not others or sight.result == EVERYTHING:
        return EVERYTHING
    result, other = sight.result, sight.span(others[0])
    if not math.isfinite(other[1]):
        return EVERYTHING
    if sign > 0:
        low, high = result[0] - other[1], result[1] - other[0]
    elif tensor is op.inputs[0]:
        low, high = result[0] + other[0], result[1] + other[1]
    else:
        low, high = other[0] - result[1], other[1] - result[0]
    return (low, high) if low <= high else EVERYTHING


def _visible_in_product(op: Op, tensor: Tensor, sight: Sight) -> Range:
    live, factor = scalar_operand(op) or (None, 0.0)
    if live is not tensor or factor <= 0:
        return EVERYTHING
    return sight.result[0] / factor, sight.result[1] / factor


def _product_features(op: Op) -> list[tuple[int, bool]]:
    a, b, result = (t.grid.step if t.grid else 1.0 for t in (*op.operands, op.output))
    return [(3, a * b >= result)]


def _product(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [None if op.input(i).is_constant else g * xs[1 - i] for i in (0, 1)]


def _power_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [g * xs[1] * xs[0] ** (xs[1] - 1), g * y * np.log(np.maximum(xs[0], TINY))]


def _as_product_with_reciprocal(op: Op) -> list[Op] | None:
    """DIV's integer kernel is slow and coarse."""
    divisor = op.input(1)
    if not (op.output.is_float and divisor.is_constant and divisor.values.all()):
        return None
    reciprocal = Chain(op.output).constant("reciprocal", 1 / divisor.values)
    return [Op("MUL", [op.input(0), reciprocal], op.outputs, Arithmetic(activation=op.activation))]


def _as_signed_reciprocal(op: Op) -> list[Op] | None:
    """DIV by a tensor of either sign."""
    if not op.output.is_float:
        return None
    chain, divisor = Chain(op.output), op.input(1)
    root = chain.apply("RSQRT", chain.apply("ABS", divisor))
    sign = chain.apply("MUL", chain.apply("MUL", divisor, root), root)
    inverse = chain.apply("MUL", chain.apply("MUL", root, sign), root)
    chain.apply("MUL", op.input(0), inverse, activation=op.activation)
    return chain.finish()


def _as_sums(op: Op) -> list[Op] | None:
    if not op.output.is_float or len(op.inputs) < 2:
        return None
    chain, total = Chain(op.output), op.input(0)
    for index, term in enumerate(op.operands[1:]):
        total = chain.add(f"sum{index}", "ADD", [total, term], total.shape, Arithmetic())
    return chain.finish()


def _as_squared_subtraction(op: Op) -> list[Op] | None:
    if not op.output.is_float:
        return None
    chain = Chain(op.output)
    difference = chain.add("difference", "SUB", op.inputs, op.output.shape, Arithmetic())
    chain.apply("MUL", difference, difference)
    return chain.finish()


def _as_repeated_product(op: Op) -> list[Op] | None:
    """POW with the exponents of norms and of GELU's approximation."""
    if not is_static_float(op) or not op.input(1).is_constant or np.ptp(op.input(1).values):
        return None
    base, exponent, chain = op.input(0), float(op.input(1).values.flat[0]), Chain(op.output)
    if base.shape != op.output.shape or exponent not in (-0.5, 0.5, 2, 3, 4):
        return None
    if abs(exponent) == 0.5:
        chain.apply("SQRT" if exponent > 0 else "RSQRT", base)
    elif (square := chain.apply("MUL", base, base)) and exponent > 2:
        chain.apply("MUL", square, base if exponent == 3 else square)
    return chain.finish()


def as_scaled_logarithm(op: Op, exponent: float) -> list[Op]:
    """A power of the first operand, which must not be negative."""
    chain = Chain(op.output)
    logarithm = chain.apply("LOG", chain.with_number("MAXIMUM", op.input(0), TINY))
    return chain.finish(chain.apply("EXP", chain.with_number("MUL", logarithm, exponent)))


def _as_fractional_power(op: Op) -> list[Op] | None:
    """An exponent that is no whole number implies a base that is not negative."""
    exponent = op.input(1)
    if not exponent.is_constant or exponent.size != 1 or exponent.values.item() % 1 == 0:
        return None
    return as_scaled_logarithm(op, exponent.values.item())


_binary = partial(OpDef, shape=elementwise, fallbacks=(as_equal_ranks,))
_bound = partial(
    _binary,
    roles=("bound",),
    gradient=lambda op, g, y, xs: [g * (x == y) for x in xs],
    integer=moving(int16_version=4),
    channels=_bound_channels,
    carries="near",
    fallbacks=(as_equal_shapes, as_equal_ranks),
)

DEFINITIONS = {
    "ADD": _binary(
        options=Arithmetic,
        roles=("arithmetic", "fuses"),
        gradient=lambda op, g, y, xs: [g, g],
        integer=IntegerKernel(scale="free", int16_version=3, rescale="each"),
        channels=_shared_channels,
        visible=partial(_visible_in_sum, sign=1),
        non_negative=if_operands_are,
        domain=lambda op, place: Domain(added=True),
        carries="near",
    ),
    "SUB": _binary(
        options=Arithmetic,
        roles=("arithmetic", "difference", "fuses"),
        gradient=lambda op, g, y, xs: [g, -g],
        integer=IntegerKernel(scale="free", int16_version=5, rescale="each"),
        channels=_shared_channels,
        visible=partial(_visible_in_sum, sign=-1),
    ),
    "MUL": _binary(
        options=Arithmetic,
        roles=("arithmetic", "fuses", "product"),
        gradient=_product,
        integer=IntegerKernel(
            scale="free", int16_version=4, rescale="product", features=_product_features
        ),
        channels=_product_channels,
        visible=_visible_in_product,
        non_negative=lambda op, known: is_square(op) or if_operands_are(op, known),
        carries="near",
    ),
    "DIV": _binary(
        options=Arithmetic,
        roles=("quotient",),
        gradient=lambda op, g, y, xs: [g / xs[1], -g * y / xs[1]],
        non_negative=if_operands_are,
        domain=positive_at(1),
        unsound=lambda op: (
            "the integer kernel saturates on the smallest quotients" if op.output.grid else None
        ),
        rewrites=(Rewrite(_as_product_with_reciprocal, in_integers),),
        fallbacks=(_as_product_with_reciprocal, _as_signed_reciprocal),
    ),
    "SQUARED_DIFFERENCE": _binary(
        gradient=lambda op, g, y, xs: [(slope := 2 * g * (xs[0] - xs[1])), -slope],
        integer=IntegerKernel(scale="free"),
        non_negative=always,
        rewrites=(Rewrite(_as_squared_subtraction, in_int16),),
    ),
    "POW": _binary(
        gradient=_power_gradient,
        non_negative=if_operands_are,
        domain=positive_at(0),
        rewrites=(Rewrite(_as_repeated_product, in_integers),),
        fallbacks=(_as_repeated_product, _as_fractional_power),
    ),
    "ADD_N": _binary(
        gradient=lambda op, g, y, xs: [g] * len(xs),
        rewrites=(Rewrite(_as_sums, in_integers),),
        fallbacks=(_as_sums,),
    ),
    "MAXIMUM": _bound(non_negative=lambda op, known: any(map(known, op.operands))),
    "MINIMUM": _bound(),
    "FLOOR_DIV": _binary(gradient=lambda op, g, y, xs: [g / xs[1]], domain=positive_at(1)),
    "FLOOR_MOD": _binary(gradient=lambda op, g, y, xs: [g], domain=positive_at(1)),
}
