"""Recognizes activations that exporters spell out, by their values, whatever the spelling.

For each tensor that depends on one other alone, the ops between them are run on probe values.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.ir.edit import expand
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import Gelu, Options

_MAX_STEPS = 10  # the tanh form of GELU takes 9
# The far values show a clip, which would make it another function.
_FAR = np.geomspace(8, 1e30, 30)
_PROBES = np.concatenate([-_FAR, np.linspace(-7, 7, 57) + 0.01, _FAR])
_erf = np.vectorize(math.erf, otypes=[float])
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "POW": np.power,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "NEG": np.negative,
    "ERF": _erf,
    "TANH": np.tanh,
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_0_TO_1": lambda x: np.clip(x, 0, 1),
}
_INNER = math.sqrt(2 / math.pi) * (_PROBES + 0.044715 * _PROBES**3)
_KNOWN: list[tuple[str, Options | None, Array]] = [
    ("GELU", Gelu(), _PROBES * (1 + _erf(_PROBES / math.sqrt(2))) / 2),
    ("GELU", Gelu(approximate=True), _PROBES * (1 + np.tanh(_INNER)) / 2),
    ("HARD_SWISH", None, _PROBES * np.clip(_PROBES + 3, 0, 6) / 6),
    ("RELU6", None, np.clip(_PROBES, 0, 6)),
]
# Exporters write 1/6 and the root of 2 with as few as five digits, and GELU's forms differ by 5e-4.
_TOLERANCE = 3e-5
# Abramowitz and Stegun 7.1.26, which is within 1.5e-7.
_ERF_SLOPE = 0.3275911
_ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)

_Curves = dict[Tensor, tuple[int, Array]]  # by the tensor that one depends on: steps, and values


def recognize_activations(subgraph: Subgraph) -> None:
    """Also spells out each ERF that is left, for which TFLite has no op."""
    curves: dict[Tensor, _Curves] = {}

    def rule(op: Op) -> list[Op] | None:
        if op.kind not in _FUNCTIONS or not op.output.is_float:
            return None
        curves[op.output] = _curves(op, curves)
        for root, (steps, values) in curves[op.output].items():
            for kind, options, known in _KNOWN if steps > 1 else ():
                if (np.abs(values - known) <= _TOLERANCE * np.maximum(np.abs(known), 1)).all():
                    return [Op(kind, [root], op.outputs, options)]
        return None

    with np.errstate(all="ignore"):
        subgraph.ops = [new for op in subgraph.ops for new in rule(op) or [op]]
    expand(subgraph, _spelled_erf)


def _curves(op: Op, curves: dict[Tensor, _Curves]) -> _Curves:
    live = [tensor for tensor in op.operands if not tensor.is_constant]
    scalars = all(tensor.size == 1 for tensor in op.operands if tensor.is_constant)
    if not live or not scalars or any(tensor.shape != op.output.shape for tensor in live):
        return {}
    known = {tensor: {**curves.get(tensor, {}), tensor: (0, _PROBES)} for tensor in live}
    found = {}
    for root in known[live[0]]:
        if all(root in each for each in known.values()):
            steps = 1 + max(each[root][0] for each in known.values())
            values = [known[t][root][1] if t in known else t.values.item() for t in op.operands]
            found[root] = steps, _FUNCTIONS[op.kind](*values)
    return {root: curve for root, curve in found.items() if curve[0] <= _MAX_STEPS}


def _spelled_erf(op: Op) -> list[Op] | None:
    if op.kind != "ERF":
        return None
    g, x = Builder([], op.name), op.input(0)
    size = g.apply("MINIMUM", g.apply("ABS", x), 4)  # beyond which it is 1 in float32
    t = g.apply("DIV", 1, g.add(g.mul(size, _ERF_SLOPE), 1))
    tail = g.mul(t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        tail = g.mul(g.add(tail, term), t)
    tail = g.mul(tail, g.apply("EXP", g.mul(g.mul(size, size), -1)))
    g.mul(g.apply("SIGN", x), g.sub(1, tail))
    return [*g.ops[:-1], replace(g.ops[-1], outputs=op.outputs)]
