"""Spells ops that lack an integer kernel, in some or all types, with ops that have one."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from quant.backends.litert.schema import SAME, options
from quant.ir.edit import Chain
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.roles import clamp_of, fused_activation, scale_rule
from quant.passes.substitute import is_static

_UNSIGNED = ("ABS", "EXP", "SQRT", "RSQRT", "SQUARE", "SQUARED_DIFFERENCE", "LOGISTIC", "SOFTMAX")
_KEEP_SIGN = ("ADD", "MUL", "DIV", "SUM", "MEAN", "CAST", "POW")


def _last_axis(chain: Chain, role: str, kind: str, tensor: Tensor) -> Tensor:
    inputs = [tensor, chain.constant(f"{role}_axis", [len(tensor.shape) - 1], "int32")]
    shape = (*tensor.shape[:-1], 1)
    return chain.add(role, kind, inputs, shape, options("Reducer", keepDims=True))


def _applies(op: Op, *kinds: str) -> bool:
    return op.kind in kinds and op.output.is_float and is_static(op.output)


def as_repeated_product(op: Op) -> list[Op] | None:
    """POW with the exponents of norms and of GELU's approximation."""
    if not _applies(op, "POW") or not op.input(1).is_constant or np.ptp(op.input(1).values):
        return None
    base, exponent, chain = op.input(0), float(op.input(1).values.flat[0]), Chain(op.output)
    if base.shape != op.output.shape or exponent not in (-0.5, 0.5, 2, 3, 4):
        return None
    if abs(exponent) == 0.5:
        chain.apply("SQRT" if exponent > 0 else "RSQRT", base)
    elif (square := chain.apply("MUL", base, base)) and exponent > 2:
        chain.apply("MUL", square, base if exponent == 3 else square)
    return chain.finish()


def as_planar_convolution(op: Op) -> list[Op] | None:
    """CONV_3D as CONV_2D on a batch of frames, each with its neighbours as further channels."""
    if not _applies(op, "CONV_3D") or not op.input(1).is_constant or op.input(1).trained:
        return None
    source, weights, opts, chain = op.input(0), op.input(1).values, op.options, Chain(op.output)
    batch, frames, height, width, depth = source.shape
    taps, count = len(weights), op.output.shape[1]
    span = (count - 1) * opts.strideD + 1
    missing = span + (taps - 1) * opts.dilationDFactor - frames
    source = chain.reshape("frames", source, (batch, frames, height * width, depth))
    if opts.padding == SAME and missing > 0:
        amounts = [[0, 0], [missing // 2, missing - missing // 2], [0, 0], [0, 0]]
        inputs = [source, chain.constant("amounts", amounts, "int32")]
        source = chain.add("padded", "PAD", inputs, (batch, frames + missing, *source.shape[2:]))
    shape, parts = (batch, count, *source.shape[2:]), []
    for start in range(0, taps * opts.dilationDFactor, opts.dilationDFactor):
        bounds = [0, start, 0, 0], [batch, start + span, *shape[2:]], [1, opts.strideD, 1, 1]
        inputs = [source, *(chain.constant("bounds", row, "int32") for row in bounds)]
        parts.append(
            chain.add(f"tap{start}", "STRIDED_SLICE", inputs, shape, options("StridedSlice"))
        )
    joining = options("Concatenation", axis=3)
    stacked = chain.add("taps", "CONCATENATION", parts, (*shape[:3], taps * depth), joining)
    planar = options("Conv2D")
    vars(planar).update({name: value for name, value in vars(opts).items() if name in vars(planar)})
    filters = weights.transpose(4, 1, 2, 0, 3)
    inputs = [
        chain.reshape("planes", stacked, (batch * count, height, width, taps * depth)),
        chain.constant("weights", filters.reshape(*filters.shape[:3], -1)),
        op.optional_input(2) or chain.constant("bias", np.zeros(len(filters))),
    ]
    result = chain.add("planar", "CONV_2D", inputs, (batch * count, *op.output.shape[2:]), planar)
    chain.reshape("volume", result, op.output.shape)
    return chain.finish()


def as_two_branches(op: Op) -> list[Op] | None:
    """PRELU's int16 kernel is wrong, and ELU has none."""
    if not _applies(op, "PRELU", "ELU"):
        return None
    source, chain = op.input(0), Chain(op.output)
    below = chain.apply("MINIMUM", source, chain.constant("zero", 0))
    if op.kind == "PRELU":
        below = chain.apply("MUL", below, op.input(1))
    else:
        below = chain.apply("SUB", chain.apply("EXP", below), chain.constant("one", 1))
    chain.apply("ADD", chain.apply("RELU", source), below)
    return chain.finish()


def as_shifted_logits(op: Op) -> list[Op] | None:
    """LOG_SOFTMAX has no int16 kernel."""
    if not _applies(op, "LOG_SOFTMAX"):
        return None
    chain = Chain(op.output)
    shifted = chain.apply("SUB", op.input(0), _last_axis(chain, "peak", "REDUCE_MAX", op.input(0)))
    total = _last_axis(chain, "total", "SUM", chain.apply("EXP", shifted))
    chain.apply("SUB", shifted, chain.apply("LOG", total))
    return chain.finish()


def as_transposition(op: Op) -> list[Op] | None:
    """DEPTH_TO_SPACE and SPACE_TO_DEPTH have no int16 kernel."""
    if not _applies(op, "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"):
        return None
    chain, block, spreads = Chain(op.output), op.options.blockSize, op.kind == "DEPTH_TO_SPACE"
    batch, height, width, depth = (op.input(0) if spreads else op.output).shape
    deep = (batch * height, width, block, depth // block)
    wide = (batch * height, block, width, depth // block)
    blocks = chain.reshape("blocks", op.input(0), deep if spreads else wide)
    inputs = [blocks, chain.constant("order", [0, 2, 1, 3], "int32")]
    moved = chain.add("moved", "TRANSPOSE", inputs, wide if spreads else deep)
    chain.reshape("image", moved, op.output.shape)
    return chain.finish()


def as_live_product(op: Op) -> list[Op] | None:
    """A dense layer whose weights are computed is sound only in int8, and only with no bias."""
    if not _applies(op, "FULLY_CONNECTED") or op.input(1).is_constant or fused_activation(op):
        return None
    source, weights, chain = op.input(0), op.input(1), Chain(op.output)
    units, width = weights.shape
    inputs = [chain.reshape("rows", source, (source.size // width, width)), weights]
    opts = options("BatchMatMul", adjY=True)
    result = chain.add("product", "BATCH_MATMUL", inputs, (source.size // width, units), opts)
    if bias := op.optional_input(2):
        result = chain.apply("ADD", result, bias)
    chain.reshape("shaped", result, op.output.shape)
    return chain.finish()


def _value_operands(op: Op) -> list[Tensor]:
    return [t for t in op.operands if op.outputs and t.dtype == op.output.dtype]


def reciprocals(subgraph: Subgraph) -> Callable[[Op], list[Op] | None]:
    """A rule for DIV, whose integer kernel saturates on the smallest quotients.

    It goes through RSQRT, so it takes only divisors that cannot be negative.
    """
    producers, unsigned = subgraph.producers(), set[Tensor]()

    def is_unsigned(tensor: Tensor) -> bool:
        if tensor.is_constant:
            return bool(tensor.values.min(initial=0) >= 0)
        return tensor in unsigned or tensor.dtype in ("bool", "uint8")

    if any(op.kind == "DIV" for op in subgraph.ops):
        for op in subgraph.ops:
            operands = op.operands if op.kind == "CAST" else _value_operands(op)
            squares = op.kind == "MUL" and op.input(0) is op.input(1)
            floored = clamp_of(op)[0] >= 0 or (
                op.kind == "MAXIMUM" and any(map(is_unsigned, operands))
            )
            keeps = op.kind in _KEEP_SIGN or scale_rule(op) in ("move", "same")
            # A cast to a narrower integer type wraps around.
            keeps &= bool(operands) and (op.kind != "CAST" or op.output.is_float)
            if (
                op.kind in _UNSIGNED
                or squares
                or floored
                or (keeps and all(map(is_unsigned, operands)))
            ):
                unsigned.update(op.outputs)

    def rule(op: Op) -> list[Op] | None:
        if op.kind != "DIV" or not op.output.is_float or op.input(1) not in unsigned:
            return None
        divisor, chain = op.input(1), Chain(op.output)
        if producers[divisor].kind == "SQRT":
            inverse = chain.apply("RSQRT", producers[divisor].input(0))
        else:
            root = chain.apply("RSQRT", divisor)
            inverse = chain.apply("MUL", root, root)
        for new in chain.ops:
            new.output.open_shape = divisor.open_shape
        chain.apply("MUL", op.input(0), inverse)
        chain.ops[-1].options.fusedActivationFunction = fused_activation(op)
        return chain.finish()

    return rule
