"""The report's tables: layers, tensors and fake-quant nodes."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from quant.analysis.histograms import Counts, spread
from quant.api.report import FakeQuant, GridSummary, Histogram, Layer, TensorStatistics
from quant.ir.graph import Model, Source, Tensor
from quant.ir.grid import Grid, Range
from quant.ops.roles import weights_of
from quant.plan import Plan
from quant.system.pages import release_pages

SHOWN_BINS = 64
_WEIGHTS_COUNTED = 1 << 14
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _finite(value: float) -> float:
    """JSON has no infinity."""
    return float(np.nan_to_num(value, posinf=_FLOAT32_MAX, neginf=-_FLOAT32_MAX))


def summarize(grid: Grid | None) -> GridSummary | None:
    if grid is None:
        return None
    scales = grid.scale.max(axis=1) if grid.block else grid.scale
    low, high = grid.range
    return GridSummary(
        type=grid.dtype,
        num_bits=grid.num_bits,
        axis=grid.axis if grid.per_axis else None,
        scales=scales.tolist(),
        zero_points=grid.zero_point.ravel()[: scales.size].tolist(),
        min=low,
        max=high,
    )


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


def _histogram(counts: Counts | None) -> Histogram | None:
    if counts is None:
        return None
    shown = counts.counts.reshape(SHOWN_BINS, -1).sum(axis=1)
    return Histogram(low=counts.low, high=counts.high, counts=shown.astype(int).tolist())


def tensor_rows(
    model: Model, plan: Plan, spans: Mapping[Tensor, Range], histograms: Mapping[Tensor, Counts]
) -> list[TensorStatistics]:
    grids = plan.grids()
    weights = set(map(weights_of, model.ops()))
    rows = []
    for tensor in model.tensors():
        if tensor in weights and tensor.size:
            span = float(tensor.values.min()), float(tensor.values.max())
            finite = np.isfinite(span[1] - span[0])
            counts = (
                Counts.of(spread(tensor.values, _WEIGHTS_COUNTED), span, SHOWN_BINS)
                if finite
                else None
            )
        elif tensor in spans:
            span, counts = spans[tensor], histograms.get(tensor)
        else:
            continue
        rows.append(
            TensorStatistics(
                name=tensor.name,
                kind="weight" if tensor in weights else "activation",
                shape=list(tensor.shape),
                min=_finite(span[0]),
                max=_finite(span[1]),
                histogram=_histogram(counts),
                grid=summarize(grids.get(tensor)),
            )
        )
        release_pages(tensor.size)
    return rows


def fake_quant_rows(source: Source, plan: Plan) -> list[FakeQuant]:
    grids = plan.grids()
    marked = {op.trained_grid: op.output for op in plan.steps if op.kind == "FAKE_QUANT"}
    constants = {t.trained.node: t for op in plan.steps for t in op.operands if t.trained}
    rows = []
    dropped = {finding.tensor for finding in source.findings if finding.code == "grid_moved"}
    for node in source.trained_grids:
        moved = node in plan.moved or node.name in dropped
        tensor = marked.get(node) or constants.get(node)
        grid = grids.get(tensor) if tensor else None
        rows.append(
            FakeQuant(
                name=node.name,
                op=node.op,
                tensor=tensor.name if tensor else None,
                kind="activation" if node in marked or not node.scale.size else "weight",
                num_bits=node.num_bits,
                narrow_range=node.narrow_range,
                axis=node.axis,
                scales=np.ravel(node.scale).tolist(),
                zero_points=np.ravel(node.zero_point).astype(int).tolist(),
                status="moved" if moved else "kept" if grid else "float",
                grid=summarize(grid),
            )
        )
    return rows
