"""Holds every row of the rule table to the interpreter, through the whole job."""

import numpy as np
import pytest

from quant.ops.registry import OPS
from testkit.builder import Builder
from testkit.jobs import convert
from testkit.zoo import RULED, VARIANTS, case, quotient, simple

CASES = RULED | VARIANTS
FLOAT_IN_INT16 = {
    kind
    for kind, row in OPS.items()
    if row.integer and not (row.integer.int16_version or row.rewrites or row.filter or row.clamp)
}


def test_every_rule_has_a_case():
    assert RULED.keys() == {kind for kind, row in OPS.items() if row.integer}


@pytest.mark.parametrize("name", CASES)
def test_int8(name, tmp_path):
    result = convert(tmp_path, *case(CASES[name]), scheme="w8a8")
    assert not result.float_ops
    assert result.sqnr_db() > 27


@pytest.mark.parametrize("name", CASES)
def test_int16(name, tmp_path):
    result = convert(tmp_path, *case(CASES[name]), scheme="w8a16")
    assert result.sqnr_db() > 35
    assert result.float_ops == {name} & FLOAT_IN_INT16
    assert ("float_op" in result.findings) == (name in FLOAT_IN_INT16)


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_divisor_of_unknown_sign_stays_float(scheme, tmp_path):
    result = convert(tmp_path, *case(quotient(lambda net, y: y)), scheme=scheme)
    assert result.float_ops == {"DIV"}
    assert result.sqnr_db() > 100


@pytest.mark.parametrize("kind", ["MEAN", "SUM"])
@pytest.mark.parametrize("source", [(1, 1, 8192), (1, 1, 16384), (1, 128, 128)])
def test_a_long_run_of_high_codes_is_summed_rightly(kind, source, tmp_path):
    model, data = case(simple(kind, [1, 2], shape=(1,), source=source))
    assert convert(tmp_path, model, {"x": data["x"] / 10 + 20}, scheme="w8a8").sqnr_db() > 45


def test_equality_on_two_grids_stays_float(tmp_path):
    net = Builder()
    model = net.model(net.op("EQUAL", [net.input([40]), net.input([40], "y")], dtype="bool"))
    random = np.random.default_rng(0)
    data = {name: random.integers(-2, top, (12, 40)) for name, top in (("x", 4), ("y", 9))}
    result = convert(tmp_path, model, data, scheme="w8a8", preprocess={})
    assert result.sqnr_db() > 100


@pytest.mark.parametrize(
    ("name", "int8", "int16"),
    [("CONV_2D", 3, 4), ("FULLY_CONNECTED", 4, 7), ("ADD", 2, 3), ("SUB", 2, 5), ("grouped", 6, 6)],
)
def test_versions_are_written(name, int8, int16, tmp_path):
    for scheme, version in (("w8a8", int8), ("w8a16", int16)):
        result = convert(tmp_path, *case(CASES[name]), scheme=scheme)
        assert result.model.subgraphs[0].ops[-2].version == version
