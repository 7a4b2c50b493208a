"""Applies the recipe's `signature`."""

from __future__ import annotations

from dataclasses import replace

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.ir.edit import rooted_at
from quant.ir.graph import Model


def check_signature(recipe: Recipe, keys: list[str]) -> None:
    if recipe.signature is not None and recipe.signature not in keys:
        choice = f"Choose from: {', '.join(keys)}." if keys else "It has none: leave this out."
        raise InputError(
            "bad_recipe",
            f"Recipe field signature: the model has no signature '{recipe.signature}'. {choice}",
            "signature",
        )


def keep_signature(model: Model, recipe: Recipe) -> None:
    """Drop the other signatures, and the subgraphs that only they use."""
    check_signature(recipe, [signature.key for signature in model.signatures if signature.key])
    if recipe.signature is None:
        return
    signature = next(s for s in model.signatures if s.key == recipe.signature)
    model.subgraphs = rooted_at(model, signature.subgraph).subgraphs
    model.signatures = [replace(signature, subgraph=0)]
