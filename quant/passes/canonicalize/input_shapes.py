"""Gives a model's inputs their sizes: those of the recipe, and 1 for an open batch."""

from __future__ import annotations

from dataclasses import replace

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.ir.graph import Model, Tensor
from quant.ir.inputs import fits, input_keys, misfit_shape, unknown_input, with_single_batch
from quant.passes.layout.orders import CHANNELS_LAST, permuted


def sized_inputs(model: Model, recipe: Recipe) -> dict[Tensor, Tensor]:
    """Each input of each entry, and the tensor that takes its place."""
    sized, used, wanted = {}, set(), recipe.input_shapes
    for entry in model.entries():
        for name, tensor in zip(entry.input_names, entry.subgraph.inputs, strict=True):
            keys = [key for key in input_keys(name, tensor.name) if key in wanted]
            used.update(keys)
            sized[tensor] = _resized(tensor, keys[0], recipe) if keys else with_single_batch(tensor)
            if recipe.target != "litert":
                sized[tensor] = _fixed(sized[tensor], name, recipe.target)
    if unknown := [key for key in wanted if key not in used]:
        names = dict.fromkeys(name for entry in model.entries() for name in entry.input_names)
        raise unknown_input(unknown[0], list(names))
    return sized


def sized_like(model: Model, other: Model) -> dict[Tensor, Tensor]:
    """The open inputs of a model, with the sizes that another form of it has for them."""
    sized = {}
    for ours, theirs in zip(model.entries(), other.entries(), strict=False):
        named = dict(zip(theirs.input_names, theirs.subgraph.inputs, strict=True))
        pairs = zip(ours.input_names, ours.subgraph.inputs, theirs.subgraph.inputs, strict=False)
        for name, tensor, in_place in pairs:
            twin = named.get(name, in_place)
            if tensor.open_shape and fits(tensor.open_shape, twin.open_shape or twin.shape):
                sized[tensor] = replace(tensor, shape=twin.shape, open_shape=twin.open_shape)
    return sized


def _fixed(tensor: Tensor, name: str, target: str) -> Tensor:
    """A device plans its memory once, so there a lone open axis counts as the batch too."""
    if tensor.open_shape and len(tensor.open_shape) > 1:
        raise InputError(
            "target_refused",
            f"{target} needs fixed shapes, and input '{name}' has the shape "
            f"{list(tensor.open_shape)}. Give its sizes in the recipe's field input_shapes.",
            "input_shapes",
        )
    return replace(tensor, open_shape=None) if tensor.open_shape else tensor


def _resized(tensor: Tensor, name: str, recipe: Recipe) -> Tensor:
    declared, shape = tensor.open_shape or tensor.shape, recipe.input_shapes[name]
    if recipe.layout == "channels-last" and len(shape) == 4 and not fits(declared, shape):
        shape = permuted(shape, CHANNELS_LAST)  # it was given as the source has it
    if not fits(declared, shape):
        raise misfit_shape(name, declared, shape)
    return replace(tensor, shape=tuple(shape), open_shape=None)
