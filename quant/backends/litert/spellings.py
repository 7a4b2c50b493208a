"""Spells a lowered op with those that XNNPACK runs. Each op left out of it costs far more.

The grids are settled by now, so a spelling works out those in between, and needs no calibration.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.grid import Array, Grid
from quant.ir.options import Arithmetic, DepthwiseConv2D, LeakyRelu, Options
from quant.ops.chain import Chain
from quant.ops.convolution import is_grouped, is_pointwise
from quant.ops.matmul import as_dense_layer

# With steps in this range of ratios, XNNPACK takes every op of the spellings (xnnpack_delegate.cc).
_RATIOS = 1 / 64, 64.0
_GATE_STEPS = 1e-3, 4.0


def for_xnnpack(op: Op) -> list[Op]:
    """XNNPACK lacks a float RELU_0_TO_1, and leaving the delegate costs more than a second op."""
    if op.kind != "RELU_0_TO_1" or not op.output.is_float:
        return [op]
    chain = Chain(op.output)
    positive = chain.add("positive", "RELU", op.inputs, op.output.shape)
    chain.add("capped", "MINIMUM", [positive, chain.constant("one", 1)], op.output.shape)
    return chain.finish()


def delegated(op: Op, exact: bool) -> list[Op]:
    """If it must be `exact`, no spelling may round differently from the op's own kernel."""
    if op.kind == "CONV_2D":
        return _as_dense(op)
    spell = _ACTIVATIONS.get(op.kind)
    if spell is None or exact or op.output.dtype != "int8":
        return [op]
    ratio = _grid(op.input(0)).step / _grid(op.output).step
    return (_RATIOS[0] < ratio < _RATIOS[1] and spell(op)) or [op]


def _grid(tensor: Tensor) -> Grid:
    assert tensor.grid is not None
    return tensor.grid


def _as_dense(op: Op) -> list[Op]:
    """XNNPACK takes 4-bit weights only in dense layers, and a 1x1 convolution is one."""
    weights = op.input(1)
    is_packed = weights.dtype == "int4" and weights.shape[3] % 2 == 0
    if is_packed and op.output.dtype != "int16" and is_pointwise(op) and not is_grouped(op):
        return [as_dense_layer(op)]
    return [op]


class _Spelling:
    """Collects int8 ops whose results have the shape of one op's."""

    def __init__(self, op: Op) -> None:
        self.result = op.output
        self.ops: list[Op] = []

    def add(
        self, kind: str, inputs: list[Tensor], grid: Grid, options: Options | None = None
    ) -> Tensor:
        output = replace(self.result, name=f"{self.result.name}/part{len(self.ops)}", grid=grid)
        self.ops.append(Op(kind, list(inputs), [output], options))
        return output

    def constant(self, values: Array | float, grid: Grid) -> Tensor:
        codes = grid.encode(np.asarray(values, np.float32))
        return replace(Tensor.constant(f"{self.result.name}/factor", codes, grid.dtype), grid=grid)

    def number(self, value: float) -> Tensor:
        return self.constant(value, Grid.full("int8", value / 127))

    def finish(self, kind: str, *inputs: Tensor, options: Options | None = None) -> list[Op]:
        return [*self.ops, Op(kind, list(inputs), [self.result], options or Arithmetic())]


def _as_leaky(op: Op, slope: float) -> list[Op]:
    return _Spelling(op).finish("LEAKY_RELU", op.input(0), options=LeakyRelu(alpha=slope))


def _as_two_sides(op: Op) -> list[Op] | None:
    """PRELU. Saturation cuts each side off at zero, and on one step their sum does not round."""
    source, factors, spelling = op.input(0), op.input(1), _Spelling(op)
    if not factors.is_constant or source.shape != op.output.shape:
        return None
    slopes, grid = _grid(factors).decode(factors.values), _grid(op.output)
    if not slopes.any():
        return None
    if not np.ptp(slopes):
        return _as_leaky(op, float(slopes.flat[0]))
    above = spelling.add("QUANTIZE", [source], Grid.full("int8", grid.step, -128))
    if slopes.min() >= 0:
        grid = Grid.full("int8", grid.step, 127)
    else:
        source = spelling.add("QUANTIZE", [source], Grid.full("int8", _grid(source).step, 127))
    if len(source.shape) == 4 and slopes.size == slopes.shape[-1] == source.shape[-1]:
        # A filter runs along a whole row at once, where MUL starts anew at each pixel.
        step = float(np.abs(slopes).max()) / 127
        weights = spelling.constant(slopes.reshape(1, 1, 1, -1), Grid.full("int8", step))
        bias = spelling.constant(
            np.zeros(slopes.size), Grid.full("int32", step * _grid(source).step)
        )
        options = DepthwiseConv2D(padding="VALID")
        below = spelling.add("DEPTHWISE_CONV_2D", [source, weights, bias], grid, options)
    else:
        below = spelling.add("MUL", [source, factors], grid, Arithmetic())
    return spelling.finish("ADD", above, below)


def _as_gated(op: Op) -> list[Op] | None:
    """HARD_SWISH. Saturation clips the gate, and XNNPACK fuses the three ops into one table."""
    source, spelling = op.input(0), _Spelling(op)
    grid = _grid(source)
    if not _GATE_STEPS[0] < grid.step < _GATE_STEPS[1]:
        return None
    finer = Grid.full("int8", grid.step / 6, grid.zero)
    sixth = spelling.add("MUL", [source, spelling.number(1 / 6)], finer, Arithmetic())
    unit = Grid.full("int8", 1 / 255, -128)
    gate = spelling.add("ADD", [sixth, spelling.number(0.5)], unit, Arithmetic())
    return spelling.finish("MUL", source, gate)


_ACTIVATIONS = {
    "ABS": lambda op: _as_leaky(op, -1.0),
    "PRELU": _as_two_sides,
    "HARD_SWISH": _as_gated,
}
