"""Rewrites of a float graph that keep its function. Each edits one subgraph in place."""

from __future__ import annotations

from quant.edit import clone, expand
from quant.graph import Model
from quant.passes.channel_clips import with_channel_clips
from quant.passes.fuse import fold_padding, fold_scalars, fuse_activations
from quant.passes.recurrent import expand_recurrent
from quant.passes.shapes import sized_inputs
from quant.passes.specialize import specialized, steps_to_unroll
from quant.passes.steps import fold_gate_biases, hoist_projections, pack_rows
from quant.passes.substitute import replace_transposed_conv_plugin
from quant.passes.variables import freeze_variables
from quant.passes.wiring import check_wiring
from quant.recipe import Recipe
from quant.report import Finding
from quant.rules import shared_filters


def clean(model: Model, recipe: Recipe, has_data: bool = True) -> tuple[Model, list[Finding]]:
    """The simplest form of a model, whatever the scheme, and what users should know of it."""
    check_wiring(model)
    model = clone(model)
    freeze_variables(model)
    max_steps = steps_to_unroll(recipe, has_data)
    model = specialized(model, sized_inputs(model, recipe), max_steps)
    if findings := expand_recurrent(model, recipe):
        model = specialized(model, {}, max_steps)
    for subgraph in model.subgraphs:
        findings += replace_transposed_conv_plugin(subgraph)
        fold_gate_biases(subgraph)
        hoist_projections(subgraph)
        pack_rows(subgraph)
        fuse_activations(subgraph)
        fold_padding(subgraph)
        fold_scalars(subgraph, shared_filters(model))
        expand(subgraph, with_channel_clips)
    return model, findings
