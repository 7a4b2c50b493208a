"""An op that a device lacks is spelled with others: the same function, and a file that fits."""

import pytest

from quant.api.recipe import Recipe
from quant.backends.litert.writer import serialize
from quant.backends.registry import BACKENDS
from quant.check.admit import refuse_early
from testkit.device_zoo import CASES, build, samples
from testkit.jobs import KERNELS, convert, legalized, run, sqnr_db

ON_NO_NPU = ("SIN", "FLOOR", "CUMSUM", "CAST int", "_POOL_2D 257", "FULLY_CONNECTED 70000")
MASKS = ("EQUAL", "LESS", "GREATER", "LOGICAL", "SELECT", "CAST", "MAXIMUM int32")
LOOKUPS = ("GATHER_ND", "EMBEDDING_LOOKUP")
TOO_LARGE = ("ARG_MAX deep", "TRANSPOSE long", "SUM long")
# Parts of the names of the cases that have no form on a device.
MISFITS = {
    "tflite-micro": ("MUL rank 7",),
    "ethos-u55": (*ON_NO_NPU, *MASKS, *LOOKUPS, *TOO_LARGE),
    "ethos-u85": ON_NO_NPU,
}


def replaced(target, dtype):
    """The cases that fit the device, but not as they are."""

    def fits(name):
        live_gather = target == "ethos-u55" and name in ("GATHER axis 0", "GATHER axis 1")
        return not live_gather and not any(part in name for part in MISFITS[target])

    def runs(name):
        return BACKENDS[target].runs(build(name).subgraphs[0].ops[-1], dtype)

    return [name for name in CASES if fits(name) and (not runs(name) or "after PAD" in name)]


@pytest.mark.parametrize("target", MISFITS)
@pytest.mark.parametrize(("scheme", "dtype"), [("w8a8", "int8"), ("w8a16", "int16")])
def test_same_function_in_float(target, scheme, dtype):
    recipe, model = Recipe(target=target, scheme=scheme), build(*replaced(target, dtype))
    data, rewritten = samples(model, 2), legalized(model, recipe)
    refuse_early(rewritten, recipe)
    expected, found = (run(serialize(each), data, KERNELS[1]) for each in (model, rewritten))
    ratios = {name: sqnr_db({name: values}, found) for name, values in expected.items()}
    assert {name: db for name, db in ratios.items() if db < (70 if name == "GELU" else 100)} == {}


@pytest.mark.usefixtures("tool")
@pytest.mark.parametrize("target", MISFITS)
@pytest.mark.parametrize(("scheme", "dtype"), [("w8a8", "int8"), ("w8a16", "int16")])
def test_the_tool_takes_the_result(tmp_path, target, scheme, dtype):
    names = [name for name in replaced(target, dtype) if "(64, 64)" not in name]  # slow to compile
    model = build(*names[:: 1 if dtype == "int8" else 3])
    report = convert(tmp_path, model, samples(model, 4), target=target, scheme=scheme).report
    assert report.target.accepted
    assert report.target.tool
    real = [output for output in report.outputs if output.scale and output.name != "FLOOR"]
    assert {output.name: output.sqnr_db for output in real if output.sqnr_db < 22} == {}
