"""Keeps track of the trained grids that no kernel can hold."""

from __future__ import annotations

from quant.api.errors import InputError
from quant.api.report import Finding
from quant.ir.grid import TrainedGrid


class MovedGrids:
    """The trained grids that had to move. With `strict_grids`, the first one is an error."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self.findings: dict[TrainedGrid, Finding] = {}

    def add(self, node: TrainedGrid, tensor: str, cause: str) -> None:
        message = f"The trained grid {node.name} of tensor {tensor} cannot be kept: {cause}."
        if self.strict:
            raise InputError(
                "grid_not_representable",
                f"{message} Retrain it, or set strict_grids to false to use the nearest grid.",
            )
        remedy = "The nearest grid that a kernel can hold was used. Retrain it for an exact match."
        self.findings[node] = Finding(
            code="grid_moved", severity="warning", tensor=tensor, message=message, remedy=remedy
        )
