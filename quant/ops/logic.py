"""Comparisons, choices and casts."""

from __future__ import annotations

from functools import partial

from quant.ir.graph import Op
from quant.ops.chain import Chain
from quant.ops.common import elementwise, moving, no_slope, unchanged
from quant.ops.definition import IntegerKernel, OpDef, Role

# Comparison kernels rescale by the scale itself, assume it is under 1, and keep 8 more bits.
_COMPARISON_STEPS = (2.0**-10, 1.0)


def _as_chosen_number(op: Op) -> list[Op] | None:
    """A CAST of a mask to float, which an NPU could not hold."""
    if op.input(0).dtype != "bool" or not op.output.is_float:
        return None
    chain = Chain(op.output)
    choices = [chain.constant(f"number{value}", [value]) for value in (1, 0)]
    chain.add("chosen", "SELECT_V2", [op.input(0), *choices], op.output.shape)
    return chain.finish()


def _as_masked_difference(op: Op) -> list[Op] | None:
    """A choice between whole numbers, such as JAX puts before a lookup."""
    if op.output.dtype != "int32":
        return None
    chain, (condition, chosen, other) = Chain(op.output), op.operands
    mask = chain.add("mask", "CAST", [condition], condition.shape, dtype="int32")
    chain.apply("ADD", chain.apply("MUL", chain.apply("SUB", chosen, other), mask), other)
    return chain.finish()


def _as_broadcast_select(op: Op) -> list[Op]:
    """SELECT matches a short condition with the first axis, and SELECT_V2 with the last."""
    chain, condition = Chain(op.output), op.input(0)
    missing = len(op.output.shape) - len(condition.shape)
    condition = chain.shaped(condition, *condition.shape, *[1] * missing)
    chain.add("select", "SELECT_V2", [condition, *op.operands[1:]], op.output.shape)
    return chain.finish()


def _comparison(*roles: Role) -> OpDef:
    return OpDef(
        roles=("comparison", *roles),
        shape=elementwise,
        gradient=no_slope,
        integer=IntegerKernel(scale="index", input_steps=_COMPARISON_STEPS),
    )


_select = partial(
    OpDef, gradient=lambda op, g, y, xs: [None, *(g * (x == y) for x in xs[1:])], carries="near"
)

DEFINITIONS = {
    **dict.fromkeys(("EQUAL", "NOT_EQUAL"), _comparison("equality")),
    **dict.fromkeys(("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), _comparison()),
    **dict.fromkeys(
        ("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"),
        OpDef(shape=elementwise, gradient=no_slope),
    ),
    "SELECT": _select(
        shape=lambda op: [op.input(1).shape],
        integer=moving(int16_version=1),
        fallbacks=(_as_broadcast_select,),
    ),
    "SELECT_V2": _select(
        shape=elementwise,
        integer=moving(int8_version=1, int16_version=1),
        fallbacks=(_as_masked_difference,),
    ),
    "CAST": OpDef(
        roles=("cast", "reads bits", "needs codes"),
        shape=elementwise,
        gradient=unchanged,
        # A cast to an integer type may wrap around.
        non_negative=lambda op, known: op.output.is_float and known(op.input(0)),
        carries="all",
        fallbacks=(_as_chosen_number,),
    ),
    "BITCAST": OpDef(roles=("reads bits", "needs codes"), shape=None, gradient=no_slope),
}
