"""The grids that a recipe pins on the model's inputs."""

from __future__ import annotations

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.ir.graph import Model, Tensor
from quant.ir.grid import Grid
from quant.plan.exact import exact_tensors


def pinned_grids(model: Model, recipe: Recipe) -> dict[Tensor, Grid]:
    """In the type that ops compute in: uint8 exists only at the file's ends."""
    if not recipe.input_grids:
        return {}
    inputs: list[tuple[str, Tensor]] = []
    for entry in model.entries():
        exact = exact_tensors(entry.subgraph)
        named = zip(entry.input_names, entry.subgraph.inputs, strict=True)
        inputs += [
            (name, tensor) for name, tensor in named if tensor.is_float and tensor not in exact
        ]
    dtype, offset = ("int8", 128) if recipe.ends.input == "uint8" else (recipe.ends.input, 0)
    pinned: dict[Tensor, Grid] = {}
    for key, pin in recipe.input_grids.items():
        tensors = [tensor for name, tensor in inputs if key in (name, tensor.name)]
        if not tensors:
            names = ", ".join(dict.fromkeys(name for name, _ in inputs)) or "none"
            problem = f"{key!r} is no input that gets a scale. Those that do: {names}."
            raise InputError("bad_recipe", f"Recipe field input_grids: {problem}", "input_grids")
        grid = Grid.full(dtype, np.array([pin.scale], np.float32), pin.zero_point - offset)
        pinned |= dict.fromkeys(tensors, grid)
    return pinned
