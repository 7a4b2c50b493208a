"""Ops that normalize along the last axis."""

from __future__ import annotations

import math

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.grid import EVERYTHING, Array, Range
from quant.ir.options import Fused, LocalResponseNormalization, Softmax
from quant.ops.arithmetic import TINY
from quant.ops.chain import Chain
from quant.ops.common import always, in_int16, is_static_float, same_shape
from quant.ops.definition import IntegerKernel, OpDef, Rewrite, Sight

_SOFTMAX_REACH = 6.0  # exp(-6) is under a step of the int8 result, 1/256
_WEAKER_PEAKS = 0.1  # of the peaks' range, for rows weaker than any that calibration saw


def _softmax_gradient(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [op.options_as(Softmax).beta * y * (g - (g * y).sum(-1, keepdims=True))]


def _l2_normalization(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    norms = np.maximum(np.linalg.norm(xs[0], axis=-1, keepdims=True), 1e-6)
    return [(g - y * (g * y).sum(-1, keepdims=True)) / norms]


def _visible_logits(op: Op, tensor: Tensor, sight: Sight) -> Range:
    """A whole row of logits this far under its peak adds next to nothing to the sum."""
    beta, weakest = op.options_as(Softmax).beta, sight.weakest_peak(tensor)
    if weakest is None or beta <= 0:
        return EVERYTHING
    peak = weakest - _WEAKER_PEAKS * (sight.span(tensor)[1] - weakest)
    return float(peak - (_SOFTMAX_REACH * sight.reach + math.log(tensor.shape[-1])) / beta), np.inf


def _as_shifted_logits(op: Op) -> list[Op] | None:
    if not is_static_float(op):
        return None
    chain = Chain(op.output)
    shifted = chain.apply("SUB", op.input(0), chain.along_last_axis("REDUCE_MAX", op.input(0)))
    total = chain.along_last_axis("SUM", chain.apply("EXP", shifted))
    chain.apply("SUB", shifted, chain.apply("LOG", total))
    return chain.finish()


def _as_inverse_length(op: Op) -> list[Op]:
    chain, source = Chain(op.output), op.input(0)
    total = chain.along_last_axis("SUM", chain.apply("MUL", source, source))
    chain.apply("MUL", source, chain.apply("RSQRT", chain.with_number("MAXIMUM", total, TINY)))
    return chain.finish()


def _as_batch_of_rows(op: Op) -> list[Op] | None:
    """A softmax for each pixel of a large image, with the image's rows as a batch."""
    if len(op.output.shape) < 3 or op.output.shape[-3] == 1:
        return None
    chain, (width, depth) = Chain(op.output), op.output.shape[-2:]
    rows = chain.shaped(op.input(0), op.output.size // (width * depth), 1, width, depth)
    return chain.finish(chain.add("rows", "SOFTMAX", [rows], rows.shape, op.options))


def _as_scaled_logits(op: Op) -> list[Op]:
    chain = Chain(op.output)
    logits = chain.with_number("MUL", op.input(0), op.options_as(Softmax).beta)
    return chain.finish(chain.add("plain", op.kind, [logits], logits.shape, Softmax()))


DEFINITIONS = {
    "SOFTMAX": OpDef(
        options=Softmax,
        roles=("softmax", "gate"),
        shape=same_shape,
        gradient=_softmax_gradient,
        integer=IntegerKernel(
            scale="fixed", int16_version=3, output=(1 / 256, -128), mixes_types=True
        ),
        visible=_visible_logits,
        non_negative=always,
        fallbacks=(_as_batch_of_rows, _as_scaled_logits),
    ),
    "LOG_SOFTMAX": OpDef(
        roles=("softmax",),
        shape=same_shape,
        gradient=lambda op, g, y, xs: [g - np.exp(y) * g.sum(-1, keepdims=True)],
        integer=IntegerKernel(scale="fixed", output=(1 / 16, 127)),
        rewrites=(Rewrite(_as_shifted_logits, in_int16),),
        fallbacks=(_as_shifted_logits,),
    ),
    "L2_NORMALIZATION": OpDef(
        options=Fused,
        roles=("gate",),
        shape=same_shape,
        gradient=_l2_normalization,
        integer=IntegerKernel(scale="fixed", output=(1 / 128, 0)),
        fallbacks=(_as_inverse_length,),
    ),
    "LOCAL_RESPONSE_NORMALIZATION": OpDef(
        options=LocalResponseNormalization, shape=same_shape, gradient=None
    ),
}
