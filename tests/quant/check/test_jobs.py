"""Whole jobs and inspections for devices."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from quant.api.errors import InputError
from quant.api.requests import InspectModel
from quant.check import devices, micro_run, vela
from quant.engine import handle
from quant.ir.options import IndexType, Pack, StridedSlice
from quant.system import isolate
from testkit.builder import Builder, small_classifier
from testkit.device_zoo import build
from testkit.jobs import convert, normal_data
from tests.quant.constructs.test_detection import detector
from tests.quant.constructs.test_variables import streaming_model

DEVICES = ["tflite-micro", "ethos-u55", "ethos-u85"]


def inspect(path, target):
    return handle(InspectModel(model=str(path), target=target), None).target


@pytest.mark.usefixtures("tool")
@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize(
    "recipe",
    [{}, {"effort": "balanced"}, {"scheme": "w4a8"}, {"scheme": "w8a16"}, {"io": "uint8"}],
    ids=str,
)
def test_the_result_fits(tmp_path, target, recipe):
    result = convert(tmp_path, small_classifier(), target=target, **recipe)
    fit = result.report.target
    assert (fit.accepted, fit.refusals, fit.cpu_ops) == (True, [], [])
    assert fit.arena_bytes > 0
    assert fit.flash_bytes > 0
    assert not any(tensor.is_float for tensor in result.model.tensors())
    if target == "tflite-micro":
        assert fit.max_step_difference <= 1
    else:
        assert fit.estimates["inference_ms"] > 0
    assert inspect(tmp_path / "result.tflite", target).accepted
    assert inspect(tmp_path / "source.tflite", target).accepted == (target == "tflite-micro")


@pytest.mark.parametrize(("target", "storage"), [("tflite-micro", "int4"), ("ethos-u55", "int8")])
def test_four_bit_dense_layers_keep_a_scale_per_channel(tmp_path, target, storage):
    net = Builder()
    model = net.model(net.dense(net.dense(net.input([1, 32]), 16, activation="RELU"), 8))
    result = convert(tmp_path, model, target=target, weights={"num_bits": 4})
    filters = [op.input(1) for op in result.model.ops() if op.kind != "RESHAPE"]
    assert [(t.dtype, t.grid.scale.size) for t in filters] == [(storage, 16), (storage, 8)]
    assert all(np.abs(tensor.values).max() == 7 for tensor in filters)
    assert len(result.ops("RESHAPE")) <= 2


@pytest.mark.parametrize("target", DEVICES)
def test_an_open_batch_leaves_no_shape_op(tmp_path, target):
    net = Builder()
    x = net.input([1, 4, 4, 2])
    x.open_shape = (-1, 4, 4, 2)
    sizes = net.op("SHAPE", [x], (4,), IndexType(), "int32")
    slicing = StridedSlice(shrink_axis_mask=1)
    batch = net.op("STRIDED_SLICE", [sizes, [0], [1], [1]], (), slicing, "int32")
    shape = net.op("PACK", [batch, 32], (2,), Pack(values_count=2), "int32")
    flat = net.op("RESHAPE", [x, shape], (1, 32))
    y = net.dense(flat, 4)
    flat.open_shape, y.open_shape = (-1, 32), (-1, 4)
    result = convert(tmp_path, net.model(y), target=target)
    assert {op.kind for op in result.model.ops()} <= {"RESHAPE", "FULLY_CONNECTED"}
    assert not any(tensor.open_shape for tensor in result.model.tensors())


def test_other_open_sizes_must_be_given(tmp_path):
    net = Builder()
    y = net.op("TANH", [net.input([1, 1, 4])])
    net.inputs[0].open_shape = y.open_shape = (-1, -1, 4)
    data = {"x": np.random.default_rng(0).normal(size=(9, 1, 5, 4)).astype(np.float32)}
    with pytest.raises(InputError, match=r"input 'x' .* input_shapes"):
        convert(tmp_path, net.model(y), data, target="tflite-micro")
    result = convert(
        tmp_path, net.model(y), data, target="ethos-u85", input_shapes={"x": [1, 5, 4]}
    )
    assert result.report.outputs[0].shape == [1, 5, 4]


@pytest.mark.parametrize("scheme", ["dynamic", "weight-only", "float16"])
def test_float_schemes_are_refused(tmp_path, scheme):
    with pytest.raises(InputError, match=f"tflite-micro cannot run the scheme {scheme}"):
        convert(tmp_path, small_classifier(), target="tflite-micro", scheme=scheme)


def with_sine():
    net = Builder()
    return net.model(net.dense(net.op("SIN", [net.dense(net.input([1, 8]), 8)], name="wave"), 4))


def test_an_op_is_left_to_the_cpu_only_when_asked(tmp_path):
    with pytest.raises(InputError, match=r'SIN at wave: it has no kernel.*"op": "SIN"') as caught:
        convert(tmp_path, with_sine(), target="ethos-u55")
    assert caught.value.code == "target_refused"
    assert not (tmp_path / "result.tflite").exists()

    overrides = [{"op": "SIN", "scheme": "float32"}]
    result = convert(tmp_path, with_sine(), target="ethos-u55", overrides=overrides)
    fit = result.report.target
    assert not fit.accepted
    assert sorted(op.split()[0] for op in fit.cpu_ops) == ["DEQUANTIZE", "QUANTIZE", "SIN"]
    assert result.findings["cpu_ops"].severity == "warning"


@pytest.mark.parametrize("target", DEVICES)
def test_without_the_tool_the_table_decides(tmp_path, target, monkeypatch):
    monkeypatch.setattr(devices, "tool_of", lambda target: ("tool", None))
    result = convert(tmp_path, small_classifier(), target=target)
    assert (result.report.target.accepted, result.report.target.tool) == (True, None)
    assert "target_unconfirmed" in result.findings
    convert(tmp_path, small_classifier(), scheme="dynamic")
    refusal = inspect(tmp_path / "result.tflite", target).refusals[0]
    assert (refusal.op, refusal.tensor) == ("CONV_2D", "conv_2d0")
    assert target in refusal.remedy


@pytest.mark.usefixtures("tool")
@pytest.mark.parametrize("target", ["tflite-micro"])
@pytest.mark.parametrize(("regular", "threshold"), [(False, 0.87), (True, 0.3)])
def test_a_detector_gets_the_shapes_that_micro_needs(tmp_path, target, regular, threshold):
    report = convert(tmp_path, detector(regular, threshold), target=target).report
    assert [output.shape for output in report.outputs] == [[1, 10, 4], [1, 10], [1, 10], [1]]
    assert (report.target.accepted, report.target.max_step_difference) == (True, 0)
    assert not inspect(tmp_path / "source.tflite", target).accepted


@pytest.mark.usefixtures("tool")
@pytest.mark.parametrize("target", DEVICES)
def test_a_streaming_model(tmp_path, target):
    overrides = []
    if target == "ethos-u55":  # it has no variables, and the refusal's remedy must work
        with pytest.raises(InputError, match="READ_VARIABLE") as caught:
            convert(tmp_path, streaming_model(), target=target)
        overrides = json.loads(caught.value.message.rpartition("overrides ")[2].rstrip("."))
    report = convert(tmp_path, streaming_model(), target=target, overrides=overrides).report
    assert report.target.accepted == (not overrides)
    assert report.sqnr_db > 25


def spin(*_):
    while True:
        pass


@pytest.mark.usefixtures("tool")
@pytest.mark.parametrize("target", DEVICES[:2])
@pytest.mark.parametrize(("fault", "told"), [(lambda *_: os.abort(), "SIGABRT"), (spin, "finish")])
def test_a_failing_tool_costs_the_verdict_and_not_the_job(
    tmp_path, target, fault, told, monkeypatch
):
    monkeypatch.setattr(isolate, "BASE_SECONDS", 0.1)
    monkeypatch.setattr(vela, "_compile", fault)
    monkeypatch.setattr(micro_run, "on_micro", fault)
    report = convert(tmp_path, build("FULLY_CONNECTED"), target=target).report
    assert (report.verdict, report.target.accepted) == ("goal_missed", False)
    assert told in report.findings[0].message


@pytest.mark.usefixtures("tool")
@pytest.mark.parametrize("target", ["tflite-micro"])
def test_a_result_that_micro_miscomputes_is_refused(tmp_path, target, monkeypatch):
    honest = micro_run.on_micro

    def with_wrong_logits(content, model, samples):
        wrong = [tensor.name == "logits" for tensor in model.subgraphs[0].outputs]
        results = honest(content, model, samples)
        return [[v // 2 if bad else v for v, bad in zip(r, wrong, strict=True)] for r in results]

    monkeypatch.setattr(micro_run, "on_micro", with_wrong_logits)
    with pytest.raises(InputError, match=r"FULLY_CONNECTED at logits: Micro's result is \d+ steps"):
        convert(tmp_path, small_classifier(), target=target)


@pytest.mark.usefixtures("tool")
@pytest.mark.parametrize("target", ["ethos-u55"])
def test_an_op_that_only_vela_leaves_on_the_cpu_is_refused(tmp_path, target, monkeypatch):
    from ethosu.vela import vela as program

    honest = program.main
    monkeypatch.setattr(program, "main", lambda words: honest([*words, "--ignore-ops", "MEAN"]))
    with pytest.raises(InputError, match="MEAN at mean3: Vela leaves it on the CPU"):
        convert(tmp_path, small_classifier(), target=target)


def test_other_jobs_load_no_device_tool():
    script = "import sys, quant.engine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ethosu", "tflite_micro", "quant.check.devices"} & set(loaded)


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_a_huge_mask_constant_does_not_overflow_int16(tmp_path, target):
    net = Builder()
    scores, mask = net.input([1, 16], "scores"), net.input([1, 16], "mask")
    hidden = net.binary("MUL", mask, net.constant(-1e9))
    model = net.model(net.softmax(net.binary("ADD", scores, hidden)))
    data = normal_data(model)
    data["mask"] = (data["mask"] > 0.5).astype(np.float32)
    assert convert(tmp_path, model, data, scheme="w8a16", target=target).sqnr_db() > 40
