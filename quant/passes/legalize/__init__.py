"""Rewrites each op into the form that suits its precision and the backend."""

from __future__ import annotations

from functools import partial

from quant.api.recipe import Recipe
from quant.backends.backend import Backend
from quant.ir.edit import clone, expand
from quant.ir.graph import Model, Op
from quant.ir.precision import Precision
from quant.ops.registry import definition
from quant.ops.roles import only_clamps, shared_filters
from quant.passes.legalize.devices import fit_device
from quant.passes.legalize.patterns import divide_by_reciprocals, open_swish_gates
from quant.passes.recognize.norms import rewrite_norms


def legalize(model: Model, recipe: Recipe, backend: Backend) -> Model:
    """A model with the same function, in the ops that quantize best."""
    model, shared = clone(model), shared_filters(model)
    precision = Precision.of(recipe.scheme)
    for subgraph in model.subgraphs:
        # With a trained grid after it, a rewrite's own rounding would show in the result.
        trained = precision.compute == "int8" and any(op.trained_grid for op in subgraph.ops)
        expand(subgraph, partial(_rewritten, precision=precision, backend=backend, exact=trained))
        if not precision.is_integer:
            continue
        runs = partial(_all_run, backend=backend, dtype=precision.dtype)
        if precision.compute == "int8" and recipe.effort != "fast" and not trained:
            open_swish_gates(subgraph)
            rewrite_norms(subgraph, shared, runs)
        divide_by_reciprocals(subgraph, runs)
        if backend.is_device:
            fit_device(subgraph, recipe, backend, precision.dtype)
    return model


def _rewritten(op: Op, precision: Precision, backend: Backend, exact: bool) -> list[Op] | None:
    for rewrite in definition(op).rewrites:
        wanted = rewrite.when(precision) and not (exact and rewrite.adds_rounding)
        if wanted and (ops := rewrite.spell(op)) and _all_run(ops, backend, precision.dtype):
            return ops
    return None


def _all_run(ops: list[Op], backend: Backend, dtype: str) -> bool:
    return all(only_clamps(op) or backend.runs(op, dtype) for op in ops)
