"""Spells arithmetic that a device lacks with the ops that it has."""

from __future__ import annotations

import numpy as np

from quant.backends.litert.schema import options
from quant.ir.edit import Chain
from quant.ir.graph import Op, Tensor
from quant.ops.roles import clamp_of, fused_activation
from quant.passes.moves import finished, moved, shaped, transposed

# sigmoid(x * (a + b * x^2)) is within 0.0002 of the normal distribution, and flat beyond the edge.
_GELU_LINEAR, _GELU_CUBIC, _GELU_EDGE = 1.5957691, 0.0713548, 4.0
_TINY = 1e-12


def _with(chain: Chain, kind: str, tensor: Tensor, number: float) -> Tensor:
    return chain.apply(kind, tensor, chain.constant(f"number{len(chain.ops)}", number))


def _clipped(chain: Chain, tensor: Tensor, low: float, high: float) -> Tensor:
    return _with(chain, "MINIMUM", _with(chain, "MAXIMUM", tensor, low), high)


def as_bounds(op: Op) -> list[Op] | None:
    if op.kind not in ("RELU_0_TO_1", "RELU_N1_TO_1"):
        return None
    chain = Chain(op.output)
    _clipped(chain, op.input(0), *clamp_of(op))
    return chain.finish()


def as_gated_gelu(op: Op) -> list[Op] | None:
    if op.kind != "GELU":
        return None
    chain = Chain(op.output)
    near = _clipped(chain, op.input(0), -_GELU_EDGE, _GELU_EDGE)
    slope = chain.apply("MUL", near, _with(chain, "MUL", near, _GELU_CUBIC))
    logits = chain.apply("MUL", near, _with(chain, "ADD", slope, _GELU_LINEAR))
    chain.apply("MUL", op.input(0), chain.apply("LOGISTIC", logits))
    return chain.finish()


def as_scaled_logarithm(op: Op) -> list[Op] | None:
    """A root, or a power whose exponent is no whole number, and so whose base is not negative."""
    if op.kind == "SQRT":
        exponent = 0.5
    elif op.kind == "POW" and op.input(1).is_constant and op.input(1).size == 1:
        exponent = op.input(1).values.item()
    else:
        return None
    if exponent % 1 == 0:
        return None
    chain = Chain(op.output)
    logarithm = chain.apply("LOG", _with(chain, "MAXIMUM", op.input(0), _TINY))
    return finished(chain, chain.apply("EXP", _with(chain, "MUL", logarithm, exponent)))


def as_signed_reciprocal(op: Op) -> list[Op] | None:
    """DIV by a tensor of either sign."""
    if op.kind != "DIV" or not op.output.is_float:
        return None
    chain, divisor = Chain(op.output), op.input(1)
    root = chain.apply("RSQRT", chain.apply("ABS", divisor))
    sign = chain.apply("MUL", chain.apply("MUL", divisor, root), root)
    inverse = chain.apply("MUL", chain.apply("MUL", root, sign), root)
    chain.apply("MUL", op.input(0), inverse)
    chain.ops[-1].options.fusedActivationFunction = fused_activation(op)
    return chain.finish()


def as_inverse_length(op: Op) -> list[Op] | None:
    if op.kind != "L2_NORMALIZATION":
        return None
    chain, source, shape = Chain(op.output), op.input(0), op.output.shape
    squares, opts = chain.apply("MUL", source, source), options("Reducer", keepDims=True)
    total = moved(chain, "SUM", squares, [[len(shape) - 1]], (*shape[:-1], 1), opts)
    chain.apply("MUL", source, chain.apply("RSQRT", _with(chain, "MAXIMUM", total, _TINY)))
    return chain.finish()


def as_scaled_sum(op: Op) -> list[Op] | None:
    if op.kind != "MEAN" or not op.output.is_float:
        return None
    chain = Chain(op.output)
    total = chain.add("total", "SUM", op.inputs, op.output.shape, op.options)
    _with(chain, "MUL", total, op.output.size / op.input(0).size)
    return chain.finish()


def as_batch_of_rows(op: Op) -> list[Op] | None:
    """A softmax for each pixel of a large image, with the image's rows as a batch."""
    if op.kind != "SOFTMAX" or len(op.output.shape) < 3 or op.output.shape[-3] == 1:
        return None
    chain, (width, depth) = Chain(op.output), op.output.shape[-2:]
    rows = shaped(chain, op.input(0), op.output.size // (width * depth), 1, width, depth)
    return finished(chain, chain.add("rows", "SOFTMAX", [rows], rows.shape, op.options))


def as_largest_of_last_axis(op: Op) -> list[Op] | None:
    if op.kind not in ("ARG_MIN", "ARG_MAX") or not op.input(1).is_constant:
        return None
    chain, source = Chain(op.output), op.input(0)
    axis, last = op.input(1).values.item() % len(source.shape), len(source.shape) - 1
    if not source.is_float or (op.kind, axis) == ("ARG_MAX", last):
        return None
    if op.kind == "ARG_MIN":
        source = _with(chain, "MUL", source, -1)
    source = transposed(chain, source, *np.delete(range(last + 1), axis).tolist(), axis)
    opts = options("ArgMax", outputType=op.options.outputType)
    moved(chain, "ARG_MAX", source, [last], source.shape[:-1], opts)
    return chain.finish()


def as_chosen_number(op: Op) -> list[Op] | None:
    """A CAST of a mask to float, which an NPU could not hold."""
    if op.kind != "CAST" or op.input(0).dtype != "bool" or not op.output.is_float:
        return None
    chain = Chain(op.output)
    numbers = [chain.constant(f"number{value}", [value]) for value in (1, 0)]
    chain.add("chosen", "SELECT_V2", [op.input(0), *numbers], op.output.shape)
    return chain.finish()


def as_masked_difference(op: Op) -> list[Op] | None:
    """A choice between whole numbers, such as JAX puts before a lookup."""
    if op.kind != "SELECT_V2" or op.output.dtype != "int32":
        return None
    chain, (condition, chosen, other) = Chain(op.output), op.operands
    mask = chain.add("mask", "CAST", [condition], condition.shape)
    chain.apply("ADD", chain.apply("MUL", chain.apply("SUB", chosen, other), mask), other)
    for new in chain.ops:
        new.output.dtype = "int32"
    return chain.finish()
