"""What the engine can be asked to do. Importing this loads neither NumPy nor LiteRT.

A model's or a dataset's format is told from its content, never from its name.
"""

from __future__ import annotations

from collections.abc import Callable

import msgspec

from quant.api.recipe import Recipe, TargetName

# Called with the stage's name and the finished fraction of the whole job.
Progress = Callable[[str, float], None]


class Quantize(msgspec.Struct, tag=True, kw_only=True):
    """Write a checked .tflite to `output`. The answer is a Report."""

    model: str
    output: str
    data: str | None = None
    eval_data: str | None = None
    recipe: Recipe = Recipe()
    cache_dir: str | None = None  # imports and statistics kept between jobs; safe to empty
    threads: int | None = None
    pictures: bool = False  # of the samples that changed most


class Compare(msgspec.Struct, tag=True, kw_only=True):
    """Run any tool's file beside its source. The answer is a Comparison."""

    model: str
    quantized: str
    data: str
    recipe: Recipe = Recipe()
    threads: int | None = None


class InspectModel(msgspec.Struct, tag=True, kw_only=True):
    """The answer is a ModelSummary."""

    model: str
    target: TargetName | None = None
    cache_dir: str | None = None


class InspectData(msgspec.Struct, tag=True, kw_only=True):
    """The answer is a DataSummary."""

    data: str


Request = Quantize | Compare | InspectModel | InspectData
