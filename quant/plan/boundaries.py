"""Keeps values integer on their way into and out of loops, branches and variables."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from quant.analysis.ranges import Ranges, fits_a_grid, hull
from quant.ir.edit import Groups
from quant.ir.graph import Model, Op, Tensor
from quant.ir.grid import Grid, Range
from quant.ir.precision import FLOAT32
from quant.ops.roles import has_role
from quant.passes.canonicalize.variables import variable_uses
from quant.plan import Plan
from quant.plan.trained import covering_grid


@dataclass
class Link:
    """Tensors that hold the same values at different times, and so need one grid in between."""

    inner: list[Tensor] = field(default_factory=list)  # those that ops compute on at each turn
    outer: list[Tensor] = field(default_factory=list)
    ends: list[Tensor] = field(default_factory=list)
    reads: list[tuple[Op, int]] = field(default_factory=list)
    writes: list[tuple[Op, int]] = field(default_factory=list)


def links_of(model: Model) -> list[Link]:
    links = [link for op in model.ops() for link in _call_links(model, op)]
    for uses in variable_uses(model):
        reads = [(op, 1) for op in uses if has_role(op, "writes state")]
        writes = [(op, 0) for op in uses if has_role(op, "reads state")]
        held = [op.output for op, _ in writes] + [op.input(1) for op, _ in reads]
        links.append(Link(held, reads=reads, writes=writes))
    return [link for link in _joined(links) if all(tensor.is_float for tensor in link.inner)]


def _call_links(model: Model, op: Op) -> Iterator[Link]:
    callees = [model.subgraphs[index] for index in op.callees]
    if has_role(op, "loop"):
        condition, body = callees
        for place, (first, last) in enumerate(zip(op.operands, op.outputs, strict=True)):
            inner = [body.outputs[place], body.inputs[place]]
            ends = [*inner, condition.inputs[place]]
            yield Link(inner, [first, last], ends, [(op, place)], [(op, place)])
    elif has_role(op, "branch"):
        for place, tensor in enumerate(op.operands[1:]):
            inner = [branch.inputs[place] for branch in callees]
            yield Link(inner, [tensor], inner, reads=[(op, place + 1)])
        for place, tensor in enumerate(op.outputs):
            inner = [branch.outputs[place] for branch in callees]
            yield Link(inner, [tensor], inner, writes=[(op, place)])


def _joined(links: list[Link]) -> Iterator[Link]:
    """A subgraph may return one tensor twice, or return an input. It has one grid all the same."""
    groups = Groups()
    for place, link in enumerate(links):
        for tensor in link.ends:
            groups.join(place, tensor)
    joined: dict[object, Link] = {}
    for place, link in enumerate(links):
        whole = joined.setdefault(groups.find(place), Link())
        for name, members in vars(link).items():
            getattr(whole, name).extend(members)
    return iter(joined.values())


def _span(tensors: list[Tensor], ranges: Ranges) -> Range | None:
    spans = [span for tensor in tensors if (span := ranges.of(tensor))]
    if len(spans) < len(tensors):
        return None
    return span if fits_a_grid(span := hull(*spans)) else None


def with_linked_spans(ranges: Ranges, links: list[Link]) -> Ranges:
    """One range for a value before and after a turn, which spares a conversion at each."""
    spans = {t: span for link in links if (span := _span(link.inner, ranges)) for t in link.inner}
    return replace(ranges, spans={**ranges.spans, **spans}) if spans else ranges


def carry_integers(plan: Plan, links: list[Link], ranges: Ranges) -> None:
    """The ops that carry the codes compute nothing, so their precision stays float32."""
    if not links:
        return
    planned = plan.grids()
    in_float = {
        tensor
        for op, step in plan.steps.items()
        if not step.precision.is_integer and not op.callees and not has_role(op, "reads state")
        for tensor in op.outputs
    }
    for link in links:
        grid = _carrying_grid(link, planned, ranges) if in_float.isdisjoint(link.inner) else None
        for op, _ in (*link.reads, *link.writes):
            if grid or op.callees:
                plan.steps[op].precision = FLOAT32
        if grid:
            plan.ends |= dict.fromkeys(link.ends, grid)
            for op, place in link.reads:
                plan.steps[op].inputs[place] = grid
            for op, place in link.writes:
                plan.steps[op].outputs[place] = grid


def _carrying_grid(link: Link, planned: dict[Tensor, Grid], ranges: Ranges) -> Grid | None:
    """None if no integer op uses the value, or if its range was never seen."""
    live = [tensor for tensor in link.inner if not tensor.is_constant]
    grids = [planned[tensor] for tensor in live if tensor in planned]
    span = _span(link.inner + link.outer, ranges)
    if not grids or span is None:
        return None
    dtype = "int16" if any(grid.dtype == "int16" for grid in grids) else "int8"
    for grid in grids:
        low, high = grid.range
        if grid.dtype == dtype and low - grid.step <= span[0] and span[1] <= high + grid.step:
            return Grid.full(dtype, grid.scale, grid.zero)
    return covering_grid(dtype, span)
