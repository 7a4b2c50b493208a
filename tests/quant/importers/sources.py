"""Runs imported models, and whole jobs on files of any format."""

from collections import Counter

import numpy as np
import pytest

from quant.api.errors import InputError
from quant.api.recipe import parse_recipe
from quant.api.requests import Quantize
from quant.backends.litert.reader import read_file
from quant.backends.litert.runtime import running
from quant.engine import handle
from quant.importers import load


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def imported(path, cache_dir=None, **recipe):
    return load(path, parse_recipe(recipe), cache_dir)


def refusal(path, **recipe):
    with pytest.raises(InputError) as caught:
        imported(path, **recipe)
    return caught.value


def run(source, *inputs, index=0):
    with running(source.model, index) as runner:
        return runner.run(inputs)


def assert_gives(source, inputs, expected, tolerance=1e-5):
    for found, wanted in zip(run(source, *inputs), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=tolerance, strict=True)


def kinds(model):
    return Counter(op.label for op in model.ops())


def quantize(path, data=None, cache_dir=None, **recipe):
    """Returns the report and the written file, which is beside the source."""
    output = path.parent / "out.tflite"
    if data is not None:
        np.save(path.parent / "data.npy", data)
    request = Quantize(
        model=str(path),
        output=str(output),
        data=None if data is None else str(path.parent / "data.npy"),
        recipe=parse_recipe({"effort": "fast"} | recipe),
        cache_dir=cache_dir and str(cache_dir),
        threads=1,
    )
    return handle(request, lambda stage, fraction: None), output


def float_ops(path):
    ops = read_file(path).ops()
    return [
        op.label for op in ops if op.kind != "DEQUANTIZE" and any(t.is_float for t in op.outputs)
    ]
