"""The report's tensors and fake-quant nodes: as the file stores them, with what the source saw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from quant.analysis.histograms import Counts, spread
from quant.api.report import FakeQuant, GridSummary, Histogram, TensorStatistics
from quant.ir.graph import Model, Source, Tensor
from quant.ir.grid import Array, Grid, Range
from quant.ops.roles import weights_of
from quant.plan import Plan
from quant.system.pages import release_pages

SHOWN_BINS = 64
# A table lists so many scales in all. MiniLM has 51,000, and a small language model millions.
MAX_LISTED_SCALES = 1 << 16
_WEIGHTS_COUNTED = 1 << 14
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Seen:
    """What the float model's activations took, before any method changed the model.

    `equalized` has the ranges of those whose channels were then scaled.
    """

    model: Model
    spans: Mapping[Tensor, Range]
    histograms: Mapping[Tensor, Counts]
    equalized: Mapping[Tensor, Range]


def tensor_rows(written: Model, fitted: Model, seen: Seen, source: Model) -> list[TensorStatistics]:
    """`written` was lowered from `fitted`. A weight that several tensors share is listed once."""
    folded = {op.output: weights for op in seen.model.ops() if (weights := weights_of(op))}
    originals = _constants_by_name(source)
    readers = {weights: op for op in fitted.ops() if (weights := weights_of(op)) and weights.size}
    longest = _longest_listed(
        t.grid.scale
        for t in written.tensors()
        if t.grid and not t.grid.block and t.form_of in readers
    )
    rows, listed = [], set()
    for subgraph, tensor, form_of in _forms(written, fitted):
        if form_of in readers and tensor.is_constant and tensor.weight not in listed:
            listed.add(tensor.weight)
            op = readers[form_of]
            unfitted = folded.get(op.output, form_of)
            original = originals.get((unfitted.name, unfitted.size)) or unfitted
            span, counts = _count(original.values)
            scaled = any(each in seen.equalized for each in (*op.operands, op.output))
            scaled |= original.weight is not unfitted.weight and span != _span(unfitted.values)
            equalized = _span(form_of.values) if scaled else None
            release_pages(tensor.size)
        elif form_of in seen.spans:
            span, counts = seen.spans[form_of], seen.histograms.get(form_of)
            equalized = seen.equalized.get(form_of)
        else:
            continue
        rows.append(
            TensorStatistics(
                name=tensor.name,
                subgraph=subgraph,
                kind="weight" if tensor.is_constant else "activation",
                type=tensor.dtype,
                shape=list(tensor.shape),
                min=_finite(span[0]),
                max=_finite(span[1]),
                equalized=equalized and (_finite(equalized[0]), _finite(equalized[1])),
                histogram=_histogram(counts),
                grid=_summarize(tensor.grid, longest),
            )
        )
    return rows


def _constants_by_name(model: Model) -> dict[tuple[str, int], Tensor | None]:
    """By name and size. None stands for several that share them."""
    found: dict[tuple[str, int], Tensor | None] = {}
    for tensor in model.tensors():
        if tensor.is_constant and tensor.is_float:
            first = found.setdefault(key := (tensor.name, tensor.size), tensor)
            found[key] = first if first and first.weight is tensor.weight else None
    return found


def _forms(written: Model, fitted: Model) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each tensor of the file that stands for a float one, with that and its subgraph's index."""
    for index, (ours, theirs) in enumerate(zip(written.subgraphs, fitted.subgraphs, strict=True)):
        # An output whose last op needed no writing is the form of an earlier tensor.
        outputs = dict(zip(ours.outputs, theirs.outputs, strict=True))
        for tensor in ours.tensors():
            if form_of := outputs.get(tensor, tensor.form_of):
                yield index, tensor, form_of


def fake_quant_rows(source: Source, plan: Plan, written: Model) -> list[FakeQuant]:
    planned = plan.grids()
    markers = {op.trained_grid: op for op in plan.steps if op.trained_grid}
    constants = {t.trained.node: t for op in plan.steps for t in op.operands if t.trained}
    dropped = {finding.tensor for finding in source.findings if finding.code == "grid_moved"}
    longest = _longest_listed(node.scale for node in source.trained_grids)
    on_grid = defaultdict(list)
    for tensor in written.tensors() if source.trained_grids else ():
        if tensor.grid:
            on_grid[tensor.grid.key].append(tensor)
    rows = []
    for node in source.trained_grids:
        marker = markers.get(node)
        marked = marker.output if marker else constants.get(node)
        grid = planned.get(marked) if marked else None
        # A marker is not written, so the file holds its result under the name of its operand.
        own = (marked, marker and marker.input(0))
        holders = on_grid[grid.key] if grid else []
        holder = min(holders, key=lambda tensor: tensor.form_of not in own, default=marked)
        moved = node in plan.moved or node.name in dropped
        lists = node.scale.size <= longest
        rows.append(
            FakeQuant(
                name=node.name,
                op=node.op,
                tensor=holder.name if holder else None,
                kind="activation" if marker or not node.scale.size else "weight",
                num_bits=node.num_bits,
                narrow_range=node.narrow_range,
                axis=node.axis,
                scales=np.ravel(node.scale).tolist() if lists else [],
                zero_points=np.ravel(node.zero_point).astype(int).tolist() if lists else [],
                status="moved" if moved else "kept" if grid else "float",
                grid=_summarize(grid, longest),
            )
        )
    return rows


def _longest_listed(scales: Iterable[Array]) -> int:
    """The length up to which all these lists together stay within the limit."""
    sizes = np.sort([each.size for each in scales])
    fitting = np.searchsorted(np.cumsum(sizes), MAX_LISTED_SCALES, side="right")
    return max(int(sizes[fitting]) - 1, 1) if fitting < len(sizes) else MAX_LISTED_SCALES


def _summarize(grid: Grid | None, longest: int) -> GridSummary | None:
    if grid is None:
        return None
    lists = not grid.block and grid.scale.size <= longest
    low, high = grid.range
    return GridSummary(
        type=grid.dtype,
        num_bits=grid.num_bits,
        axis=grid.axis if grid.per_axis and not grid.block else None,
        block_size=grid.block or None,
        scales=grid.scale.tolist() if lists else [],
        zero_points=(grid.zero_point if lists else np.unique(grid.zero_point)).tolist(),
        scale_count=grid.scale.size,
        min_scale=float(grid.scale.min()),
        max_scale=float(grid.scale.max()),
        min=low,
        max=high,
    )


def _span(values: Array) -> Range:
    return float(values.min()), float(values.max())


def _count(values: Array) -> tuple[Range, Counts | None]:
    span = _span(values)
    finite = np.isfinite(span[1] - span[0])
    return span, Counts.of(spread(values, _WEIGHTS_COUNTED), span, SHOWN_BINS) if finite else None


def _histogram(counts: Counts | None) -> Histogram | None:
    if counts is None:
        return None
    shown = counts.counts.reshape(SHOWN_BINS, -1).sum(axis=1)
    return Histogram(low=counts.low, high=counts.high, counts=shown.astype(int).tolist())


def _finite(value: float) -> float:
    """JSON has no infinity."""
    return float(np.nan_to_num(value, posinf=_FLOAT32_MAX, neginf=-_FLOAT32_MAX))
