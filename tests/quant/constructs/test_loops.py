import numpy as np
import pytest

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.backends.litert.writer import serialize
from quant.passes.canonicalize import canonicalize, specialize
from testkit.flow import FlowBuilder, fused_layer, recurrent_layer
from testkit.jobs import convert, normal_data, run, sqnr_db

LSTM, RNN = "UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN"
FUSED = {
    "lstm": fused_layer(LSTM),
    "lstm, batch of 3": fused_layer(LSTM, batch=3),
    "lstm, time major": fused_layer(LSTM, batch=2, major=True),
    "lstm, coupled gates": fused_layer(LSTM, coupled=True),
    "lstm, peepholes and projection": fused_layer(LSTM, extras=True),
    "lstm, one step": fused_layer(LSTM, count=1),
    "lstm, both ways": fused_layer("BIDIRECTIONAL_SEQUENCE_LSTM", batch=2),
    "lstm, both ways merged": fused_layer("BIDIRECTIONAL_SEQUENCE_LSTM", major=True, merged=True),
    "rnn": fused_layer(RNN),
    "rnn, both ways": fused_layer("BIDIRECTIONAL_SEQUENCE_RNN", batch=2),
}


def sequence_model(count=6, layers=1, in_place=False):
    net = FlowBuilder()
    rows = net.input([count, 1, 5])
    for _ in range(layers):
        rows, state = recurrent_layer(net, rows, in_place=in_place)
    return net.model(rows, state)


def assert_same_function(model, cleaned, data=None):
    data = data or normal_data(model, 4)
    assert sqnr_db(run(serialize(model), data), run(serialize(cleaned), data)) > 100


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_counted_loop_is_unrolled(layers, in_place, tmp_path):
    model = sequence_model(layers=layers, in_place=in_place)
    assert_same_function(model, canonicalize(model, Recipe())[0])
    result = convert(tmp_path, model, scheme="w8a8")
    assert len(result.model.subgraphs) == 1
    assert not result.float_ops
    assert result.sqnr_db() > 28
    kinds = {op.kind for op in result.model.ops()} - {"QUANTIZE", "DEQUANTIZE"}
    assert kinds == {"FULLY_CONNECTED", "UNPACK", "ADD", "TANH", "PACK"}
    assert len(result.ops("PACK")) == layers
    assert len({op.input(1).weight for op in result.ops("FULLY_CONNECTED")}) == 2 * layers


def test_work_grows_in_step_with_the_steps():
    sizes = [len(list(canonicalize(sequence_model(n), Recipe())[0].ops())) for n in (15, 30, 45)]
    assert sizes[2] - sizes[1] == sizes[1] - sizes[0] == 3 * 15


def test_an_override_reaches_every_step(tmp_path):
    overrides = [{"match": "recur", "scheme": "w8a16"}]
    result = convert(tmp_path, sequence_model(), scheme="w8a8", overrides=overrides)
    assert [op.output.dtype for op in result.ops("FULLY_CONNECTED")] == ["int8"] + ["int16"] * 5
    assert [layer.name for layer in result.report.layers].count("recur") == 1


@pytest.mark.parametrize("limit", ["STEPS", "OPS", "WEIGHTS"])
@pytest.mark.parametrize(("scheme", "in_place"), [("w8a8", False), ("w8a8", True), ("w8a16", True)])
def test_past_a_limit_the_loop_runs_in_integers(limit, scheme, in_place, tmp_path, monkeypatch):
    monkeypatch.setattr(specialize, f"MAX_UNROLLED_{limit}", 4)
    result = convert(tmp_path, sequence_model(in_place=in_place), scheme=scheme)
    assert len(result.ops("WHILE")) == 1
    assert not result.float_ops
    assert "float_op" not in result.findings
    assert result.sqnr_db() > 28
    body = result.model.subgraphs[result.ops("WHILE")[0].callees[1]]
    assert not any(tensor.is_float for tensor in body.tensors())


@pytest.mark.parametrize("method", ["auto", "percentile", "average-min-max"])
def test_a_loop_whose_count_is_an_input(method, tmp_path):
    net = FlowBuilder()
    model = net.model(*recurrent_layer(net, net.input([6, 1, 5]), net.input((), "n", "int32")))
    data = normal_data(model, 40) | {"n": np.arange(40, dtype=np.int32) % 7}
    result = convert(tmp_path, model, data, scheme="w8a8", activations={"method": method})
    assert result.ops("WHILE")
    assert not result.float_ops
    assert result.sqnr_db() > (10 if method == "average-min-max" else 25)


@pytest.mark.parametrize("calibrate", [False, True])
def test_with_float_activations_the_loop_stays_and_its_weights_shrink(calibrate, tmp_path):
    result = convert(tmp_path, sequence_model(), scheme="dynamic", calibrate=calibrate)
    assert result.ops("WHILE")
    assert [op.input(1).dtype for op in result.ops("FULLY_CONNECTED")] == ["int8"] * 2
    assert result.sqnr_db() > 32


def test_a_goal_widens_the_body_of_a_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(specialize, "MAX_UNROLLED_STEPS", 4)
    model = sequence_model()
    result = convert(tmp_path, model, normal_data(model, 100), goal={"min_sqnr_db": 37})
    assert result.report.verdict == "ok"
    assert result.ops("TANH")[0].output.dtype == "float32"


def test_a_fused_layer_takes_four_bits(tmp_path):
    result = convert(tmp_path, FUSED["lstm"], scheme="w4a8")
    assert {op.input(1).dtype for op in result.ops("FULLY_CONNECTED")} == {"int4"}


def test_what_ends_a_loop_is_not_rounded(tmp_path):
    def goes_on(net, total, _):
        return [net.op("LESS", [total, net.constant(300.0)], dtype="bool")]

    def body(net, total, x):
        return net.binary("ADD", total, net.constant(0.5)), net.op("TANH", [net.dense(x, 8)])

    net = FlowBuilder()
    model = net.model(net.loop(goes_on, body, net.input((), "start"), net.input([1, 8]))[1])
    result = convert(tmp_path, model, normal_data(model, 4), scheme="w8a8")
    assert result.float_ops == {"WHILE", "LESS", "ADD"}
    assert "never" in result.findings["float_op"].message


def test_nested_loops(tmp_path):
    def inner(net, _, x):
        return [net.op("TANH", [net.dense(x, 8)])]

    net = FlowBuilder()
    x, count = net.input([1, 8]), net.input((), "n", "int32")
    (x,) = net.repeat(2, lambda net, _, x: net.repeat(2, inner, x), x)
    x, _ = net.repeat(2, lambda net, _, x, n: [*net.repeat(n, inner, x), n], x, count)
    model = net.model(*net.repeat(count, lambda net, _, x: net.repeat(2, inner, x), x))
    data = normal_data(model) | {"n": np.arange(9, dtype=np.int32) % 2 + 1}
    assert_same_function(model, canonicalize(model, Recipe())[0], data)
    result = convert(tmp_path, model, data, scheme="w8a8")
    assert len(result.ops("WHILE")) == 3
    assert not result.float_ops
    assert result.sqnr_db() > 20


def test_a_loop_that_never_turns_gives_back_its_input(tmp_path):
    net = FlowBuilder()
    model = net.model(*net.repeat(0, lambda net, _, x: [net.dense(x, 8)], net.input([1, 8])))
    result = convert(tmp_path, model, scheme="w8a8")
    assert result.report.outputs[0].tensor == model.subgraphs[0].outputs[0].name
    assert result.sqnr_db() > 35


def branching(test):
    net = FlowBuilder()
    x, weights = net.input([1, 8]), net.weights(8, 8)
    (y,) = net.branch(
        test(net),
        lambda net, x, weights: [net.dense(x, 8, activation="RELU", weights=weights)],
        lambda net, x, _: [net.dense(net.op("TANH", [x]), 8)],
        net.dense(x, 8),
        weights,
    )
    return net.model(net.dense(y, 4))


def test_both_branches_run_in_integers(tmp_path):
    model = branching(lambda net: net.input((), "flag", "bool"))
    data = normal_data(model, 80) | {"flag": np.arange(80) % 2 == 0}
    result = convert(tmp_path, model, data, scheme="w8a8")
    assert result.ops("IF")
    assert not result.float_ops
    assert result.sqnr_db() > 25


def test_a_branch_that_no_sample_takes_is_not_guessed_at(tmp_path):
    model = branching(lambda net: net.input((), "flag", "bool"))
    result = convert(
        tmp_path, model, normal_data(model, 80) | {"flag": np.zeros(80, bool)}, scheme="w8a8"
    )
    assert "calibration data" in result.findings["float_op"].remedy
    assert result.sqnr_db() > 25


@pytest.mark.parametrize("value", [False, True])
def test_a_constant_test_picks_its_branch(value):
    model = branching(lambda net: net.constant(value, "bool"))
    cleaned, _ = canonicalize(model, Recipe())
    assert len(cleaned.subgraphs) == 1
    assert_same_function(model, cleaned)


def test_composites_are_inlined(tmp_path):
    def block(net, x):
        return net.composite(lambda net, x: [net.dense(x, 8, activation="RELU")], net.dense(x, 8))

    net = FlowBuilder()
    result = convert(tmp_path, net.model(*net.composite(block, net.input([1, 8]))), scheme="w8a8")
    assert len(result.model.subgraphs) == 1
    assert not result.float_ops
    assert result.sqnr_db() > 28


def test_a_subgraph_that_calls_itself_is_refused():
    net = FlowBuilder()
    model = net.model(
        *net.composite(lambda net, x: net.composite(lambda _, x: [x], x), net.input([4]))
    )
    model.subgraphs[2].ops[0].callees = (2,)
    with pytest.raises(InputError, match="recursion"):
        canonicalize(model, Recipe())


@pytest.mark.parametrize("name", FUSED)
def test_fused_layers_become_integer_gates(name, tmp_path):
    for has_data in (False, True):
        assert_same_function(FUSED[name], canonicalize(FUSED[name], Recipe(), has_data)[0])
    result = convert(tmp_path, FUSED[name], scheme="w8a8")
    assert not result.float_ops
    assert result.sqnr_db() > 22
    assert "state_reset" in result.findings


def test_a_fused_layer_with_no_data_gets_integer_weights(tmp_path):
    result = convert(tmp_path, FUSED["lstm"], calibrate=False)
    assert {op.input(1).dtype for op in result.ops("FULLY_CONNECTED")} == {"int8"}
    assert result.sqnr_db() > 32


@pytest.mark.parametrize(
    "recipe",
    [
        {"scheme": "float16"},
        {"effort": "balanced", "overrides": [{"op": LSTM, "scheme": "float32"}]},
    ],
)
def test_a_fused_layer_that_stays_float_stays_fused(recipe, tmp_path):
    result = convert(tmp_path, FUSED["lstm"], **recipe)
    assert result.ops(LSTM)
    assert result.sqnr_db() > 60


@pytest.mark.parametrize("scheme", ["w8a8", "dynamic"])
@pytest.mark.parametrize("steps", [5, 130])
def test_a_loop_whose_shapes_the_converter_left_out(scheme, steps, tmp_path):
    net = FlowBuilder()
    model = net.model(net.dense(recurrent_layer(net, net.input([steps, 1, 6]))[-1], 4))
    loop = next(op for op in model.ops() if op.callees)
    inner = [tensor for body in model.subgraphs[1:] for tensor in body.tensors()]
    for tensor in (*inner, *loop.outputs, *model.subgraphs[0].outputs):
        if not tensor.is_constant:
            tensor.shape, tensor.open_shape = (), None
    result = convert(tmp_path, model, scheme=scheme, effort="balanced")
    assert result.sqnr_db() > 25
    assert bool(result.ops("WHILE")) == ("float_op" in result.findings) == (steps > 128)


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_a_small_layer_with_many_steps_stays_a_loop(tmp_path, target):
    result = convert(tmp_path, sequence_model(count=60), scheme="w8a8", target=target)
    assert result.ops("WHILE")
    assert result.report.target.accepted
    assert len(result.content) < 12_000
    assert not any(tensor.open_shape for tensor in result.model.tensors())
    assert result.sqnr_db() > 25
