"""Rewrites each op into the form that suits its own precision and the backend."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from quant.api.recipe import Recipe
from quant.backends.backend import Backend
from quant.ir.edit import clone, expand
from quant.ir.graph import LayerKey, Model, Op, Subgraph
from quant.ir.precision import Precision
from quant.ops.registry import definition
from quant.ops.roles import has_role, has_trained_grids
from quant.passes.legalize.context import Context, Spellings
from quant.passes.legalize.devices import fit_device, size_detections
from quant.passes.legalize.patterns import divide_by_reciprocals, open_swish_gates
from quant.passes.verify import Verifier


class Legalizer:
    """Legalizes one model for any number of choices of precision."""

    def __init__(self, model: Model, recipe: Recipe, backend: Backend) -> None:
        self.model = clone(model)
        self.recipe = recipe
        self.backend = backend
        self.spellings = Spellings()
        self.verifier = Verifier(self.model)
        if backend.is_device:
            self.verifier.run(self.model, size_detections)

    def legalized(self, precisions: Mapping[LayerKey, Precision]) -> Model:
        """A model with the same function. An op that is spelled as before has the same tensors."""
        model, context = (
            clone(self.model),
            Context(self.recipe, self.backend, precisions, self.spellings),
        )
        passes = [apply_rewrites, open_swish_gates, divide_by_reciprocals]
        passes += [fit_device] if self.backend.is_device else []
        self.verifier.run(model, *(partial(edit, context=context) for edit in passes))
        return model


def apply_rewrites(subgraph: Subgraph, context: Context) -> None:
    """Take the first of an op's own rewrites that suits its precision and runs."""
    trained = has_trained_grids(subgraph)

    def rule(op: Op) -> list[Op] | None:
        rewrites, precision = definition(op).rewrites, context.precision(op)
        for rewrite in rewrites:
            if not rewrite.when(precision) or (
                rewrite.needs_equalization and not context.equalizes
            ):
                continue
            if rewrite.adds_rounding and trained and precision.compute == "int8":
                continue
            if (ops := context.spell(rewrite.spell, op)) and context.runs(ops, precision):
                return ops
        return context.spell(rewrites[-1].spell, op) if has_role(op, "block") else None

    expand(subgraph, rule)
