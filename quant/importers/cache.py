"""Keeps an imported model as one .tflite file, with its trained grids as JSON in the metadata."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.backends.litert.reader import read_file
from quant.backends.litert.writer import write
from quant.ir.graph import Source
from quant.ir.grid import TrainedGrid, TrainedWeights
from quant.system.cache import cache_file, stored, storing

_METADATA_KEY = "fewbits_import"


@dataclass
class _Notes:
    """What the file format has no place for. Grids and tensors go by their positions."""

    format: str
    tflite_bytes: int
    findings: list[Finding]
    grids: list[TrainedGrid]
    markers: list[int]
    weights: list[tuple[int, int, list[float], int]]  # tensor, grid, scales, axis


def cache_path(cache_dir: Path, model: Path, recipe: Recipe) -> Path:
    """Named after all that decides what an import gives."""
    fields = recipe.signature, recipe.inputs, recipe.outputs, recipe.input_shapes
    return cache_file(
        cache_dir, "import", [model], (fields, recipe.strict_grids, version("tensorflow"))
    )


def written_size(source: Source) -> int:
    with tempfile.TemporaryFile() as file:
        _write(source, file, None)
        return file.tell()


def store(source: Source, path: Path) -> None:
    places = {grid: index for index, grid in enumerate(source.trained_grids)}
    markers = [places[op.trained_grid] for op in source.model.ops() if op.trained_grid]
    weights = [
        (index, places[trained.node], trained.scale.tolist(), trained.axis)
        for index, tensor in enumerate(source.model.tensors())
        if (trained := tensor.trained)
    ]
    notes = _Notes(
        source.format, source.tflite_bytes, source.findings, source.trained_grids, markers, weights
    )
    with storing(path) as file:
        _write(source, file, msgspec.json.encode(notes, enc_hook=np.ndarray.tolist))


def fetch(path: Path) -> Source | None:
    """None if the file is absent or damaged."""
    if not (file := stored(path)):
        return None
    try:
        model = read_file(file)
        notes = msgspec.json.decode(model.metadata.pop(_METADATA_KEY), type=_Notes, dec_hook=_array)
    except (OSError, InputError):  # the cache has just been emptied
        return None
    markers = [op for op in model.ops() if op.kind == "FAKE_QUANT"]
    for op, grid in zip(markers, notes.markers, strict=True):
        op.trained_grid = notes.grids[grid]
    tensors = model.tensors()
    for tensor, grid, scale, axis in notes.weights:
        tensors[tensor].trained = TrainedWeights(
            notes.grids[grid], np.array(scale, np.float32), axis
        )
    return Source(model, notes.format, notes.tflite_bytes, notes.grids, notes.findings)


def _write(source: Source, file: IO[bytes], notes: bytes | None) -> None:
    model = replace(source.model, metadata={_METADATA_KEY: notes} if notes else {})
    write(model, file)


def _array(_: type, values: Any) -> Any:
    array = np.array(values)
    return array.astype(np.float32) if array.dtype.kind == "f" else array
