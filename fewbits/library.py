"""The engine on this machine, as Python functions."""

from __future__ import annotations

import atexit
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Unpack

from fewbits.files import PathLike, check_outputs
from fewbits.namesakes import own_packages
from fewbits.recipes import RecipeKeywords, RecipeLike, checked_threads, recipe_fields
from fewbits.result import Result
from fewbits.staging import DataLike, ModelLike, Stage
from quant.api.errors import InputError
from quant.api.recipe import TargetName, parse_recipe
from quant.api.report import Comparison, ModelSummary
from quant.api.requests import Compare, InspectModel, Progress, Quantize
from quant.process.child import run
from quant.process.spawn import Child, Launcher

if TYPE_CHECKING:
    from fewbits.runnable import Runnable

Metric: TypeAlias = Callable[["Runnable"], float]


def quantize(
    model: ModelLike,
    data: DataLike | None = None,
    *,
    eval_data: DataLike | None = None,
    output: PathLike | None = None,
    recipe: RecipeLike = None,
    progress: Progress | None = None,
    metric: Metric | None = None,
    threads: int | None = None,
    pictures: bool = False,
    **fields: Unpack[RecipeKeywords],
) -> Result:
    """Make a checked .tflite file, and write it to `output` if that is given.

    `model` is a path, the bytes of a model file, or a Keras, PyTorch or ONNX model. `data` and
    `eval_data` are each a path, an array, a dict of arrays, or an iterable of samples or batches,
    with or without labels. `recipe` is a dict or the path of a JSON file, and other keywords
    override its fields. `progress` is called with a stage's name and the finished fraction.

    `metric` scores a Runnable model, higher for better. The report gives it for the source and
    the result, and `goal={"max_accuracy_drop": ...}` limits how far it may fall.
    With `pictures`, the report shows the samples that changed most.

    Raises InputError when the model, the data or the recipe is at fault, else FewbitsError.
    """
    with _child() as child, Stage() as stage:
        check_outputs([output] if output else [], [model, data, eval_data, recipe])
        parsed, threads = parse_recipe(recipe_fields(recipe, fields)), checked_threads(threads)
        scorer = _scorer(metric)
        source, calibration, evaluation = stage.job(model, data, eval_data, parsed.input_shapes)
        request = Quantize(
            recipe=parsed,
            model=str(source),
            data=str(calibration) if calibration else None,
            eval_data=str(evaluation) if evaluation else None,
            output=os.fspath(output or stage.folder / "result.tflite"),
            threads=threads,
            pictures=pictures,
        )
        report = run(request, child=child, progress=progress, metric=scorer)
        return Result(Path(request.output).read_bytes(), report)


def inspect(
    model: ModelLike, *, target: TargetName | None = None, example: DataLike | None = None
) -> ModelSummary:
    """What is in a model and, given a target, whether that would take it.

    A PyTorch module needs some data as an `example` of its inputs.
    """
    with _child() as child, Stage() as stage:
        recipe_fields(None, {"target": target})
        source, *_ = stage.job(model, example, None, None)
        return run(InspectModel(model=str(source), target=target), child=child)


def compare(
    model: ModelLike,
    quantized: PathLike | bytes,
    data: DataLike,
    *,
    recipe: RecipeLike = None,
    progress: Progress | None = None,
    metric: Metric | None = None,
    **fields: Unpack[RecipeKeywords],
) -> Comparison:
    """Run any tool's quantized file beside its source. The recipe says how to read the data."""
    with _child() as child, Stage() as stage:
        parsed = parse_recipe(recipe_fields(recipe, fields))
        source, samples, _ = stage.job(model, data, None, parsed.input_shapes)
        request = Compare(
            recipe=parsed,
            model=str(source),
            quantized=str(stage.model(quantized)),
            data=str(samples),
        )
        return run(request, child=child, progress=progress, metric=_scorer(metric))


def _scorer(metric: Metric | None) -> Callable[[Path], float] | None:
    if metric is None:
        return None
    if not callable(metric):
        raise InputError("bad_metric", "The metric must be a function that takes a model.")
    with own_packages():
        from fewbits.runnable import scorer  # LiteRT, which other callers need not load
    return scorer(metric)


def _child() -> Child:
    return Child(_launcher(os.getpid()))


@functools.cache
def _launcher(process_id: int) -> Launcher:
    """One for each process of the caller, so that only its first call waits for the imports."""
    launcher = Launcher()
    atexit.register(launcher.close)
    return launcher
