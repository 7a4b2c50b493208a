"""Ops that work value by value."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.refusals import Unsupported
from quant.importers.onnx.tensors import PACKED_TYPES
from quant.ir.graph import Tensor

_FLOAT_OPS = {
    "Ceil": "CEIL",
    "Cos": "COS",
    "Erf": "ERF",  # no such op exists: `activations` replaces it
    "Exp": "EXP",
    "Floor": "FLOOR",
    "HardSwish": "HARD_SWISH",
    "Log": "LOG",
    "Round": "ROUND",
    "Sigmoid": "LOGISTIC",
    "Sin": "SIN",
    "Sqrt": "SQRT",
    "Tanh": "TANH",
}
_OPS = {
    "Abs": "ABS",
    "Add": "ADD",
    "And": "LOGICAL_AND",
    "Div": "DIV",
    "Equal": "EQUAL",
    "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
    "Less": "LESS",
    "LessOrEqual": "LESS_EQUAL",
    "Mul": "MUL",
    "Neg": "NEG",
    "Not": "LOGICAL_NOT",
    "Or": "LOGICAL_OR",
    "Sign": "SIGN",
    "Sub": "SUB",
    "Where": "SELECT_V2",
    "Xor": "NOT_EQUAL",
}
_CLAMPS: dict[tuple[float, float], str] = {
    (0, np.inf): "RELU",
    (0, 6): "RELU6",
    (-1, 1): "RELU_N1_TO_1",
    (0, 1): "RELU_0_TO_1",
}
_NO_BOUND = 3e38  # exporters write the largest float for a bound that is absent


def _direct(kind: str, g: Builder, node: Node) -> Tensor:
    return g.apply(kind, *node.tensors)


def _chained(kind: str, g: Builder, node: Node) -> Tensor:
    return reduce(partial(g.apply, kind), node.tensors)


def clamp(g: Builder, x: Tensor, low: float, high: float) -> Tensor:
    low, high = -np.inf if low < -_NO_BOUND else low, np.inf if high > _NO_BOUND else high
    if x.is_float and (low, high) in _CLAMPS:
        return g.apply(_CLAMPS[low, high], x)
    if low > -np.inf:
        x = g.apply("RELU", x) if x.is_float and low == 0 else g.apply("MAXIMUM", x, low)
    return g.apply("MINIMUM", x, high) if high < np.inf else x


def _clip(g: Builder, node: Node) -> Tensor:
    x, bounds = node.x, (node.optional(1), node.optional(2))
    wide = x.dtype if x.dtype in ("float32", "int64") else "int32"
    if all(bound is None or bound.is_constant for bound in bounds):
        (low,), (high,) = node.numbers("min") or [-np.inf], node.numbers("max") or [np.inf]
        coded = node.shared.codes.clipped(g, x, low, high)
        if x.is_constant and not coded:
            return g.constant(np.minimum(np.maximum(x.values, low), high), x.dtype)
        return coded or clamp(g, g.cast(x, wide), low, high)
    for kind, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
        x = g.apply(kind, g.cast(x, wide), g.cast(bound, wide)) if bound else x
    return x


def _cast(g: Builder, node: Node) -> Tensor:
    if node.dtype != node.x.dtype and node.dtype in PACKED_TYPES:
        raise Unsupported(f"to {node.dtype}")
    return g.cast(node.x, node.dtype)


def _power(g: Builder, node: Node) -> Tensor:
    base, exponent = node.tensors
    if base.is_float and exponent.is_constant and exponent.size == 1 and exponent.values == 2:
        return g.reshape(g.mul(base, base), node.shape)
    dtype = "float32" if base.is_float or exponent.is_float else base.dtype
    return g.apply("POW", g.cast(base, dtype), g.cast(exponent, dtype))


def _modulo(g: Builder, node: Node) -> Tensor:
    x, divisor = node.tensors
    if not node.attribute("fmod"):
        return g.apply("FLOOR_MOD", x, divisor)
    size = g.apply("FLOOR_MOD", g.apply("ABS", x), g.apply("ABS", divisor))
    return g.select(g.apply("LESS", x, 0), g.apply("NEG", size), size)


def _reciprocal(g: Builder, node: Node) -> Tensor:
    maker = g.producers.get(node.x)
    if maker and maker.kind == "SQRT":
        return g.apply("RSQRT", maker.input(0))
    return g.apply("DIV", 1, node.x)


def _prelu(g: Builder, node: Node) -> Tensor:
    x, slope = node.tensors
    if slope.is_constant and slope.size == 1:
        return g.apply("LEAKY_RELU", x, alpha=slope.values.item())
    if slope.is_constant and len(x.shape) <= 4:
        return g.apply("PRELU", x, slope)
    return g.add(g.apply("RELU", x), g.mul(g.apply("MINIMUM", x, 0), slope))


def _elu(g: Builder, node: Node) -> Tensor:
    alpha, gain = node.attribute("alpha"), node.attribute("gamma", 1)
    if alpha == 1:
        return g.mul(g.apply("ELU", node.x), gain)
    below = g.mul(g.apply("ELU", g.apply("MINIMUM", node.x, 0)), alpha * gain)
    return g.add(g.mul(g.apply("RELU", node.x), gain), below)


def hard_sigmoid(g: Builder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return g.apply("RELU_0_TO_1", g.add(g.mul(x, alpha), beta))


def _softplus(g: Builder, node: Node) -> Tensor:
    """As max(x, 0) - log(sigmoid(|x|)), in which no tensor has a wider range than x."""
    return g.sub(
        g.apply("RELU", node.x), g.apply("LOG", g.apply("LOGISTIC", g.apply("ABS", node.x)))
    )


def _hyperbolic(kind: str, g: Builder, node: Node) -> Tensor:
    return g.mul(g.apply(kind, g.apply("EXP", node.x), g.apply("EXP", g.mul(node.x, -1))), 0.5)


def _arctangent(g: Builder, x: Tensor, run: Tensor | None = None) -> Tensor:
    return g.apply("ATAN2", x, run or g.constant(np.ones(x.shape)))  # it does not broadcast


def _cosine_of(g: Builder, sine: Tensor) -> Tensor:
    return g.apply("SQRT", g.mul(g.sub(1, sine), g.add(sine, 1)))


def _is_infinite(g: Builder, node: Node) -> Tensor:
    signs = {"detect_positive": np.inf, "detect_negative": -np.inf}
    tests = [g.apply("EQUAL", node.x, v) for name, v in signs.items() if node.attribute(name)]
    return reduce(partial(g.apply, "LOGICAL_OR"), tests or [g.apply("LESS", node.x, -np.inf)])


def _dropout(g: Builder, node: Node) -> list[Tensor]:
    if any(node.numbers("training_mode")) and any(node.numbers("ratio") or [0.5]):
        raise Unsupported("in training mode")
    return [node.x, g.constant(np.ones(node.x.shape if node.wants(1) else ()), "bool")]


_FORMULAS: dict[str, Callable[[Builder, Node], Tensor]] = {
    "Acos": lambda g, node: _arctangent(g, _cosine_of(g, node.x), node.x),
    "Asin": lambda g, node: _arctangent(g, node.x, _cosine_of(g, node.x)),
    "Atan": lambda g, node: _arctangent(g, node.x),
    "Cosh": partial(_hyperbolic, "ADD"),
    "Elu": _elu,
    "Gelu": lambda g, node: g.apply(
        "GELU", node.x, approximate=node.attribute("approximate") == "tanh"
    ),
    "HardSigmoid": lambda g, node: hard_sigmoid(
        g, node.x, node.attribute("alpha"), node.attribute("beta")
    ),
    "IsInf": _is_infinite,
    "IsNaN": lambda g, node: g.apply("NOT_EQUAL", node.x, node.x),
    "LeakyRelu": lambda g, node: g.apply("LEAKY_RELU", node.x, alpha=node.attribute("alpha")),
    "Mean": lambda g, node: g.mul(_chained("ADD", g, node), 1 / len(node.inputs)),
    "PRelu": _prelu,
    "Reciprocal": _reciprocal,
    "Selu": _elu,
    "Sinh": partial(_hyperbolic, "SUB"),
    "Softplus": _softplus,
    "Tan": lambda g, node: g.apply("DIV", g.apply("SIN", node.x), g.apply("COS", node.x)),
}

CONVERTERS = {
    **{name: Converter(partial(_direct, kind)) for name, kind in _OPS.items()},
    **{name: Converter(partial(_direct, kind), floats=True) for name, kind in _FLOAT_OPS.items()},
    **{name: Converter(formula, floats=True) for name, formula in _FORMULAS.items()},
    "Cast": Converter(_cast, own_types=True),
    "CastLike": Converter(_cast, own_types=True),
    "Clip": Converter(_clip, folds=False, own_types=True),
    "Dropout": Converter(_dropout, folds=False),
    "Max": Converter(partial(_chained, "MAXIMUM")),
    "Min": Converter(partial(_chained, "MINIMUM")),
    "Mod": Converter(_modulo),
    "Pow": Converter(_power),
    "Relu": Converter(lambda g, node: clamp(g, node.x, 0, np.inf)),
    "Sum": Converter(partial(_chained, "ADD")),
}
