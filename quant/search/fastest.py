"""Where `auto` starts: the fastest small file, by the cost model alone."""

from __future__ import annotations

from collections import Counter, defaultdict

from msgspec.structs import replace

from quant.api.recipe import LayerScheme, Recipe
from quant.api.report import Finding
from quant.backends.backend import Backend, Form
from quant.backends.cost import cost_for
from quant.backends.registry import backend_for
from quant.ir.graph import LayerKey, Model, Op
from quant.ops.roles import table_of, weights_of
from quant.plan.precision import choose_precisions
from quant.plan.trained import is_trained
from quant.search.regions import Regions

# Dynamic weights stay int8 in memory, so float must be this much quicker to replace them.
_WORTH_MICROSECONDS = 1.0
_NEARLY = 1.06  # about the cost model's median error


def may_use_float(model: Model, recipe: Recipe, backend: Backend) -> bool:
    """Trained grids outrank speed, and integer ends or widths ask for an integer file."""
    float_ends = recipe.ends.input == recipe.ends.output == "float32"
    plain = float_ends and not recipe.activations.num_bits
    return plain and not is_trained(model) and backend.runs_scheme("dynamic")


def free_layers(model: Model, recipe: Recipe) -> set[LayerKey]:
    """Those that no override has settled."""
    layers = {op.layer for op in model.ops()}
    return {layer for layer in layers if not any(row.fits(layer) for row in recipe.overrides)}


def fastest_scheme(model: Model, recipe: Recipe) -> Recipe:
    """`dynamic` in place of w8a8 where int8 activations gain little, as in a transformer."""
    backend = backend_for(recipe)
    if recipe.scheme != "w8a8" or recipe.goal or not may_use_float(model, recipe, backend):
        return recipe
    precisions = choose_precisions(model, recipe, backend)
    regions = Regions(model, precisions, model, free_layers(model, recipe), recipe, backend)
    wide = regions.faster_in_float()
    near = regions.time(regions.layers) < _NEARLY * regions.time(wide)
    return replace(recipe, scheme="dynamic") if wide and near else recipe


def quicker_converted(ops: list[Op], backend: Backend) -> dict[LayerKey, LayerScheme]:
    """The dynamic layers that run faster on weights that are converted to float when they load."""
    costs, saved = cost_for(backend), defaultdict[LayerKey, float](float)
    for op in ops if backend.runs_scheme("weight-only") else ():
        if weights_of(op) and not table_of(op):
            times = [costs.planned(op, Form(compute, "int8")) for compute in ("dynamic", "float32")]
            saved[op.layer] += times[0] - times[1]
    worth = sum(time for time in saved.values() if time > 0) > _WORTH_MICROSECONDS
    return {layer: "weight-only" for layer, time in saved.items() if worth and time > 0}


def left_in_float(layers: list[LayerKey]) -> Finding:
    kinds = ", ".join(f"{n} {kind}" for kind, n in Counter(k for _, k in layers).most_common(4))
    return Finding(
        code="faster_in_float",
        severity="info",
        tensor=layers[0][0],
        message=f"{len(layers)} layers compute in float, since that is faster for them ({kinds}). "
        "Their weights are still stored as integers.",
        remedy="The recipe's overrides list them. For 8 bits throughout, use the scheme w8a8.",
    )
