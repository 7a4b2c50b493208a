"""Holds the tables to the real tools, on both sides of each limit."""

from dataclasses import replace

import numpy as np
import pytest

from quant.backends.litert import writer
from quant.backends.litert.runtime import to_stored
from quant.backends.litert.writer import serialize
from quant.backends.micro import REFERENCE_KERNELS
from quant.backends.registry import BACKENDS
from quant.check import micro_run, vela
from quant.check.devices import judge_unseen, table_refusals
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Grid
from quant.ops.roles import filter_of
from quant.system import isolate
from testkit.builder import Builder
from testkit.device_zoo import CASES, build, retyped, samples

# Micro's wheel has only the reference kernels. benchmarks.forms holds the table to CMSIS-NN.
TABLES = BACKENDS | {"tflite-micro": REFERENCE_KERNELS}
DEVICES = ["tflite-micro", "ethos-u55", "ethos-u85"]
PLAIN = [name for name in CASES if " " not in name]

pytestmark = pytest.mark.usefixtures("tool")


def tool_takes(path, model, target):
    path.write_bytes(serialize(model))
    try:
        if target != "tflite-micro":
            return not vela.compile_file(path, target).cpu_ops
        data, inputs = samples(model, 1), model.subgraphs[0].inputs
        stored = [to_stored(data[t.name][0], t).astype(t.dtype) for t in inputs]
        seen = micro_run.compare(path, model, [stored])
    except isolate.ToolError:
        return False
    return not seen.wrong and not seen.unexplained


def disagreements(path, names, dtype, target):
    def model(*names):
        return retyped(build(*names), dtype)

    refused = [name for name in names if table_refusals(model(name), TABLES[target])]
    wrong = [f"runs {name}" for name in refused if tool_takes(path, model(name), target)]
    taken = [name for name in names if name not in refused]
    for start in range(0, len(taken), 40):
        group = taken[start : start + 40]
        if not tool_takes(path, model(*group), target):
            wrong += [f"fails {n}" for n in group if not tool_takes(path, model(n), target)]
    return wrong


@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_integer_ops_and_their_limits(tmp_path, target, dtype):
    names = [name for name in CASES if dtype == "int8" or name in PLAIN or "MATMUL" in name]
    assert not disagreements(tmp_path / "m", names, dtype, target)


@pytest.mark.parametrize("target", ["tflite-micro"])
def test_float_ops(tmp_path, target):
    assert not disagreements(tmp_path / "m", PLAIN, "float32", target)


@pytest.mark.parametrize("target", DEVICES)
def test_weight_types_and_scales(tmp_path, target):
    wrong = []
    for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV stride 2"):
        for storage, per_axis in (("int8", True), ("int4", False), ("int4", True)):
            model = retyped(build(name), "int8")
            op = model.subgraphs[0].ops[0]
            weights, axis = op.input(1), filter_of(op).axis
            scales = np.linspace(0.03, 0.06, weights.shape[axis] if per_axis else 1)
            weights.dtype, weights.grid = storage, Grid.full(storage, scales, 0, axis)
            weights.values[:] //= 16
            op.operands[-1].grid = Grid.full("int32", scales / 32)
            fits = not table_refusals(model, TABLES[target])
            if fits != tool_takes(tmp_path / "m", model, target):
                wrong.append((name, storage, per_axis))
    assert not wrong


def rescaling_relu6():
    model = retyped(build("RELU6"), "int8")
    output = model.subgraphs[0].outputs[0]
    output.grid = Grid.full("int8", 6 / 255, -128)
    return model


def faint_tanh():
    model = retyped(build("TANH"), "int8")
    model.subgraphs[0].outputs[0].grid = Grid.full("int8", 1 / 512)
    return model


def weights_dequantized_by_channel():
    net = Builder()
    real = Tensor("weights", (4, 8))
    codes = net.constant(net.random.integers(-127, 128, (4, 8)), "int8")
    net.ops.append(Op("DEQUANTIZE", [replace(codes, grid=Grid.full("int8", [1, 2, 3, 4]))], [real]))
    return net.model(net.dense(net.input([1, 8]), 4, weights=real))


@pytest.mark.parametrize("target", ["tflite-micro"])
@pytest.mark.parametrize("make", [rescaling_relu6, faint_tanh, weights_dequantized_by_channel])
def test_what_micro_gets_wrong_without_a_word(tmp_path, target, make):
    model = make()
    assert not tool_takes(tmp_path / "m", model, target)
    fit = judge_unseen(tmp_path / "m", model, BACKENDS[target]).fit
    assert fit.max_step_difference > 1
    assert fit.refusals == table_refusals(model, BACKENDS[target])
    assert [refusal.op for refusal in fit.refusals] == [model.subgraphs[0].ops[0].kind]


@pytest.mark.parametrize("target", ["tflite-micro"])
def test_weights_after_the_flatbuffer(tmp_path, target, monkeypatch):
    model = retyped(build("FULLY_CONNECTED"), "int8")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_INLINE_BYTES", 0)
        (tmp_path / "m").write_bytes(serialize(model))
    fit = judge_unseen(tmp_path / "m", model, BACKENDS[target]).fit
    assert not fit.accepted
    assert "follow the flatbuffer" in fit.refusals[-1].reason
