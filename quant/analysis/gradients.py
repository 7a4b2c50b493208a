"""Carries a gradient back through one op, by its definition's rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from quant.backends.litert.runtime import fragment
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Array
from quant.ops.registry import definition
from quant.ops.roles import real_operands


def backward(
    op: Op, gradients: list[Array], values: Mapping[Tensor, Array], random: np.random.Generator
) -> list[tuple[Tensor, Array]]:
    """The gradients of the op's live operands, given those of its results."""
    live = [t for t in op.operands if t.dtype in ("float32", "complex64") and not t.is_constant]
    if not live:
        return []
    xs = [t.values if t.is_constant else values.get(t, gradients[0]) for t in op.operands]
    result = values[op.output]
    rule = definition(op).gradient
    if callable(rule):
        found = rule(op, gradients[0], result, xs)
    elif rule == "by position" and _has_known_positions(op, values):
        return _moved_back(op, gradients, live)
    else:
        return [
            (t, _guess(gradients, result, values[t], random)) for t in live if not t.is_variable
        ]
    pairs = zip(op.operands, found, strict=False)
    return [(t, _summed_to(g, values[t].shape)) for t, g in pairs if g is not None and t in live]


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(gradient.sum(axis=axes)).reshape(shape)


def _guess(gradients: list[Array], result: Array, x: Array, random: np.random.Generator) -> Array:
    """For an op that is not known: as if it passed relative errors on unchanged."""
    energy = sum(float(np.vdot(g, g).real) for g in gradients) * np.mean(
        np.abs(result).astype(float) ** 2
    )
    spread = np.sqrt(energy / max(float(np.vdot(x, x).real), 1e-30))
    return random.standard_normal(x.shape, np.float32) * np.float32(spread)


def _has_known_positions(op: Op, values: Mapping[Tensor, Array]) -> bool:
    fixed = all(t.is_float or t.is_constant for t in op.operands)
    static = all(
        t.shape == values[t].shape and not t.open_shape
        for t in values.keys() & {*op.operands, *op.outputs}
    )
    exact = sum(tensor.size for tensor in op.operands) < 1 << 24  # positions travel as float32
    return fixed and static and exact


@lru_cache(4096)
def _origins(op: Op) -> list[Array]:
    """For each result's values, their place in all the real operands, from 1. Zero is padding."""
    operands = list(dict.fromkeys(real_operands(op)))
    fed = {tensor: replace(tensor, weight=None) for tensor in operands}
    starts = np.cumsum([1, *(tensor.size for tensor in operands)])
    probe = replace(op, inputs=[fed.get(t, t) if t else None for t in op.inputs])
    session = fragment(list(fed.values()), op.outputs, [probe])
    places = [
        np.arange(start, start + t.size, dtype=np.float32).reshape(t.shape)
        for t, start in zip(operands, starts, strict=False)
    ]
    return [result.astype(np.int32).ravel() for result in session.run(places)]


def _moved_back(op: Op, gradients: list[Array], live: list[Tensor]) -> list[tuple[Tensor, Array]]:
    operands = list(dict.fromkeys(real_operands(op)))
    starts = np.cumsum([1, *(tensor.size for tensor in operands)])
    totals = np.bincount(np.concatenate(_origins(op)), np.concatenate(gradients, None), starts[-1])
    return [
        (tensor, totals[start : start + tensor.size].astype(np.float32).reshape(tensor.shape))
        for tensor, start in zip(operands, starts, strict=False)
        if tensor in live
    ]
