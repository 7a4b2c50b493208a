"""Keeps the resolution of an output that joins values of very different sizes, or has an offset.

Detectors concatenate boxes in pixels with scores from 0 to 1. On one 8-bit grid, the scores
would have a code or two. So would a pressure of 1013 ± 2, since every grid holds zero.
"""

from __future__ import annotations

from quant.analysis.ranges import Ranges
from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.backends.backend import Backend
from quant.backends.litert.table import LITERT
from quant.ir.graph import Model, Op, Tensor
from quant.ir.precision import Precision
from quant.ops.roles import has_role, live_operands, only_moves, real_operands, scale_rule
from quant.passes.canonicalize.split_outputs import cut_of

_MISMATCH = 16.0
_OFFSET = 6.0  # spreads from zero; the values would have about 35 codes


def widen_mixed_outputs(
    model: Model, precisions: dict[Op, Precision], ranges: Ranges, recipe: Recipe, target: Backend
) -> list[Finding]:
    findings = []
    for entry in model.entries():
        producers = entry.subgraph.producers()
        for name, output in zip(entry.output_names, entry.subgraph.outputs, strict=True):
            _widened(_offset_ops(output, producers, precisions, ranges), precisions, recipe, target)
            ops, parts = _assembly(output, producers, precisions)
            spans = [span for part in parts if not part.is_constant and (span := ranges.of(part))]
            widths = [max(high, 0) - min(low, 0) for low, high in spans if high > low]
            if not widths or max(widths) < _MISMATCH * min(widths):
                continue
            fits = _widened(ops, precisions, recipe, target)
            splits = not recipe.split_outputs and cut_of(producers, output) is not None
            findings.append(_finding(name, output, max(widths) / min(widths), fits, splits, recipe))
    return findings


def _widened(
    ops: list[Op], precisions: dict[Op, Precision], recipe: Recipe, target: Backend
) -> bool:
    fits = recipe.ends.output in ("float32", "int16")
    fits &= all(LITERT.runs(op, "int16") and target.runs(op, "int16") for op in ops)
    for op in ops if fits else ():
        precisions[op] = precisions[op].in_int16()
    return fits


def _offset_ops(
    output: Tensor, producers: dict[Tensor, Op], precisions: dict[Op, Precision], ranges: Ranges
) -> list[Op]:
    """The last int8 ops, as far back as their results lie far from zero beside their spread."""
    ops: dict[Op, None] = {}
    stack = [output]
    while stack:
        tensor = stack.pop()
        op, (low, high) = producers.get(tensor), ranges.of(tensor) or (0.0, 0.0)
        if op is None or op in ops or op.trained_grid or scale_rule(op) == "fixed":
            continue
        if precisions[op].dtype == "int8" and 0 < _OFFSET * (high - low) < max(low, -high):
            ops[op] = None
            stack += live_operands(op)
    return list(ops)


def _assembly(
    output: Tensor, producers: dict[Tensor, Op], precisions: dict[Op, Precision]
) -> tuple[list[Op], list[Tensor]]:
    """The int8 ops that only arrange an output's values, and the tensors that they take."""
    ops: dict[Op, None] = {}
    parts, stack = [], [output]
    while stack:
        tensor = stack.pop()
        op = producers.get(tensor)
        if op is None or not only_moves(op) or precisions[op].dtype != "int8":
            parts.append(tensor)
        elif op not in ops:
            ops[op] = None
            stack += real_operands(op)
    joins = any(has_role(op, "join") for op in ops)
    return (list(ops), parts) if joins else ([], [])


def _finding(
    name: str, output: Tensor, ratio: float, widened: bool, splits: bool, recipe: Recipe
) -> Finding:
    finding = Finding(
        code="shared_scale",
        severity="info",
        tensor=output.name,
        message=f"Output {name} joins values whose ranges differ {ratio:.0f} times.",
        remedy="They are joined in int16, so the small ones keep their resolution.",
    )
    if not widened:
        cure = "Give each part an output of its own." if splits else "Use an int16 output."
        finding.severity = "warning"
        finding.remedy = f"In 8 bits the small ones lose their resolution. {cure}"
        wider = {"io": {"input": recipe.ends.input, "output": "int16"}}
        finding.recipe_change = {"split_outputs": True} if splits else dict(wider)
    return finding
