"""Files load where their recipes say. benchmarks.forms runs them on the old runtimes themselves."""

from dataclasses import replace

import pytest

from quant.api.errors import InputError
from quant.api.requests import InspectModel
from quant.backends.litert.writer import serialize
from quant.inspection import inspect_model
from testkit import zoo
from testkit.builder import Builder, small_classifier
from testkit.device_zoo import build, retyped
from testkit.jobs import convert


def inspected(folder, content, **fields):
    (folder / "other.tflite").write_bytes(content)
    return inspect_model(InspectModel(model=str(folder / "other.tflite"), **fields))


def converted(folder, name, **recipe):
    return convert(folder, *zoo.case((zoo.RULED | zoo.VARIANTS)[name]), **recipe)


@pytest.mark.parametrize(
    ("name", "recipe", "needed"),
    [
        ("FULLY_CONNECTED", {"scheme": "dynamic"}, "litert-1.2"),
        ("FULLY_CONNECTED", {"scheme": "w8a8", "weights": {"num_bits": 2}}, "litert-2.1"),
        ("CONV_2D", {"scheme": "weight-only", "weights": {"num_bits": 4}}, "litert-1.2"),
        ("GELU", {"scheme": "w8a16"}, "litert-1.4"),
        ("SQRT", {"scheme": "w8a8"}, "litert-2.1"),
    ],
)
def test_a_named_form_is_written_unless_the_runtime_is_too_old(tmp_path, name, recipe, needed):
    result = converted(tmp_path, name, **recipe)
    assert result.report.min_runtime == inspected(tmp_path, result.content).min_runtime == needed
    assert ("runtime_raised" in result.findings) == (needed != "litert-1.2")
    older = converted(tmp_path, name, runtime="2.14", **recipe)
    assert older.report.min_runtime == "2.14"
    assert older.model.metadata["min_runtime_version"].rstrip(b"\0") == b"2.14.0"
    assert older.sqnr_db() > min(result.sqnr_db() - 6, 30)


def test_the_default_runs_on_litert_1_2(tmp_path):
    report = converted(tmp_path, "SQRT").report
    assert (report.recipe.runtime, report.min_runtime) == ("litert-1.2", "2.14")


def test_int8_reaches_int16_through_float_unless_the_runtime_is_new(tmp_path):
    def widenings(**recipe):
        result = converted(tmp_path, "CONV_2D", scheme="w8a8", io="int16", **recipe)
        return [(op.input(0).dtype, op.output.dtype) for op in result.ops("QUANTIZE")]

    assert ("int8", "int16") not in widenings()
    assert ("int8", "int16") in widenings(runtime="litert-2.1")


def test_a_float16_filter_takes_its_bias_along(tmp_path):
    result = converted(tmp_path, "CONV_2D", scheme="float16")
    assert [op.input(0).dtype for op in result.ops("DEQUANTIZE")] == ["float16"] * 2


def test_an_op_that_the_runtime_lacks_is_refused_by_name(tmp_path):
    model, data = zoo.case(zoo.RULED["TRANSPOSE"])
    model.subgraphs[0].ops[0].version = 7
    assert convert(tmp_path, model, data).report.min_runtime == "litert-1.2"
    with pytest.raises(InputError, match=r"TRANSPOSE at .* needs the runtime litert-1\.2"):
        convert(tmp_path, model, data, runtime="2.14")
    with pytest.raises(InputError, match="names a release of LiteRT"):
        convert(tmp_path, model, data, runtime="2.14", target="tflite-micro")


@pytest.mark.parametrize(("io", "usable"), [("float32", True), ("int8", False), ("uint8", False)])
def test_ends_that_mediapipe_cannot_use(tmp_path, io, usable):
    model = replace(small_classifier(), metadata={"TFLITE_METADATA": b"\0\0\0\0M001"})
    assert ("metadata_unusable" not in convert(tmp_path, model, io=io).findings) == usable


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("TRANSPOSE rank 5", "int8"), ("CONV_2D grouped", "int16"), ("MAXIMUM columns", "int8")],
)
def test_what_only_cmsis_nn_gets_wrong_is_refused(tmp_path, name, dtype):
    content = serialize(retyped(build(name), dtype))
    (refusal,) = inspected(tmp_path, content, target="tflite-micro").target.refusals
    assert "CMSIS-NN" in refusal.reason


def test_an_int16_dense_layer_keeps_its_scales_on_micro(tmp_path):
    result = converted(tmp_path, "FULLY_CONNECTED", scheme="w8a16", target="tflite-micro")
    assert not result.ops("FULLY_CONNECTED")
    assert result.ops("CONV_2D")[0].input(1).per_axis


def test_a_slower_and_a_larger_result_say_why(tmp_path):
    net = Builder()
    model = net.model(net.depthwise(net.input([1, 48, 48, 4])))
    result = convert(tmp_path, model, scheme="w8a16")
    assert "no such kernel for DEPTHWISE_CONV_2D" in result.findings["slower"].message
    assert "few weights" in result.findings["larger"].message
    (timed,) = result.report.latency.signatures
    assert timed.quantized_ms == result.report.latency.quantized_ms


def test_a_dynamic_grouped_convolution_has_scales_that_differ(tmp_path):
    result = converted(tmp_path, "grouped", scheme="dynamic", weights={"per_axis": False})
    assert len(set(result.ops("CONV_2D")[0].input(1).grid.scale)) == 2
