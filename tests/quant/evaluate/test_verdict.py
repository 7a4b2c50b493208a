import numpy as np
import pytest

from quant.api.errors import InputError
from quant.evaluate.measure import OutputError
from quant.evaluate.verdict import is_degraded
from quant.ir.graph import Tensor
from testkit.builder import Builder
from testkit.jobs import convert


@pytest.mark.parametrize(
    ("decibels", "agreed", "samples", "bounded", "degraded"),
    [
        (9, None, 20, False, True),
        (11, None, 20, False, False),
        (11, None, 20, True, True),
        (9, 20, 20, False, True),
        (18, 17, 20, False, False),
        (18, 16, 20, False, True),
        (18, 850, 1000, False, True),
        (13, 17, 20, False, True),
        (30, 10, 20, False, False),
    ],
)
def test_the_line_for_degraded(decibels, agreed, samples, bounded, degraded):
    signal = np.ones(samples)
    output = OutputError(None, "y", Tensor("y", (1, 4)), signal, signal / 10 ** (decibels / 10))
    output.bounded = bounded
    output.agreed = None if agreed is None else np.arange(samples) < agreed
    assert is_degraded(output) == degraded


@pytest.mark.parametrize("scheme", ["w8a8", "dynamic"])
def test_a_source_that_gives_no_numbers_is_refused(scheme, tmp_path):
    net = Builder()
    negative = net.binary("SUB", net.constant(-1.0), net.op("ABS", [net.input([1, 8])]))
    with pytest.raises(InputError, match="not a number on every sample"):
        convert(tmp_path, net.model(net.dense(net.op("LOG", [negative]), 4)), scheme=scheme)
