"""Rewrites of a float graph that keep its function. Each edits one subgraph in place."""

from __future__ import annotations

from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.ir.edit import clone, expand
from quant.ir.graph import Model
from quant.ops.roles import shared_filters
from quant.passes.canonicalize.channel_clips import with_channel_clips
from quant.passes.canonicalize.fuse import fold_padding, fold_scalars, fuse_activations
from quant.passes.canonicalize.input_shapes import sized_inputs
from quant.passes.canonicalize.recurrent import expand_recurrent
from quant.passes.canonicalize.specialize import specialized, steps_to_unroll
from quant.passes.canonicalize.steps import fold_gate_biases, hoist_projections, pack_rows
from quant.passes.canonicalize.variables import freeze_variables
from quant.passes.substitute import replace_transposed_conv_plugin
from quant.passes.verify import check_wiring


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
