"""Turns each model format into the graph type. Only the formats that need it load TensorFlow."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from quant.importers.formats import identify
from quant.recipe import Recipe

if TYPE_CHECKING:
    from quant.graph import Source


def load(path: Path, recipe: Recipe, cache_dir: Path | None = None) -> Source:
    """Read a model as float ops and trained grids. A fully integer .tflite stays as it is."""
    identify(path)
    from quant.importers.tflite import load_tflite

    return load_tflite(path, recipe)
