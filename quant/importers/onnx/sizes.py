"""Gives every input a fixed shape: the recipe's, or else the data's, and 1 for an open batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx
from msgspec import structs

from quant.api.errors import InputError
from quant.api.recipe import Preprocess, Recipe
from quant.data import open_samples
from quant.importers.onnx.tensors import STORED_TYPES, type_name
from quant.ir.graph import Model, Shape, Subgraph, Tensor
from quant.ir.inputs import bad_input_shapes, fits, misfit_shape, unknown_input, with_single_batch
from quant.passes.layout.orders import CHANNELS_LAST, inverse, permuted

_SAMPLES_SEEN = 16  # enough to tell data of one size from data of many


def declared(value: onnx.ValueInfoProto) -> Tensor:
    """An input or an output as the file declares it."""
    type = value.type.tensor_type
    sides = tuple(
        side.dim_value if side.HasField("dim_value") and side.dim_value >= 0 else -1
        for side in type.shape.dim
    )
    open_shape = sides if -1 in sides else None
    return Tensor(
        value.name, tuple(map(abs, sides)), type_name(type.elem_type), open_shape=open_shape
    )


def sized_inputs(
    values: Sequence[onnx.ValueInfoProto], recipe: Recipe, data: Path | None
) -> list[Tensor]:
    names = [value.name for value in values]
    if unknown := [name for name in recipe.input_shapes if name not in names]:
        raise unknown_input(unknown[0], names)
    inputs = [_given(value, recipe) for value in values]
    # A size that has a name is the same wherever that name stands.
    symbols = {
        side.dim_param: size
        for value in values
        for side, size in zip(
            value.type.tensor_type.shape.dim, recipe.input_shapes.get(value.name, ()), strict=False
        )
        if side.dim_param.isidentifier()
    }
    as_given = [_filled(t, v, symbols) for t, v in zip(inputs, values, strict=True)]
    symbols = {_first_name(value): 1 for value in values} | symbols
    single = [
        with_single_batch(_filled(t, v, symbols)) for t, v in zip(inputs, values, strict=True)
    ]
    is_open = any(tensor.open_shape for tensor in single)
    if data and (is_open or any(map(_may_lack_batch, as_given, values))):
        try:
            return _like_data(single, recipe, data)
        except InputError as error:
            if error.code != "shape_mismatch":
                raise
            return _like_data(as_given, recipe, data)
    for tensor in single:
        if tensor.open_shape:
            raise bad_input_shapes(
                f"input '{tensor.name}' has the shape {list(tensor.open_shape)}, and with no data "
                "its open sizes (-1) are not known. Give its shape here, or give data."
            )
    return single


def _first_name(value: onnx.ValueInfoProto) -> str:
    sides = value.type.tensor_type.shape.dim
    return str(sides[0].dim_param) if len(sides) > 1 else ""


def _may_lack_batch(tensor: Tensor, value: onnx.ValueInfoProto) -> bool:
    """Recurrent models count the steps on their first axis."""
    is_named = "batch" in _first_name(value).lower()
    return bool(tensor.open_shape) and len(tensor.shape) < 4 and not is_named


def _sized(tensor: Tensor, sides: Shape) -> Tensor:
    return replace(tensor, shape=tuple(map(abs, sides)), open_shape=sides if -1 in sides else None)


def _given(value: onnx.ValueInfoProto, recipe: Recipe) -> Tensor:
    tensor, shape = declared(value), recipe.input_shapes.get(value.name)
    if tensor.dtype not in STORED_TYPES:
        kind = tensor.dtype if value.type.HasField("tensor_type") else "a sequence or an optional"
        raise InputError(
            "unsupported_model",
            f"Input '{value.name}' is {kind}, which a .tflite file cannot take. Export the model "
            f"with inputs of {', '.join(STORED_TYPES)}, or cut it with the recipe's `inputs`.",
        )
    if not value.type.tensor_type.HasField("shape"):
        if shape is None:
            raise bad_input_shapes(f"input '{value.name}' declares no shape, so give it here.")
        return _sized(tensor, shape)
    sides = tensor.open_shape or tensor.shape
    if shape and (fitted := _fitted(sides, shape, may_turn=recipe.layout == "channels-last")):
        return _sized(tensor, fitted)
    if shape:
        raise misfit_shape(value.name, sides, shape)
    return tensor


def _fitted(sides: Shape, shape: Shape, may_turn: bool) -> Shape | None:
    """With `layout`, users may give an image's shape as the source has it or as the result does."""
    turned = [permuted(shape, inverse(CHANNELS_LAST))] if may_turn and len(shape) == 4 else []
    return next((reading for reading in (shape, *turned) if fits(sides, reading)), None)


def fitted_shape(value: onnx.ValueInfoProto, shape: Shape) -> dict[str, Shape]:
    """The entry of `input_shapes` that gives an open input these sizes, if it can take them."""
    fitted = _fitted(declared(value).open_shape or (), shape, may_turn=True)
    return {value.name: fitted} if fitted else {}


def _filled(tensor: Tensor, value: onnx.ValueInfoProto, symbols: dict[str, int]) -> Tensor:
    if not tensor.open_shape:
        return tensor
    sides = [
        symbols.get(side.dim_param, -1) if size == -1 and side.dim_param.isidentifier() else size
        for size, side in zip(tensor.open_shape, value.type.tensor_type.shape.dim, strict=True)
    ]
    return _sized(tensor, tuple(sides))


def _like_data(inputs: list[Tensor], recipe: Recipe, data: Path) -> list[Tensor]:
    # Only shapes matter here, and whether values need scaling is told later, from the whole graph.
    recipe = structs.replace(recipe, preprocess=recipe.preprocess or Preprocess())
    (samples,) = open_samples(data, Model([Subgraph(inputs, [], [])]), recipe).values()
    seen = [samples[i] for i in range(0, len(samples), -(-len(samples) // _SAMPLES_SEEN))]
    sized = []
    for place, tensor in enumerate(inputs):
        first, *others = dict.fromkeys(sample[place].shape for sample in seen)
        if others:
            raise bad_input_shapes(
                f"the data for input '{tensor.name}' comes in several sizes, such as {list(first)} "
                f"and {list(others[0])}, and a file made from ONNX has one. Give that here. Images "
                "are then resized to it; pad or cut arrays."
            )
        sized.append(_sized(tensor, first))
    return sized
