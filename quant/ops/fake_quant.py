"""Fake-quant markers and conversions. A trained grid is replayed with float ops."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import EVERYTHING, Array, Range, TrainedGrid, along
from quant.ir.options import Arithmetic, FakeQuant
from quant.ops.common import same_shape, unchanged
from quant.ops.definition import OpDef, Sight

_Step = tuple[str, Array | None]  # an op, and its constant second operand

_NUMPY = {
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "FLOOR": np.floor,
    "ROUND": np.rint,
}


def replay(subgraph: Subgraph) -> Subgraph:
    """A subgraph that LiteRT can run. It shares the tensors of the given one, which is kept."""
    ops: list[Op] = []
    for op in subgraph.ops:
        ops += _float_ops(op, op.trained_grid) if op.trained_grid else [op]
    return replace(subgraph, inputs=list(subgraph.inputs), outputs=list(subgraph.outputs), ops=ops)


def snap(grid: TrainedGrid, values: Array) -> Array:
    """What the fake-quant node makes of these values."""
    result = np.array(values, np.float32)
    for kind, operand in _steps(grid):
        operands = [] if operand is None else [along(operand, grid.axis or 0, result.ndim)]
        _NUMPY[kind](result, *operands, out=result)
    return result


def _steps(grid: TrainedGrid) -> list[_Step]:
    """No two steps may be merged: float32 rounding decides which way a tie goes."""
    low, high = grid.low.astype(np.float32), grid.high.astype(np.float32)
    clip: list[_Step] = [("MAXIMUM", low * grid.scale), ("MINIMUM", high * grid.scale)]
    to_codes: list[_Step] = [("DIV", grid.scale) if grid.inverse is None else ("MUL", grid.inverse)]
    if grid.op.startswith("FakeQuant") and low.any():  # these count from the range's lower end
        to_codes = [("SUB", low * grid.scale), *to_codes, ("ADD", low)]
    half_up: list[_Step] = [("ADD", np.array([0.5], np.float32)), ("FLOOR", None)]
    rounding = half_up if grid.ties == "up" else [("ROUND", None)]
    return [*clip, *to_codes, *rounding, ("MUL", grid.scale)]


def _float_ops(marker: Op, grid: TrainedGrid) -> list[Op]:
    value, result = marker.input(0), marker.output
    steps = _steps(grid)
    ops = []
    for index, (kind, operand) in enumerate(steps, start=1):
        name = f"{result.name}/replay{index}"
        inputs: list[Tensor | None] = [value]
        if operand is not None:
            shaped = along(operand, grid.axis or 0, len(result.shape))
            inputs.append(Tensor.constant(f"{name}/operand", shaped))
        last = index == len(steps)
        value = result if last else Tensor(name, result.shape, open_shape=result.open_shape)
        arithmetic = kind in ("ADD", "SUB", "MUL", "DIV")
        ops.append(Op(kind, inputs, [value], Arithmetic() if arithmetic else None))
    return ops


def _visible(op: Op, tensor: Tensor, sight: Sight) -> Range:
    return op.trained_grid.range if op.trained_grid else EVERYTHING


DEFINITIONS = {
    "FAKE_QUANT": OpDef(
        options=FakeQuant, roles=("impure",), shape=same_shape, gradient=unchanged, visible=_visible
    ),
    **dict.fromkeys(
        ("QUANTIZE", "DEQUANTIZE"),
        OpDef(roles=("conversion",), shape=same_shape, gradient=unchanged),
    ),
}
