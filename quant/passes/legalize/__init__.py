"""Chooses the rewrites that suit a scheme and a target."""

from __future__ import annotations

from collections.abc import Callable

from quant.api.recipe import Recipe
from quant.backends import Target
from quant.ir.edit import clone, expand
from quant.ir.graph import Model, Op
from quant.ops.roles import RULES, shared_filters
from quant.passes import equivalents, substitute
from quant.passes.legalize.devices import fit_device
from quant.passes.recognize.norms import rewrite_norms

Rule = Callable[[Op], list[Op] | None]


def best_forms(model: Model, recipe: Recipe, target: Target) -> Model:
    """A model with the same function, in the ops that quantize best."""
    model = clone(model)
    dtype = "int16" if recipe.scheme == "w8a16" else "int8"

    def where_it_runs(rule: Rule) -> Rule:
        def checked(op: Op) -> list[Op] | None:
            ops = rule(op)
            fits = ops and all(RULES[new.kind].clamp or target.runs(new, dtype) for new in ops)
            return ops if fits else None

        return checked

    for subgraph in model.subgraphs:
        if recipe.scheme in ("dynamic", "weight-only"):
            expand(subgraph, substitute.as_lookup)
            expand(subgraph, equivalents.as_planar_convolution)
        if recipe.scheme not in ("w8a8", "w4a8", "w8a16"):
            continue
        rules = [substitute.as_products, substitute.as_sums, substitute.as_free_average]
        rules += [equivalents.as_repeated_product, equivalents.as_planar_convolution]
        rules.append(equivalents.as_live_product)
        # With a trained grid after it, a gate's own rounding would show in the result.
        trained = any(op.kind == "FAKE_QUANT" for op in subgraph.ops)
        if dtype == "int16" or not trained:
            rules.append(substitute.as_gated_hard_swish)
        if dtype == "int16":
            rules += [substitute.as_squared_subtraction, equivalents.as_two_branches]
            rules += [equivalents.as_shifted_logits, equivalents.as_transposition]
        for rule in rules:
            expand(subgraph, where_it_runs(rule))
        if dtype == "int8" and recipe.effort != "fast" and not trained:
            substitute.open_swish_gates(subgraph)
            rewrite_norms(subgraph, shared_filters(model), lambda op: target.runs(op, dtype))
        expand(subgraph, where_it_runs(equivalents.reciprocals(subgraph)))
        if target.is_device:
            fit_device(subgraph, recipe, target, dtype)
    return model
