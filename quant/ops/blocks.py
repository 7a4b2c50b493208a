"""Blocks that stay one op until their precision is known. No file holds them."""

from __future__ import annotations

from functools import partial
from math import prod

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.options import Attention, BatchMatMul, Fused, LayerNorm, Softmax
from quant.ops.chain import Chain
from quant.ops.common import in_int8, in_integers, same_shape
from quant.ops.definition import OpDef, Rewrite

_MIN_EPSILON = 1e-24  # its root must still be a float32 above zero


def _centred(chain: Chain, op: Op, by_filters: bool) -> Tensor:
    source, width = op.input(0), op.input(0).shape[-1]
    if not op.options_as(LayerNorm).centred:
        return source
    if not by_filters:
        return chain.apply("SUB", source, chain.along_last_axis("MEAN", source))
    mean = chain.dense("mean", source, chain.constant("shares", np.full((1, width), 1 / width)))
    spread = chain.dense("spread", mean, chain.constant("ones", np.ones((width, 1))))
    return chain.apply("SUB", source, spread)


def _as_squares(op: Op) -> list[Op]:
    chain = Chain(op.output)
    centred = _centred(chain, op, by_filters=False)
    variance = chain.along_last_axis("MEAN", chain.apply("MUL", centred, centred))
    variance = chain.with_number("ADD", variance, op.options_as(LayerNorm).epsilon)
    chain.apply("MUL", centred, chain.apply("RSQRT", variance))
    return chain.finish()


def _as_squares_of_shares(op: Op) -> list[Op]:
    """Each row is first divided by its mean size, since a few tokens are far larger than the rest.

    Their squares would leave the others no codes. An error in that first factor cancels.
    """
    chain, epsilon = Chain(op.output), max(op.options_as(LayerNorm).epsilon, _MIN_EPSILON)
    centred = _centred(chain, op, by_filters=False)
    size = chain.along_last_axis("MEAN", chain.apply("ABS", centred))
    inverse = _reciprocal(chain, chain.with_number("MAXIMUM", size, epsilon**0.5))
    shares = chain.apply("MUL", centred, inverse)
    variance = chain.along_last_axis("MEAN", chain.apply("MUL", shares, shares))
    floor = chain.apply("MUL", inverse, chain.with_number("MUL", inverse, epsilon))
    chain.apply("MUL", shares, chain.apply("RSQRT", chain.apply("ADD", variance, floor)))
    return chain.finish()


def _reciprocal(chain: Chain, tensor: Tensor) -> Tensor:
    root = chain.apply("RSQRT", tensor)
    return chain.apply("MUL", root, root)


def _as_projection(op: Op) -> list[Op]:
    """No tensor holds squares, which 8 bits cannot: a length is a vector times its direction.

    Both L2_NORMALIZATION and BATCH_MATMUL sum in 32 bits. The filters on the way let the main
    path be equalized while the length is taken from plain values.
    """
    chain, (*outer, width) = Chain(op.output), op.output.shape
    centred, rows = _centred(chain, op, by_filters=True), prod(outer)
    plain = chain.reshape("rows", chain.affine("plain", centred, width**-0.5, 0), (rows, 1, width))
    # One more value adds epsilon under the root.
    amounts = chain.constant("amounts", [[0, 0], [0, 0], [0, 1]], "int32")
    extra = chain.constant("epsilon", max(op.options_as(LayerNorm).epsilon, _MIN_EPSILON) ** 0.5)
    padded = chain.add("padded", "PADV2", [plain, amounts, extra], (rows, 1, width + 1))
    direction = chain.add("direction", "L2_NORMALIZATION", [padded], padded.shape, Fused())
    length = chain.add(
        "length", "BATCH_MATMUL", [padded, direction], (rows, 1, 1), BatchMatMul(adj_y=True)
    )
    chain.apply("MUL", centred, _reciprocal(chain, chain.reshape("column", length, (*outer, 1))))
    return chain.finish()


def _as_depthwise_filter(op: Op) -> list[Op]:
    chain = Chain(op.output)
    chain.affine("scaled", op.input(0), op.input(1).values, op.input(2).values)
    return chain.finish()


def _as_arithmetic(op: Op) -> list[Op]:
    chain = Chain(op.output)
    scaled = chain.apply("MUL", op.input(0), op.input(1))
    if op.input(2).values.any():
        chain.apply("ADD", scaled, op.input(2))
    return chain.finish()


def _attended_shape(op: Op) -> list[Shape]:
    (*batch, queries, _), values = op.input(0).shape, op.input(1).shape
    width = values[-2 if op.options_as(Attention).adj_y else -1]
    return [(*np.broadcast_shapes(tuple(batch), values[:-2]), queries, width)]


def _weighted_values(chain: Chain, op: Op, weights: Tensor) -> Tensor:
    options = BatchMatMul(adj_y=op.options_as(Attention).adj_y)
    return chain.add("weighted", "BATCH_MATMUL", [weights, op.input(1)], op.output.shape, options)


def _as_softmax(op: Op) -> list[Op]:
    chain, scores, options = (
        Chain(op.output),
        op.input(0),
        Softmax(beta=op.options_as(Attention).beta),
    )
    _weighted_values(chain, op, chain.add("weights", "SOFTMAX", [scores], scores.shape, options))
    return chain.finish()


def _as_late_division(op: Op) -> list[Op]:
    """SOFTMAX's steps of 1/256 erase a row that is spread over many keys.

    Dividing wholly after the product would leave a peaked row's result as few codes. So the weights
    are divided by the root of their sum, and the result by the sum of the weights as rounded.
    """
    chain, scores, beta = Chain(op.output), op.input(0), op.options_as(Attention).beta
    shifted = chain.apply("SUB", scores, chain.along_last_axis("REDUCE_MAX", scores))
    powers = chain.apply("EXP", shifted if beta == 1 else chain.with_number("MUL", shifted, beta))
    weights = chain.apply("MUL", powers, chain.apply("RSQRT", chain.along_last_axis("SUM", powers)))
    share = _reciprocal(chain, chain.along_last_axis("SUM", weights))
    chain.apply("MUL", _weighted_values(chain, op, weights), share)
    return chain.finish()


_block = partial(OpDef, roles=("block",), shape=same_shape, gradient=None)

DEFINITIONS = {
    # Along the last axis, with no gain or offset. Without `centred` it is RMS norm.
    "LAYER_NORM": _block(
        options=LayerNorm,
        rewrites=(
            Rewrite(_as_projection, in_int8, needs_equalization=True),
            Rewrite(_as_squares_of_shares, in_integers),
            Rewrite(_as_squares),
        ),
    ),
    # The softmax of the first operand, times the second.
    "ATTENTION": _block(
        options=Attention,
        shape=_attended_shape,
        rewrites=(Rewrite(_as_late_division, in_int8), Rewrite(_as_softmax)),
    ),
    # x * gain + offset, with a constant of each for every channel.
    "AFFINE": _block(
        rewrites=(Rewrite(_as_depthwise_filter, in_integers), Rewrite(_as_arithmetic))
    ),
}
