"""Finds the blocks that exporters spell out, so that each can be spelled for its precision."""

from __future__ import annotations

from functools import partial

from quant.api.recipe import Recipe
from quant.ir.edit import clone
from quant.ir.graph import Model, Op
from quant.ops.roles import shared_filters
from quant.passes.recognize.gains import fold_gains
from quant.passes.recognize.norms import recognize_norms
from quant.passes.verify import Verifier


def recognize(model: Model, recipe: Recipe) -> Model:
    """With float activations the exporter's spelling is as good as any, so it stays."""
    if not recipe.has_integer_ops or recipe.effort == "fast":
        return model
    model, shared = clone(model), shared_filters(model)

    def is_overridden(op: Op) -> bool:
        return any(override.fits(op.layer) for override in recipe.overrides)

    Verifier(model).run(
        model, partial(recognize_norms, kept=is_overridden), partial(fold_gains, shared=shared)
    )
    return model
