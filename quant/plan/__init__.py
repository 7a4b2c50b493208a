"""The plan: for every op, the grid of each operand and result. Lowering only writes it down."""

from __future__ import annotations

from dataclasses import dataclass, field

from quant.api.report import Finding
from quant.backends.backend import Backend
from quant.backends.litert.table import LITERT
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Grid, TrainedGrid
from quant.ir.precision import Precision


@dataclass
class Step:
    """An op's precision and grids. None is a float value, or one that is not a real number.

    A float op's constant with a grid is stored on it, and converted unless the op is `dynamic`.
    """

    precision: Precision
    inputs: list[Grid | None]
    outputs: list[Grid | None]

    def input(self, index: int) -> Grid:
        grid = self.inputs[index]
        assert grid is not None
        return grid

    @property
    def output(self) -> Grid:
        grid = self.outputs[0]
        assert grid is not None
        return grid


@dataclass
class Plan:
    """`ends` has the grid of each model input and output that is not float in the file."""

    steps: dict[Op, Step]
    ends: dict[Tensor, Grid] = field(default_factory=dict)
    moved: set[TrainedGrid] = field(default_factory=set)
    findings: list[Finding] = field(default_factory=list)
    backend: Backend = LITERT

    def grids(self) -> dict[Tensor, Grid]:
        """Each tensor's grid: the one it is written on, or else the first it is read on."""
        grids: dict[Tensor, Grid] = {}
        for op, step in self.steps.items():
            pairs = zip((*op.inputs, *op.outputs), step.inputs + step.outputs, strict=True)
            for tensor, grid in pairs:
                if tensor and grid:
                    grids.setdefault(tensor, grid)
        return grids
