"""The report's table of layers."""

from __future__ import annotations

from quant.api.report import Layer
from quant.ir.graph import Tensor
from quant.ir.grid import Grid
from quant.plan import Plan


def layer_rows(plan: Plan) -> list[Layer]:
    def types(tensors: list[Tensor | None], grids: list[Grid | None]) -> list[str]:
        return [(grid or t).dtype for t, grid in zip(tensors, grids, strict=True) if t]

    rows: dict[tuple[str, str], Layer] = {}
    for op, step in plan.steps.items():
        name, kind = op.layer
        row = rows.setdefault(
            op.layer,
            Layer(
                name=name,
                op=kind,
                scheme=step.precision.scheme,
                input_types=types(op.inputs, step.inputs),
                output_types=[],
            ),
        )
        row.output_types = types(list(op.outputs), step.outputs)
    return list(rows.values())
