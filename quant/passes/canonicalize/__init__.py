"""Brings a model into its simplest form, whatever the scheme."""

from __future__ import annotations

from functools import partial

from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.backends.registry import backend_for
from quant.ir.edit import clone
from quant.ir.graph import Model
from quant.ops.roles import shared_filters
from quant.passes.canonicalize.channel_clips import spell_channel_clips
from quant.passes.canonicalize.composites import runs_composites
from quant.passes.canonicalize.fuse import fold_padding, fold_scalars, fuse_activations
from quant.passes.canonicalize.input_shapes import sized_inputs
from quant.passes.canonicalize.joins import hoist_over_joins
from quant.passes.canonicalize.loops import is_bloated, loops_run, write_rows_in_place
from quant.passes.canonicalize.plugins import replace_transposed_conv_plugin
from quant.passes.canonicalize.recurrent import expand_recurrent
from quant.passes.canonicalize.specialize import specialized, steps_to_unroll
from quant.passes.canonicalize.steps import fold_gate_biases, hoist_projections, pack_rows
from quant.passes.canonicalize.variables import freeze_variables
from quant.passes.layout.transposes import cancel_transposes
from quant.passes.verify import Verifier, verify_source


def canonicalize(
    model: Model, recipe: Recipe, has_data: bool = True
) -> tuple[Model, list[Finding]]:
    """Gives what users should know of the changes, too."""
    verify_source(model)
    steps = steps_to_unroll(recipe, has_data)
    composites = runs_composites(recipe) and not steps  # their kernels take only floats
    unrolled = _canonical(model, recipe, steps, composites)
    if is_bloated(unrolled[0]):
        looped = _canonical(model, recipe, 0, composites)
        return looped if loops_run(looped[0], backend_for(recipe)) else unrolled
    return unrolled


def _canonical(
    model: Model, recipe: Recipe, max_steps: int, composites: bool
) -> tuple[Model, list[Finding]]:
    model, verifier = clone(model), Verifier(model)
    freeze_variables(model)
    verifier.after("freeze_variables", model)
    model = specialized(model, sized_inputs(model, recipe), max_steps, composites)
    if findings := expand_recurrent(model, recipe):
        verifier.after("expand_recurrent", model)
        model = specialized(model, {}, max_steps, composites)
    for subgraph in model.subgraphs:
        findings += replace_transposed_conv_plugin(subgraph)
    verifier.after("specialize", model)
    verifier.run(
        model,
        write_rows_in_place,
        cancel_transposes,
        fold_gate_biases,
        hoist_projections,
        pack_rows,
        fuse_activations,
        fold_padding,
        hoist_over_joins,
        partial(fold_scalars, shared=shared_filters(model)),
        spell_channel_clips,
    )
    return model, findings
