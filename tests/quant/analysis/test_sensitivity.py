import numpy as np
import pytest

from quant.analysis.gradients import backward
from quant.analysis.sensitivity import through_clamp
from quant.backends.litert.runtime import running
from quant.ir.graph import Model, Subgraph
from quant.ir.options import Blocks
from testkit.builder import Builder
from testkit.networks import attention_data, attention_net, random_conv_net


def assert_gradients_match_differences(model, inputs):
    """For each op, g . (J d) from two runs must equal (J^T g) . d from the backward rule."""
    random, subgraph = np.random.default_rng(0), model.subgraphs[0]
    live = [tensor for tensor in subgraph.tensors() if not tensor.is_constant]
    with running(model, 0, live) as runner:
        values = dict(zip(live, runner.run(inputs), strict=True))
    for op in subgraph.ops:
        operands = [tensor for tensor in dict.fromkeys(op.operands) if not tensor.is_constant]
        nudges = {
            t: 1e-3 * values[t] * random.uniform(0.9, 1, t.shape).astype("f") for t in operands
        }
        with running(Model([Subgraph(operands, op.outputs, [op])]), 0) as runner:
            up, down = (
                runner.run([values[t] + s * nudges[t] for t in operands])[0] for s in (1, -1)
            )
        change = (up - down) / 2
        gradient = through_clamp(op, change, values[op.output])
        found = sum(np.vdot(g, nudges[t]) for t, g in backward(op, [gradient], values, random))
        assert found == pytest.approx(np.vdot(change, change), rel=0.1, abs=1e-12), op.kind


@pytest.mark.parametrize("seed", range(12))
def test_convolutional_gradients(seed):
    sample = np.random.default_rng(seed).normal(size=(1, 8, 8, 3)).astype(np.float32)
    assert_gradients_match_differences(random_conv_net(seed), [sample])


def test_attention_gradients():
    data = attention_data(1)
    assert_gradients_match_differences(attention_net(), [data["x"][0], data["mask"][0]])


def test_strided_and_moved_gradients():
    net = Builder()
    x = net.depthwise(net.conv(net.input([1, 11, 9, 3]), 4, size=4, stride=2), size=5, stride=2)
    x = net.op("TILE", [x, [1, 2, 2, 1]], (1, 6, 6, 4))
    x = net.op("DEPTH_TO_SPACE", [x], (1, 12, 12, 1), Blocks(block_size=2))
    sample = np.random.default_rng(0).normal(size=(1, 11, 9, 3)).astype(np.float32)
    assert_gradients_match_differences(net.model(x), [sample])
