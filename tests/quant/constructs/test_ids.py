"""Keras takes token ids as floats unless it is told otherwise."""

import numpy as np
import pytest

from quant.ir.options import Gather
from testkit.builder import Builder
from testkit.jobs import convert


@pytest.mark.parametrize("io", ["float32", "int8"])
def test_float_ids_are_not_rounded(io, tmp_path):
    net = Builder()
    row = net.input([1, 12])
    ids = net.reshape(net.op("SLICE", [row, [0, 0], [1, 4]], (1, 4)), (4,))
    inputs = [net.weights(3000, 8), net.op("CAST", [ids], dtype="int32")]
    words = net.reshape(net.op("GATHER", inputs, (4, 8), Gather()), (1, 32))
    numbers = net.op("SLICE", [row, [0, 4], [1, 8]], (1, 8))
    model = net.model(net.binary("ADD", net.dense(words, 4), net.dense(numbers, 4)))
    random = np.random.default_rng(0)
    rows = np.hstack([random.integers(0, 3000, (60, 4)), random.normal(size=(60, 8))])
    result = convert(tmp_path, model, {"x": rows[:, None].astype(np.float32)}, scheme="w8a8", io=io)
    assert result.report.inputs[0].type == "float32"
    assert result.ops("GATHER")[0].input(0).dtype == "int8"
    assert result.sqnr_db() > 28
