"""Reads a .tflite source."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.backends.litert.reader import read_file
from quant.importers.constants import expand_constants
from quant.importers.signatures import keep_signature
from quant.importers.trained.stored import adopt_stored_grids
from quant.ir.graph import Model, Source, Tensor

if TYPE_CHECKING:
    from quant.importers.bundle import Bundle


def open_bundle(path: Path) -> Bundle:
    from quant.importers.bundle import Bundle  # Its library is slow to load.

    return Bundle.open(path)


def load_bundled(path: Path, recipe: Recipe) -> Source:
    """The main model of a .litertlm bundle. Its weights stay mapped once the copy has no name."""
    with open_bundle(path).model_file() as model:
        source = load_tflite(model, recipe)
    return replace(source, format="litertlm", tflite_bytes=path.stat().st_size)


def load_tflite(path: Path, recipe: Recipe) -> Source:
    if recipe.inputs or recipe.outputs:
        field = "inputs" if recipe.inputs else "outputs"
        raise InputError(
            "bad_recipe",
            f"Recipe field {field}: it cuts TensorFlow and ONNX graphs, not a .tflite. "
            "Leave it out.",
            field,
        )
    model = read_file(path)
    keep_signature(model, recipe)
    stored_types = [tensor.dtype for tensor in _ends(model)]
    expand_constants(model)
    grids = adopt_stored_grids(model)
    findings = [
        Finding(
            code="end_read_as_float32",
            severity="warning",
            tensor=tensor.name,
            message=f"{tensor.name} is {stored} in the source, and was read as the real values "
            "that it stands for.",
            remedy="Give data as real values. The recipe's `io` sets the result's types.",
        )
        for tensor, stored in zip(_ends(model), stored_types, strict=True)
        if tensor.dtype != stored
    ]
    return Source(model, "tflite", path.stat().st_size, grids, findings)


def _ends(model: Model) -> list[Tensor]:
    return [
        t for entry in model.entries() for t in (*entry.subgraph.inputs, *entry.subgraph.outputs)
    ]
