"""Rewrites of a float graph that keep its function. Each edits one subgraph in place."""

from __future__ import annotations

from quant.edit import clone
from quant.graph import Model
from quant.passes.fuse import fold_padding, fold_scalars, fuse_activations
from quant.passes.substitute import replace_transposed_conv_plugin
from quant.recipe import Recipe
from quant.report import Finding


def clean(model: Model, recipe: Recipe) -> tuple[Model, list[Finding]]:
    """The simplest form of a model, whatever the scheme, and what users should know of it."""
    model = clone(model)
    findings = []
    for subgraph in model.subgraphs:
        findings += replace_transposed_conv_plugin(subgraph)
        fuse_activations(subgraph)
        fold_padding(subgraph)
        fold_scalars(subgraph)
    return model, findings
