"""Runs the node test cases that come with the onnx package through the importer and LiteRT."""

import warnings

import numpy as np
import onnx

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.passes.canonicalize import canonicalize
from testkit.onnx_models import imported, results

# Halves are computed in float32, so results differ from the expected ones by their rounding.
_COARSE = {"float16": 4e-3, "bfloat16": 3e-2}


def node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


def _array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def outcome(case, folder, frozen):
    """`passed`, `refused` or `wrong`, and the cause. Any other error is raised.

    The cases feed weights, shapes and axes as inputs. `frozen` makes constants of all but the first
    input, which is how exporters write them.
    """
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, outputs = ([_array(value) for value in side] for side in case.data_sets[0])
    feeds = dict(zip((value.name for value in model.graph.input), inputs, strict=False))
    for name, values in list(feeds.items())[1:] if frozen else ():
        if isinstance(values, np.ndarray | np.generic):
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    onnx.save(model, folder / "case.onnx")
    shapes = {
        value.name: list(feeds[value.name].shape)
        for value in model.graph.input[: 1 if frozen else None]
        if isinstance(feeds.get(value.name), np.ndarray) and feeds[value.name].size
    }
    try:
        graph = canonicalize(imported(folder / "case.onnx", input_shapes=shapes).model, Recipe())[0]
    except InputError as error:
        if error.code != "unsupported_model":
            raise
        return "refused", error.message
    ends = graph.subgraphs[0].inputs
    found = results(graph, {t.name: np.asarray(feeds[t.name]).astype(t.dtype) for t in ends})
    coarsest = max(
        (_COARSE.get(np.asarray(v).dtype.name, 0) for v in (*inputs, *outputs)), default=0
    )
    for ours, theirs in zip(found, map(np.asarray, outputs), strict=True):
        theirs = theirs.astype(np.float32) if "float" in theirs.dtype.name else theirs
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return "wrong", f"{ours.dtype}{ours.shape} for {theirs.dtype}{theirs.shape}"
        peak = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
        slack = case.atol + peak * max(coarsest, 1e-6) if ours.dtype.kind == "f" else 0
        if not np.allclose(
            ours, theirs, case.rtol * (ours.dtype.kind == "f"), slack, equal_nan=True
        ):
            return "wrong", f"{ours.ravel()[:6]} for {theirs.ravel()[:6]}"
    return "passed", ""
