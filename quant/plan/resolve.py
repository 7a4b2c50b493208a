"""Replaces a recipe's `auto` values, and refuses what the model, data or target cannot give."""

from __future__ import annotations

from msgspec.structs import replace

from quant.api.errors import InputError
from quant.api.recipe import (
    DEFAULT_RUNTIME,
    INTEGER_SCHEMES,
    RUNTIMES,
    Io,
    IoType,
    Recipe,
    Runtime,
    Scheme,
)
from quant.backends.backend import Backend
from quant.backends.litert.releases import oldest_runtime
from quant.backends.registry import BACKENDS
from quant.ir.graph import Model
from quant.plan.trained import is_trained


def resolve(recipe: Recipe, model: Model, has_data: bool) -> Recipe:
    target = BACKENDS[recipe.target]
    marked = [op.trained_grid.num_bits for op in model.ops() if op.trained_grid]
    scheme = recipe.scheme
    if scheme == "auto":
        scheme = _automatic_scheme(recipe, model, has_data or bool(marked), target)
    for field, asked in [("scheme", scheme), *(("overrides", o.scheme) for o in recipe.overrides)]:
        if asked in INTEGER_SCHEMES and not has_data and not marked:
            raise InputError(
                "data_required",
                f"The scheme {asked} needs calibration data, because the model has no "
                "trained grids on its activations. Give data, or use dynamic or weight-only.",
                field,
            )
        if not target.runs_scheme(asked):
            raise InputError(
                "data_required" if recipe.scheme == "auto" and not has_data else "bad_recipe",
                f"{target.name} cannot run the scheme {asked}. {_other_schemes(target)}",
                field,
            )
    if recipe.goal and not has_data:
        raise InputError(
            "data_required", "A goal is measured on data. Give calibration data.", "goal"
        )

    wide = scheme == "w8a16" or (recipe.activations.num_bits or max(marked, default=8)) > 8

    def end(wanted: IoType) -> IoType:
        if wanted != "auto":
            return wanted
        return "float32" if target.default_io == "float32" else "int16" if wide else "int8"

    ends = Io(input=end(recipe.ends.input), output=end(recipe.ends.output))
    io = ends.input if ends.input == ends.output else ends
    return replace(recipe, scheme=scheme, io=io, runtime=_runtime(recipe, model, target))


def _other_schemes(target: Backend) -> str:
    *some, last = (scheme for scheme in target.schemes if scheme != "float32")
    data = "Use" if target.runs_scheme("dynamic") else "Give calibration data and use"
    return f"{data} {', '.join(some)} or {last}."


def _runtime(recipe: Recipe, model: Model, target: Backend) -> Runtime | None:
    """None leaves it to the forms that the user's own fields, or trained grids, call for."""
    if recipe.runtime and not target.has_releases:
        message = f"Recipe field runtime: it names a release of LiteRT, and not of {target.name}."
        raise InputError("bad_recipe", f"{message} Leave it out.", "runtime")
    widths = recipe.weights.num_bits or recipe.activations.num_bits
    chosen = recipe.runtime or recipe.scheme != "auto" or recipe.overrides or widths
    if chosen or is_trained(model) or not target.has_releases:
        return recipe.runtime
    return max(DEFAULT_RUNTIME, oldest_runtime(model)[0], key=RUNTIMES.index)


def _automatic_scheme(recipe: Recipe, model: Model, has_ranges: bool, target: Backend) -> Scheme:
    blockwise = any(tensor.trained and tensor.trained.block for tensor in model.tensors())
    marked = any(op.trained_grid for op in model.ops())
    if blockwise and not marked and target.runs_scheme("weight-only"):
        return "weight-only"  # integer kernels take no blocks, and trained grids come first
    if has_ranges:
        return "w8a16" if (recipe.activations.num_bits or 8) > 8 else "w8a8"
    trained = any(tensor.trained for tensor in model.tensors())
    return "weight-only" if trained and target.runs_scheme("weight-only") else "dynamic"


def is_integer(model: Model) -> bool:
    """Whether ops already compute on quantized activations."""
    return any(tensor.grid and not tensor.is_constant for tensor in model.tensors())
