"""`auto` starts at the fastest file, and widens whole regions."""

from itertools import combinations

import numpy as np
import pytest

from quant.backends.backend import Form
from quant.backends.cost import cost_for
from quant.backends.registry import BACKENDS
from quant.ir.graph import Op, Tensor
from quant.ir.options import BatchMatMul, Gelu
from quant.search.cut import SINK, SOURCE, Network
from testkit.builder import Builder, small_classifier
from testkit.jobs import convert, normal_data


@pytest.mark.parametrize("seed", range(20))
def test_each_cut_is_a_least_one_and_contains_the_last(seed):
    random, nodes = np.random.default_rng(seed), range(6)
    edges = [
        (a, b, random.random()) for a in nodes for b in (*nodes, SINK) if random.random() < 0.4
    ]
    network, last = Network(), set()
    for edge in edges:
        network.add(*edge)

    def cost(side):
        return sum(size for tail, head, size in edges if tail in side and head not in side)

    for _ in range(6):
        edges.append((SOURCE, int(random.integers(6)), random.random()))
        network.add(*edges[-1])
        side = network.source_side()
        sides = ({SOURCE, *some} for count in range(7) for some in combinations(nodes, count))
        assert cost(side) == pytest.approx(min(map(cost, sides)))
        assert side >= last
        last = side


def blocks(activation, count=3):
    net = Builder()
    x = net.input([1, 24, 24, 8])
    for _ in range(count):
        x = activation(net, net.conv(x, 64, size=1 if x.shape[3] > 8 else 3))
    return net.model(net.dense(net.mean(x, [1, 2]), 4))


def prelu(net, x):
    return net.op("PRELU", [x, net.constant(net.random.uniform(-0.2, 0.4, (1, 1, 64)))])


def swish(net, x):
    return net.binary("MUL", x, net.op("LOGISTIC", [x]))


def test_a_slow_integer_kernel_is_left_in_float_unless_the_ends_are_integer(tmp_path):
    result = convert(tmp_path, blocks(prelu))
    assert "PRELU" in result.float_ops
    assert "int8" in {op.output.dtype for op in result.ops("CONV_2D")}
    assert "faster_in_float" in result.findings
    assert not convert(tmp_path, blocks(prelu), io="int8").float_ops


def test_a_model_with_nothing_to_gain_stays_integer(tmp_path):
    assert not convert(tmp_path, small_classifier()).float_ops


def test_a_gate_gets_no_filter_that_the_task_does_not_need(tmp_path):
    model = blocks(swish)
    data = normal_data(model, 24)
    result = convert(tmp_path, model, data, effort="balanced")
    assert result.report.verdict == "ok"
    assert not result.ops("DEPTHWISE_CONV_2D")
    assert "LOGISTIC" not in result.float_ops


def test_attention_between_dense_layers_is_dynamic(tmp_path):
    net = Builder()
    x = net.input([1, 64, 128])
    for _ in range(2):
        scores = net.op("BATCH_MATMUL", [net.dense(x, 128), x], opts=BatchMatMul(adj_y=True))
        weights = net.softmax(net.binary("MUL", scores, net.constant(0.05)))
        mixed = net.op("BATCH_MATMUL", [weights, x], opts=BatchMatMul())
        x = net.op("GELU", [net.dense(mixed, 128)], opts=Gelu())
        x = net.op("RSQRT", [net.binary("ADD", net.op("ABS", [x]), net.constant(1))])
    result = convert(tmp_path, net.model(x))
    assert result.report.recipe.scheme == "dynamic"
    assert not result.ops("QUANTIZE")


def test_with_no_data_a_depthwise_filter_is_converted_when_it_loads(tmp_path):
    net = Builder()
    model = net.model(net.conv(net.depthwise(net.input([1, 32, 32, 64])), 64))
    result = convert(tmp_path, model, calibrate=False)
    assert [op.input(1).dtype for op in result.ops("DEPTHWISE_CONV_2D")] == ["float32"]
    assert [op.input(1).dtype for op in result.ops("CONV_2D")] == ["int8"]
    assert not result.report.latency.off_xnnpack


def test_an_op_on_an_empty_tensor_has_a_cost():
    empty = Tensor("empty", (1, 0))
    op = Op("CONCATENATION", [empty, empty], [Tensor("joined", (1, 0))])
    assert cost_for(BACKENDS["litert"]).of(op, Form("float32")) > 0
