"""Turns each model format into the graph type. Only the formats that need it load TensorFlow."""

from __future__ import annotations

import contextlib
import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from quant.api.recipe import Recipe
from quant.importers.formats import Format, identify

if TYPE_CHECKING:
    from quant.ir.graph import Source

TENSORFLOW_MODULE = "quant.importers.tf.pipeline"


def load(
    path: Path, recipe: Recipe, cache_dir: Path | None = None, data: Path | None = None
) -> Source:
    """Read a model as float ops and trained grids. A fully integer .tflite stays as it is.

    An ONNX model takes its open sizes from `data`.
    """
    format = identify(path, thorough=True)
    if format == "onnx":
        from quant.importers.onnx.pipeline import load_onnx

        return load_onnx(path, recipe, data)
    source = _load_lite(path, format, recipe, cache_dir)
    if recipe.layout == "channels-last":
        from quant.passes.layout.ends import make_ends_channels_last

        make_ends_channels_last(source)
    return source


def _load_lite(path: Path, format: Format, recipe: Recipe, cache_dir: Path | None) -> Source:
    """A .tflite file, or what TensorFlow's converter makes one of."""
    if format in ("tflite", "litertlm"):
        from quant.importers.tflite import load_bundled, load_tflite

        return (load_tflite if format == "tflite" else load_bundled)(path, recipe)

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
