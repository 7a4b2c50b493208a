"""The ways to lower a plan's error, and why one does not apply."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.ir.graph import Model, Op
from quant.plan import Plan


@dataclass(frozen=True)
class Objection:
    """`layers` are those that it keeps the method from. With none, it is the whole model."""

    reason: str
    remedy: str
    layers: Sequence[Op] = ()


@dataclass(frozen=True)
class Method:
    name: str
    objections: Callable[[Plan, Model, Recipe], Iterable[Objection]]

    def applies(self, plan: Plan, model: Model, recipe: Recipe) -> bool:
        return all(objection.layers for objection in self.objections(plan, model, recipe))

    def findings(self, plan: Plan, model: Model, recipe: Recipe) -> list[Finding]:
        return [skipped(self.name, found) for found in self.objections(plan, model, recipe)]


def skipped(method: str, objection: Objection) -> Finding:
    names = list(dict.fromkeys(op.layer[0] for op in objection.layers))
    more = f" and {len(names) - 1} more" if names[1:] else ""
    where = f" for {names[0]}{more}" if names else ""
    return Finding(
        code="method_skipped",
        severity="info",
        tensor=names[0] if names else None,
        message=f"{method} was left out{where}, because {objection.reason}.",
        remedy=objection.remedy,
    )
