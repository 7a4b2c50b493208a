"""Turns each model format into the graph type. Only the formats that need it load TensorFlow."""

from __future__ import annotations

import contextlib
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from quant.api.recipe import Recipe
from quant.importers.formats import identify

if TYPE_CHECKING:
    from quant.ir.graph import Source

TENSORFLOW_MODULE = "quant.importers.tf.pipeline"


def load(path: Path, recipe: Recipe, cache_dir: Path | None = None) -> Source:
    """Read a model as float ops and trained grids. A fully integer .tflite stays as it is."""
    format = identify(path)
    if format == "tflite":
        from quant.importers.tflite import load_tflite

        return load_tflite(path, recipe)

    from quant.importers import cache

    cached = cache.cache_path(cache_dir, path, recipe) if cache_dir else None
    if cached and (source := cache.fetch(cached)):
        return source

    from quant.importers.tf.pipeline import import_model

    source = import_model(path, format, recipe)
    source.tflite_bytes = cache.written_size(source)
    if cached:
        with contextlib.suppress(OSError):  # the cache may be emptied, or full, at any time
            cache.store(source, cached)
    return source


def warm_up() -> None:
    """Import TensorFlow and Keras ahead of a job. No op runs, so the process may still fork."""
    importlib.import_module(TENSORFLOW_MODULE)
