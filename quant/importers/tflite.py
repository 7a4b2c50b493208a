"""Reads a .tflite source."""

from __future__ import annotations

from pathlib import Path

from quant.graph import Source
from quant.recipe import Recipe
from quant.tflite.reader import read_file


def load_tflite(path: Path, recipe: Recipe) -> Source:
    return Source(read_file(path), "tflite", path.stat().st_size)
