"""Cross-layer equalization (Nagel et al., 2019), weighted by the effect on the outputs."""

from __future__ import annotations

from collections.abc import Iterator

from quant.api.recipe import Recipe
from quant.ir.graph import Model
from quant.methods.method import Method, Objection
from quant.plan import Plan


def _objections(plan: Plan, model: Model, recipe: Recipe) -> Iterator[Objection]:
    if (method := recipe.activations.method) != "auto":
        yield Objection(
            f"the method {method} is for the tensors as they are",
            "Leave activations.method at auto, for less error.",
        )


EQUALIZATION = Method("Cross-layer equalization", _objections)
