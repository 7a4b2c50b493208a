"""Applies the recipe's `signature`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.ir.graph import SUBGRAPH_FIELDS, Model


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
    kept, places = [signature.subgraph], {signature.subgraph: 0}
    for index in kept:  # the list grows as calls are found
        for called in (i for op in model.subgraphs[index].ops for i in op.called_subgraphs):
            if called not in places:
                places[called] = len(kept)
                kept.append(called)
    model.subgraphs = [model.subgraphs[index] for index in kept]
    model.signatures = [replace(signature, subgraph=0)]
    renumber_calls(model, places)


def renumber_calls(model: Model, places: Mapping[int, int]) -> None:
    for op in model.ops():
        for field in SUBGRAPH_FIELDS if op.called_subgraphs else ():
            old = getattr(op.options, field, None)
            if old is not None:
                new = places[old] if isinstance(old, int) else [places[index] for index in old]
                setattr(op.options, field, new)
