import numpy as np
import pytest

from quant.ir.options import Concatenation
from testkit.flow import FlowBuilder
from testkit.jobs import convert, normal_data, run, sqnr_db


def streaming_model():
    """A filter over the last four frames, with weights in a variable that never changes."""
    net = FlowBuilder()
    net.initialize(frames=np.full((3, 8), 0.5), weights=net.random.normal(size=(4, 32)))
    frames = net.handle("frames")
    parts = [net.op("READ_VARIABLE", [frames], (3, 8)), net.input([1, 8])]
    window = net.op("CONCATENATION", parts, (4, 8), Concatenation())
    net.assign(frames, net.op("SLICE", [window, [1, 0], [3, 8]], (3, 8)))
    weights = net.op("READ_VARIABLE", [net.handle("weights")], (4, 32))
    return net.model(net.dense(net.reshape(window, (1, 32)), 4, weights=weights))


def test_a_constant_variable_is_frozen(tmp_path):
    net = FlowBuilder()
    net.initialize(weights=net.random.normal(size=(4, 8)))
    weights = net.op("READ_VARIABLE", [net.handle("weights")], (4, 8))
    result = convert(tmp_path, net.model(net.dense(net.input([1, 8]), 4, weights=weights)))
    assert [op.kind for op in result.model.ops()] == ["QUANTIZE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert result.sqnr_db() > 30


@pytest.mark.parametrize(
    ("scheme", "stored"), [("w8a8", "int8"), ("w8a16", "int16"), ("dynamic", "float32")]
)
def test_a_streaming_model_keeps_its_state(scheme, stored, tmp_path):
    model = streaming_model()
    result = convert(tmp_path, model, normal_data(model, 60), scheme=scheme)
    assert [op.output.dtype for op in result.ops("READ_VARIABLE")] == [stored]
    assert result.report.sqnr_db > 28
    assert result.sqnr_db() > 28
    backwards = {"x": result.data["x"][::-1]}
    forgetful = {
        name: rows.reshape(-1, 4)[::-1].ravel()
        for name, rows in run(result.content, backwards).items()
    }
    assert sqnr_db(run(result.source, result.data), forgetful) < 5


def test_a_variable_that_a_loop_assigns_is_not_frozen(tmp_path):
    def body(net, _, handle, x):
        total = net.binary("ADD", net.op("READ_VARIABLE", [handle], x.shape), x)
        net.assign(handle, net.binary("MUL", total, net.constant(0.5)))
        return handle, x

    net = FlowBuilder()
    net.initialize(mean=np.zeros((1, 8)))
    handle, _ = net.repeat(2, body, net.handle("mean"), net.input([1, 8]))
    model = net.model(net.dense(net.op("READ_VARIABLE", [handle], (1, 8)), 4))
    result = convert(tmp_path, model, normal_data(model, 60), scheme="w8a8")
    assert result.sqnr_db() > 25
