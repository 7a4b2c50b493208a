"""Carries a gradient back through one op. Only its size matters, so some are approximate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np

from quant.backends.litert.runtime import Session
from quant.backends.litert.writer import serialize
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.window import Window
from quant.ops.roles import RULES, constant_filter, real_operands, scale_rule

# Takes the op, the gradient of its result, the result, and its operands' values. Gives the
# gradients of the first so many operands.
Backward = Callable[[Op, Array, Array, list[Array]], list[Array | None]]


def _sigmoid(x: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


def _gelu_slope(x: Array) -> Array:
    gate = _sigmoid(1.702 * x)
    return np.asarray(gate * (1 + 1.702 * x * (1 - gate)))


_SLOPES: dict[str, Callable[[Op, Array, Array], Array]] = {
    "ABS": lambda op, x, y: np.sign(x),
    "COS": lambda op, x, y: -np.sin(x),
    "ELU": lambda op, x, y: np.minimum(y + 1, 1),
    "EXP": lambda op, x, y: y,
    "GELU": lambda op, x, y: _gelu_slope(x),
    "HARD_SWISH": lambda op, x, y: np.where(x > 3, 1, (x > -3) * (x / 3 + 0.5)),
    "LEAKY_RELU": lambda op, x, y: np.where(x > 0, np.float32(1), np.float32(op.options.alpha)),
    "LOG": lambda op, x, y: 1 / x,
    "LOGISTIC": lambda op, x, y: y * (1 - y),
    "RSQRT": lambda op, x, y: -0.5 * y * y * y,
    "SIN": lambda op, x, y: np.cos(x),
    "SQRT": lambda op, x, y: 0.5 / np.maximum(y, 1e-3 * y.max()),
    "SQUARE": lambda op, x, y: 2 * x,
    "TANH": lambda op, x, y: 1 - y * y,
}


def _conv(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    x, weights = xs[:2]
    depthwise = op.kind == "DEPTHWISE_CONV_2D"

    def through(row: int, column: int, part: Array) -> Array:
        if depthwise:
            spread = part * weights[0, row, column]
            extra = spread.shape[3] > x.shape[3]
            return np.asarray(
                spread.reshape(*part.shape[:3], x.shape[3], -1).sum(4) if extra else spread
            )
        groups = x.shape[3] // weights.shape[3]
        rows = part.reshape(-1, groups, len(weights) // groups).transpose(1, 0, 2)
        spread = rows @ weights[:, row, column].reshape(groups, -1, weights.shape[3])
        return np.asarray(spread.transpose(1, 0, 2).reshape(*part.shape[:3], -1))

    if weights.shape[1:3] == (1, 1) and x.shape[:3] == g.shape[:3]:
        return [through(0, 0, g)]
    result = np.zeros_like(x)
    for row, column, fine, coarse in Window.of(op, x.shape, g.shape).overlaps():
        result[fine] += through(row, column, g[coarse])
    return [result]


def _transposed_conv(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    result = np.zeros_like(xs[2])
    for row, column, fine, coarse in Window.of(op, g.shape, result.shape).overlaps():
        result[coarse] += g[fine] @ xs[1][:, row, column]
    return [None, None, result]


def _dense(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    rows = g.reshape(-1, len(xs[1]))
    of_weights = None if op.input(1).is_constant else rows.T @ xs[0].reshape(len(rows), -1)
    return [(rows @ xs[1]).reshape(xs[0].shape), of_weights]


def _matrix_product(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    def flipped(matrix: Array, flip: bool) -> Array:
        return matrix.mT if flip else matrix

    flip_x, flip_y = getattr(op.options, "adjX", False), getattr(op.options, "adjY", False)
    left, right = flipped(xs[0], flip_x), flipped(xs[1], flip_y)
    return [flipped(g @ right.mT, flip_x), flipped(left.mT @ g, flip_y)]


def _pool(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    window, result = Window.of(op, xs[0].shape, g.shape), np.zeros_like(xs[0])
    left = g.copy()  # of equal maxima, the first takes the gradient
    for _, _, fine, coarse in window.overlaps():
        if op.kind == "MAX_POOL_2D":
            claimed = left[coarse] * (xs[0][fine] == y[coarse])
            result[fine] += claimed
            left[coarse] -= claimed
        else:
            result[fine] += g[coarse] / (window.taps[0] * window.taps[1])
    return [result]


def _reduction(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    x = xs[0]
    axes = set((np.ravel(xs[1]) % x.ndim).tolist())
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if op.kind.startswith("REDUCE"):
        return [g.reshape(shape) * (x == y.reshape(shape))]
    share = g.size / x.size if op.kind == "MEAN" else 1
    return [np.broadcast_to(g.reshape(shape) * share, x.shape)]


def _resize(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    for axis in (1, 2):
        old, new = xs[0].shape[axis], g.shape[axis]
        centres = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
        shares = np.maximum(1 - np.abs(np.arange(old)[:, None] - centres), 0).astype(np.float32)
        g = np.moveaxis(np.tensordot(shares, g, (1, axis)), 0, axis)
    return [g]


def _pad(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    sizes = zip(xs[1][:, 0], xs[0].shape, strict=True)
    return [g[tuple(slice(before, before + size) for before, size in sizes)]]


def _concatenation(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    axis = op.options.axis
    return list(np.split(g, np.cumsum([x.shape[axis] for x in xs[:-1]], dtype=int), axis))


def _l2_normalization(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    norms = np.maximum(np.linalg.norm(xs[0], axis=-1, keepdims=True), 1e-6)
    return [(g - y * (g * y).sum(-1, keepdims=True)) / norms]


def _product(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [None if op.input(i).is_constant else g * xs[1 - i] for i in (0, 1)]


def _reshape(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    return [g.reshape(xs[0].shape)]


_BACKWARD: dict[str, Backward] = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D"), _conv),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _pool),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), _reduction),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD"), _pad),
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "FAKE_QUANT"), _reshape),
    # The caller has already applied a clamp.
    **{kind: _reshape for kind, rule in RULES.items() if rule.clamp},
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), lambda op, g, y, xs: [g * (x == y) for x in xs]),
    **dict.fromkeys(
        ("SELECT", "SELECT_V2"), lambda op, g, y, xs: [None, *(g * (x == y) for x in xs[1:])]
    ),
    "TRANSPOSE_CONV": _transposed_conv,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _matrix_product,
    "RESIZE_BILINEAR": _resize,
    "CONCATENATION": _concatenation,
    "L2_NORMALIZATION": _l2_normalization,
    "MUL": _product,
    "ADD": lambda op, g, y, xs: [g, g],
    "SUB": lambda op, g, y, xs: [g, -g],
    "NEG": lambda op, g, y, xs: [-g],
    "DIV": lambda op, g, y, xs: [g / xs[1], -g * y / xs[1]],
    "SQUARED_DIFFERENCE": lambda op, g, y, xs: [(d := 2 * g * (xs[0] - xs[1])), -d],
    "PRELU": lambda op, g, y, xs: [g * np.where(xs[0] > 0, 1, xs[1])],
    "TRANSPOSE": lambda op, g, y, xs: [g.transpose(np.argsort(xs[1] % g.ndim))],
    "SOFTMAX": lambda op, g, y, xs: [op.options.beta * y * (g - (g * y).sum(-1, keepdims=True))],
    "LOG_SOFTMAX": lambda op, g, y, xs: [g - np.exp(y) * g.sum(-1, keepdims=True)],
}


def backward(
    op: Op, gradients: list[Array], values: Mapping[Tensor, Array], random: np.random.Generator
) -> list[tuple[Tensor, Array]]:
    """The gradients of the op's live operands, given those of its results."""
    live = [tensor for tensor in real_operands(op) if not tensor.is_constant]
    if not live:
        return []
    xs = [t.values if t.is_constant else values.get(t, gradients[0]) for t in op.operands]
    result = values[op.output]
    found: list[Array | None]
    if op.kind in _SLOPES:
        found = [gradients[0] * _SLOPES[op.kind](op, xs[0], result)]
    elif op.kind in _BACKWARD and (op.kind != "CONV_2D" or constant_filter(op)):
        found = _BACKWARD[op.kind](op, gradients[0], result, xs)
    elif _moves_by_position(op):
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
    energy = sum(float(np.vdot(g, g)) for g in gradients) * np.mean(result.astype(float) ** 2)
    spread = np.sqrt(energy / max(float(np.vdot(x, x)), 1e-30))
    return random.standard_normal(x.shape, np.float32) * np.float32(spread)


def _moves_by_position(op: Op) -> bool:
    fixed = all(t.is_float or t.is_constant for t in op.operands)
    static = all(t.open_shape is None for t in (*op.operands, *op.outputs))
    exact = sum(tensor.size for tensor in op.operands) < 1 << 24  # positions travel as float32
    return scale_rule(op) == "move" and op.kind != "TOPK_V2" and fixed and static and exact


@lru_cache(4096)
def _origins(op: Op) -> list[Array]:
    """For each result's values, their place in all the real operands, from 1. Zero is padding."""
    operands = list(dict.fromkeys(real_operands(op)))
    fed = {tensor: replace(tensor, data=None) for tensor in operands}
    starts = np.cumsum([1, *(tensor.size for tensor in operands)])
    probe = replace(op, inputs=[fed.get(t, t) if t else None for t in op.inputs])
    session = Session(
        serialize(Model([Subgraph(list(fed.values()), op.outputs, [probe])])), "builtin"
    )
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
