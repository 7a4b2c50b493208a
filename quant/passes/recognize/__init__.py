"""Finds the blocks that exporters spell out, so that each can be spelled for its precision."""

from __future__ import annotations

from functools import partial

from quant.api.recipe import Recipe
from quant.ir.edit import clone
from quant.ir.graph import Model, Op
from quant.ops.roles import has_role, shared_filters
from quant.passes.canonicalize.fuse import fold_scalars
from quant.passes.recognize.attention import drop_empty_masks, recognize_attention
from quant.passes.recognize.cuts import hoist_cuts
from quant.passes.recognize.gains import fold_gains_back, fold_gains_forward
from quant.passes.recognize.norms import recognize_norms
from quant.passes.recognize.streams import centre_streams, rotate_streams
from quant.passes.verify import Verifier


def recognize(model: Model, recipe: Recipe) -> Model:
    """With float activations the exporter's spelling is as good as any, so it stays."""
    if not recipe.has_integer_ops or recipe.effort == "fast":
        return model
    model, shared = clone(model), shared_filters(model)

    def is_overridden(op: Op) -> bool:
        return any(override.fits(op.layer) for override in recipe.overrides)

    verifier = Verifier(model)
    verifier.run(model, partial(recognize_norms, kept=is_overridden))
    if any(has_role(op, "block") for op in model.ops()):
        foldings = (
            hoist_cuts,
            fold_scalars,
            fold_gains_forward,
            fold_gains_back,
            centre_streams,
            rotate_streams,
            fold_gains_back,
        )
        verifier.run(model, drop_empty_masks, *(partial(fold, shared=shared) for fold in foldings))
    verifier.run(model, partial(recognize_attention, kept=is_overridden))
    return model
