"""What `auto` goes on to when it could not search, and its result falls short."""

from __future__ import annotations

from msgspec.structs import replace

from quant.api.recipe import Recipe, Scheme
from quant.api.report import Finding
from quant.backends.registry import backend_for
from quant.evaluate.measure import Measurement
from quant.ir.graph import Model
from quant.search.climb import AIM
from quant.search.quantizer import can_improve

_WIDER_THAN_DYNAMIC: tuple[Scheme, ...] = ("weight-only", "float16")


def safer_recipes(recipe: Recipe, model: Model, has_data: bool) -> list[Recipe]:
    """The cheapest first."""
    if recipe.goal:
        return []
    safer = []
    balanced = replace(recipe, effort="balanced")
    if recipe.effort == "fast" and has_data and can_improve(model, balanced):
        safer.append(recipe := balanced)
    if recipe.scheme == "dynamic" and not recipe.weights.block_size:  # blocks ask for few bits
        schemes = filter(backend_for(recipe).runs_scheme, _WIDER_THAN_DYNAMIC)
        safer += [replace(recipe, scheme=scheme) for scheme in schemes]
    return safer


def falls_short(measured: Measurement, safer: Recipe) -> bool:
    """Weight-only costs no bytes, so a doubt is enough. Poor figures on noise are worth none."""
    if safer.scheme == "weight-only":
        return measured.loss > AIM
    return any(output.degraded and not output.on_noise for output in measured.outputs)


def went_on(first: Recipe, measured: Measurement, safer: Recipe, has_data: bool) -> Finding:
    return Finding(
        code="effort_raised" if first.effort != safer.effort else "widened",
        severity="info",
        message=f"{first.scheme} at effort {first.effort} fell short, with "
        f"{measured.sqnr_db:.1f} dB. Auto went on to {safer.scheme} at effort {safer.effort}.",
        remedy="Name a scheme to prevent that."
        if has_data
        else "Give calibration data, so that only the layers that need it are widened.",
    )
