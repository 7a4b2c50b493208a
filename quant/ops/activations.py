"""Functions of one tensor, value by value."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.grid import Array, Range
from quant.ir.options import Arithmetic, Gelu, LeakyRelu
from quant.ir.precision import Precision
from quant.ops.arithmetic import as_scaled_logarithm
from quant.ops.chain import Chain
from quant.ops.common import (
    always,
    elementwise,
    in_int16,
    in_integers,
    is_static_float,
    no_slope,
    positive_at,
    same_channels,
    unchanged,
)
from quant.ops.definition import Gradient, IntegerKernel, OpDef, Rewrite, Role, Sight

# sigmoid(x * (a + b * x^2)) is within 0.0002 of the normal distribution, and flat beyond the edge.
_GELU_LINEAR, _GELU_CUBIC, _GELU_EDGE = 1.5957691, 0.0713548, 4.0


def _slope(slope: Callable[[Array, Array], Array]) -> Gradient:
    """From the derivative, as a function of the operand x and the result y."""
    return lambda op, g, y, xs: [g * slope(xs[0], y)]


def _saturating(low: float, high: float = np.inf) -> Callable[[Op, Tensor, Sight], Range]:
    """Beyond these, the result moves by under half a step of int8."""
    return lambda op, tensor, sight: (low * sight.reach, high * sight.reach)


def _gelu_slope(x: Array, y: Array) -> Array:
    gate = 0.5 + 0.5 * np.tanh(0.5 * (1.702 * x))  # Hendrycks and Gimpel's sigmoid form
    return np.asarray(gate * (1 + 1.702 * x * (1 - gate)))


def _leaky_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [g * np.where(xs[0] > 0, np.float32(1), np.float32(op.options_as(LeakyRelu).alpha))]


def _as_product(op: Op, factor: Tensor) -> list[Op] | None:
    return (
        [Op("MUL", [op.input(0), factor], op.outputs, Arithmetic())] if op.output.is_float else None
    )


def _as_square(op: Op) -> list[Op] | None:
    return _as_product(op, op.input(0))


def _as_negation(op: Op) -> list[Op] | None:
    return _as_product(op, Chain(op.output).constant("sign", -1))


def _ignores_zero_point(op: Op) -> str | None:
    shifted = any(tensor.grid and tensor.grid.zero for tensor in (*op.operands, op.output))
    return "NEG ignores the zero point" if shifted else None


def _as_two_branches(op: Op, below_zero: Callable[[Chain, Op, Tensor], Tensor]) -> list[Op] | None:
    if not is_static_float(op):
        return None
    source, chain = op.input(0), Chain(op.output)
    below = below_zero(chain, op, chain.apply("MINIMUM", source, chain.constant("zero", 0)))
    chain.apply("ADD", chain.apply("RELU", source), below)
    return chain.finish()


def _prelu_branch(chain: Chain, op: Op, x: Tensor) -> Tensor:
    return chain.apply("MUL", x, op.input(1))


def _elu_branch(chain: Chain, op: Op, x: Tensor) -> Tensor:
    return chain.apply("SUB", chain.apply("EXP", x), chain.constant("one", 1))


def _as_gated_hard_swish(op: Op) -> list[Op] | None:
    """x times a gate. The gate's filter can undo equalization, and int16 has no other form."""
    if not is_static_float(op):
        return None
    source, chain = op.input(0), Chain(op.output)
    ramp = chain.affine("ramp", source, 1 / 6, 0.5)
    chain.apply("MUL", source, chain.add("gate", "RELU_0_TO_1", [ramp], source.shape))
    return chain.finish()


def _wants_gate_filter(precision: Precision) -> bool:
    return in_int16(precision) or (precision.is_integer and precision.gate_filter)


def _as_gated_gelu(op: Op) -> list[Op]:
    chain = Chain(op.output)
    near = chain.clipped(op.input(0), -_GELU_EDGE, _GELU_EDGE)
    slope = chain.apply("MUL", near, chain.with_number("MUL", near, _GELU_CUBIC))
    logits = chain.apply("MUL", near, chain.with_number("ADD", slope, _GELU_LINEAR))
    chain.apply("MUL", op.input(0), chain.apply("LOGISTIC", logits))
    return chain.finish()


def _as_bounds(op: Op, bounds: Range) -> list[Op]:
    chain = Chain(op.output)
    return chain.finish(chain.clipped(op.input(0), *bounds))


_unary = partial(OpDef, shape=elementwise)
_free = partial(IntegerKernel, scale="free")
# An angle in steps of 0.1 leaves 31 dB. Positions times frequencies span far more than that allows.
_periodic = partial(_free, input_steps=(0.0, 0.1))


def _rectifier(high: float) -> OpDef:
    return _unary(
        gradient=unchanged, integer=_free(int16_version=3), clamp=(0, high), channels=same_channels
    )


def _unit_clamp(low: float, *roles: Role) -> OpDef:
    return _unary(
        roles=roles,
        gradient=unchanged,
        integer=_free(int8_version=1),
        clamp=(low, 1),
        fallbacks=(partial(_as_bounds, bounds=(low, 1)),),
    )


DEFINITIONS = {
    "RELU": _rectifier(np.inf),
    "RELU6": _rectifier(6),
    "RELU_N1_TO_1": _unit_clamp(-1),
    "RELU_0_TO_1": _unit_clamp(0, "gate"),
    "LEAKY_RELU": _unary(
        options=LeakyRelu,
        gradient=_leaky_gradient,
        integer=_free(int8_version=1, int16_version=2),
        channels=same_channels,
    ),
    "PRELU": OpDef(
        shape=elementwise,
        gradient=lambda op, g, y, xs: [g * np.where(xs[0] > 0, 1, xs[1])],
        integer=_free(int8_version=1),  # the int16 kernel loads, and is wrong
        channels=same_channels,
        rewrites=(Rewrite(partial(_as_two_branches, below_zero=_prelu_branch), in_int16),),
    ),
    "ELU": _unary(
        gradient=_slope(lambda x, y: np.minimum(y + 1, 1)),
        integer=_free(int8_version=1),
        visible=_saturating(-7.0),
        rewrites=(Rewrite(partial(_as_two_branches, below_zero=_elu_branch), in_int16),),
    ),
    "GELU": _unary(
        options=Gelu,
        gradient=_slope(_gelu_slope),
        integer=_free(int16_version=2),
        visible=_saturating(-_GELU_EDGE),
        fallbacks=(_as_gated_gelu,),
    ),
    "HARD_SWISH": _unary(
        roles=("swish",),
        gradient=_slope(lambda x, y: np.where(x > 3, 1, (x > -3) * (x / 3 + 0.5))),
        integer=_free(int8_version=1),
        visible=lambda op, tensor, sight: (-3.0, np.inf),
        rewrites=(Rewrite(_as_gated_hard_swish, _wants_gate_filter, adds_rounding=True),),
    ),
    "LOGISTIC": _unary(
        roles=("swish", "gate", "sigmoid"),
        gradient=_slope(lambda x, y: y * (1 - y)),
        integer=IntegerKernel(scale="fixed", int16_version=3, output=(1 / 256, -128)),
        visible=_saturating(-6.3, 6.3),
        non_negative=always,
    ),
    "TANH": _unary(
        roles=("gate",),
        gradient=_slope(lambda x, y: 1 - y * y),
        integer=IntegerKernel(
            scale="fixed", int16_version=3, output=(1 / 128, 0), any_int8_output=True
        ),
        visible=_saturating(-3.2, 3.2),
    ),
    "ABS": _unary(
        gradient=_slope(lambda x, y: np.sign(x)),
        integer=_free(int16_version=3),
        channels=same_channels,
        non_negative=always,
    ),
    "NEG": _unary(
        gradient=lambda op, g, y, xs: [-g],
        channels=same_channels,
        unsound=_ignores_zero_point,
        rewrites=(Rewrite(_as_negation, in_integers),),
        fallbacks=(_as_negation,),
    ),
    "SQUARE": _unary(
        gradient=_slope(lambda x, y: 2 * x),
        non_negative=always,
        rewrites=(Rewrite(_as_square, in_integers),),
        fallbacks=(_as_square,),
    ),
    "EXP": _unary(
        gradient=_slope(lambda x, y: y), integer=_free(int16_version=2), non_negative=always
    ),
    "LOG": _unary(
        gradient=_slope(lambda x, y: 1 / x), integer=_free(int16_version=2), domain=positive_at(0)
    ),
    "SQRT": _unary(
        gradient=_slope(lambda x, y: 0.5 / np.maximum(y, 1e-3 * y.max())),
        integer=_free(int16_version=2),
        non_negative=always,
        domain=positive_at(0),
        fallbacks=(partial(as_scaled_logarithm, exponent=0.5),),
    ),
    "RSQRT": _unary(
        gradient=_slope(lambda x, y: -0.5 * y * y * y),
        integer=_free(int16_version=3),
        non_negative=always,
        domain=positive_at(0),
    ),
    "SIN": _unary(gradient=_slope(lambda x, y: np.cos(x)), integer=_periodic(tabulated=np.sin)),
    "COS": _unary(gradient=_slope(lambda x, y: -np.sin(x)), integer=_periodic(tabulated=np.cos)),
    # Noise moves a rounded value as far as any other, on average.
    **dict.fromkeys(("CEIL", "FLOOR", "ROUND"), _unary(gradient=unchanged)),
    **dict.fromkeys(("SIGN", "ZEROS_LIKE"), _unary(gradient=no_slope)),
}
