"""Holds a job's own result to its device. What cannot fit is refused, unless it was asked for."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Finding, Refusal, TargetFit
from quant.backends.ethos import U55, U85
from quant.backends.litert.runtime import to_stored
from quant.backends.micro import MICRO, resolver_method
from quant.backends.registry import BACKENDS
from quant.check import micro_run
from quant.check.devices import judge
from quant.data.workload import Calls
from quant.ir.graph import Model, Op
from quant.ops.roles import has_role, only_clamps

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_MAX_NAMED = 4
NPUS = (U55, U85)


def refuse_early(model: Model, recipe: Recipe) -> None:
    """Spares the search for a float model with an op that the device has in no type."""
    target, refusals = BACKENDS[recipe.target], []
    for op in model.ops():
        converts = op.trained_grid or has_role(op, "conversion") or only_clamps(op)
        reasons = [target.objection(op, dtype) for dtype in ("int8", "int16", "float32")]
        if all(reasons) and not converts and not _is_for_cpu(op, recipe):
            name, label = op.layer
            refusals.append(Refusal(op=label, tensor=name, reason=str(reasons[0]), remedy=""))
    if refusals:
        raise _does_not_fit(refusals, recipe)


def admit(
    path: Path, model: Model, recipe: Recipe, calls: Calls
) -> tuple[TargetFit, list[Finding]]:
    target, entry = BACKENDS[recipe.target], model.entries()[0]
    samples = calls[entry.key]
    count = min(len(samples), micro_run.affordable_samples(model)) if target is MICRO else 0
    inputs = [list(map(to_stored, samples[i], entry.subgraph.inputs)) for i in range(count)]
    judgement = judge(path, model, target, inputs)
    fit, findings = judgement.fit, judgement.findings
    if judgement.failed:
        return fit, [*findings, _tool_failed(fit.refusals[0])]

    ops = {(op.label, op.name): op for op in model.ops()}
    asked = "float32" in (recipe.ends.input, recipe.ends.output)
    asked |= any(override.scheme == "float32" for override in recipe.overrides)
    unwanted = []
    for refusal in fit.refusals:
        op = ops.get((refusal.op, refusal.tensor))
        converts = asked and target in NPUS and refusal.op in _CONVERSIONS
        if not converts and not (op and _is_for_cpu(op, recipe)):
            name, label = op.layer if op else (refusal.tensor, refusal.op)
            unwanted.append(replace(refusal, op=label, tensor=name))
    if unwanted:
        causes = [refusal for refusal in unwanted if refusal.op not in _CONVERSIONS]
        raise _does_not_fit(causes or unwanted, recipe)
    if fit.refusals:
        remedy = "Remove float32 from the recipe's io and overrides, to keep it on the NPU."
        fit.refusals = [replace(refusal, remedy=remedy) for refusal in fit.refusals]
        findings.append(_on_cpu(fit.refusals))
    return fit, findings


def _is_for_cpu(op: Op, recipe: Recipe) -> bool:
    """Beside an NPU, Micro runs what an override leaves in float."""
    return (
        BACKENDS[recipe.target] in NPUS
        and recipe.scheme_of(op.layer) == "float32"
        and MICRO.runs(op, "float32")
    )


def _listed(refusals: Iterable[Refusal]) -> str:
    causes: dict[tuple[str, str], list[str]] = {}
    for refusal in refusals:
        causes.setdefault((refusal.op, refusal.reason), []).append(refusal.tensor)
    lines = [
        f"{op} at {names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {reason}."
        for (op, reason), names in causes.items()
    ]
    more = [f"And {len(lines) - _MAX_NAMED} other causes."] if lines[_MAX_NAMED:] else []
    return " ".join(lines[:_MAX_NAMED] + more)


def _does_not_fit(refusals: list[Refusal], recipe: Recipe) -> InputError:
    labels = list(dict.fromkeys(refusal.op for refusal in refusals))
    remedy = "Replace such ops in the model, or use the target litert."
    if BACKENDS[recipe.target] in NPUS and all(map(resolver_method, labels)):
        overrides = json.dumps([{"op": label, "scheme": "float32"} for label in labels])
        remedy = (
            f"Replace such ops in the model, or leave them to the CPU with overrides {overrides}."
        )
    message = f"The model does not fit {recipe.target}. {_listed(refusals)} {remedy}"
    return InputError("target_refused", message, "target")


def _on_cpu(refusals: list[Refusal]) -> Finding:
    return Finding(
        code="cpu_ops",
        severity="warning",
        tensor=refusals[0].tensor,
        message=f"As the recipe asks, {len(refusals)} ops run on the CPU. {_listed(refusals)}",
        remedy=refusals[0].remedy,
    )


def _tool_failed(refusal: Refusal) -> Finding:
    """To run on the target is a goal of the job, so the verdict is not ok."""
    message = f"The file fits the target's table, but {refusal.reason}."
    return Finding(code="goal_missed", severity="error", message=message, remedy=refusal.remedy)
