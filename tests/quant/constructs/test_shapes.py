import numpy as np
import pytest

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.ir.graph import Signature, Subgraph
from quant.ir.options import Concatenation, Conv2D, IndexType, Reducer
from quant.passes.canonicalize import canonicalize, evaluator
from testkit.builder import Builder, small_classifier
from testkit.jobs import compare, convert, normal_data
from testkit.zoo import RULED, VARIANTS, case


def flattening(shape):
    """Convolves, and flattens by the batch size that it reads at run time."""
    net = Builder()
    x = net.input(shape)
    opts = Conv2D(padding="VALID", stride_h=1, stride_w=1)
    sides = [side if side < 0 else side - 2 for side in shape[1:3]]
    x = net.op("CONV_2D", [x, net.weights(4, 3, 3, 3), net.weights(4)], (-1, *sides, 4), opts)
    sizes = net.op("SHAPE", [x], (4,), IndexType(), "int32")
    batch = net.op("SLICE", [sizes, [0], [1]], (1,), dtype="int32")
    sizes = net.op("CONCATENATION", [batch, [-1, 4]], (3,), Concatenation(), "int32")
    rows = net.op("RESHAPE", [x, sizes], (-1, -1, 4))
    return net.model(net.op("MEAN", [rows, [1]], (-1, 4), Reducer()))


def images(*shape):
    return {"x": np.random.default_rng(0).normal(size=(9, *shape)).astype(np.float32)}


def test_an_open_batch_becomes_one_and_its_arithmetic_goes(tmp_path):
    result = convert(tmp_path, flattening([-1, 6, 6, 3]), scheme="w8a8")
    assert [op.kind for op in result.model.ops()][1:-1] == ["CONV_2D", "RESHAPE", "MEAN"]
    assert result.ops("RESHAPE")[0].output.shape == (1, 16, 4)
    assert not any(tensor.open_shape for tensor in result.model.tensors())
    assert result.sqnr_db() > 28


@pytest.mark.parametrize("name", sorted((RULED | VARIANTS).keys() - {"SHAPE"}))
def test_every_op_gets_its_shapes_back(name):
    model, _ = case((RULED | VARIANTS)[name], 0)
    (subgraph,) = model.subgraphs
    sizes = {tensor.name: tensor.shape for tensor in subgraph.inputs}
    expected = [tensor.shape for tensor in subgraph.outputs]
    for tensor in subgraph.tensors():
        if tensor.shape and not tensor.is_constant:
            tensor.shape, tensor.open_shape = (1,) * len(tensor.shape), (-1,) * len(tensor.shape)
    outputs = canonicalize(model, Recipe(input_shapes=sizes))[0].subgraphs[0].outputs
    assert [tensor.open_shape or tensor.shape for tensor in outputs] == expected


def test_a_size_that_depends_on_values_stays_open(tmp_path):
    net = Builder()
    x = net.dense(net.input([1, 8]), 16)
    places = net.op("WHERE", [net.input([1, 16], "mask", "bool")], (-1, 2), dtype="int64")
    model = net.model(net.op("TANH", [net.op("GATHER_ND", [x, places], (-1,))]))
    data = normal_data(model)
    result = convert(tmp_path, model, data | {"mask": data["mask"] > 0}, scheme="w8a8")
    assert result.report.outputs[0].shape == [-1]
    assert result.sqnr_db() > 28


def test_input_shapes_sets_the_sizes(tmp_path):
    model, data = flattening([-1, -1, -1, 3]), images(2, 7, 9, 3)
    result = convert(tmp_path, model, data, scheme="w8a8", input_shapes={"x": [2, 7, 9, 3]})
    assert result.report.inputs[0].shape == [2, 7, 9, 3]
    assert result.report.outputs[0].shape == [2, 4]
    assert not result.ops("SHAPE")
    assert compare(tmp_path).sqnr_db == result.report.sqnr_db
    assert result.sqnr_db() > 28


@pytest.mark.parametrize("scheme", ["w8a8", "dynamic"])
def test_other_open_sizes_stay_open(scheme, tmp_path):
    result = convert(tmp_path, flattening([-1, -1, -1, 3]), images(1, 7, 9, 3), scheme=scheme)
    assert result.report.inputs[0].shape == [1, -1, -1, 3]
    assert result.sqnr_db(images(1, 10, 8, 3)) > 25


def test_open_sizes_with_no_data(tmp_path):
    result = convert(tmp_path, flattening([-1, -1, -1, 3]), images(1, 7, 9, 3), calibrate=False)
    assert result.sqnr_db() > 30


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"y": (1,)}, "no input 'y'.*are x"),
        ({"x": (1, 6)}, "every axis"),
        ({"x": (1, 7, 6, 3)}, "-1"),
    ],
)
def test_input_shapes_that_do_not_fit(shapes, words):
    with pytest.raises(InputError, match=words) as error:
        canonicalize(flattening([-1, 6, 6, 3]), Recipe(input_shapes=shapes))
    assert error.value.field == "input_shapes"


def test_computed_weights_become_constants(tmp_path):
    net = Builder()
    weights = net.op("TANH", [net.op("TRANSPOSE", [net.weights(8, 4), [1, 0]], (4, 8))])
    result = convert(tmp_path, net.model(net.dense(net.input([1, 8]), 4, weights=weights)))
    assert result.ops("FULLY_CONNECTED")[0].input(1).grid.per_axis
    assert result.sqnr_db() > 30


def test_a_large_broadcast_is_not_folded(tmp_path):
    net = Builder()
    tiles = net.op("TILE", [net.weights(1, 8), [4000, 1]], (4000, 8))
    result = convert(tmp_path, net.model(net.binary("ADD", net.input([1, 8]), tiles)))
    assert len(result.content) < 3000
    assert result.sqnr_db() > 30


def test_random_values_are_not_folded():
    net = Builder()
    noise = net.op("RANDOM_UNIFORM", [[1, 8]], (1, 8))
    cleaned, _ = canonicalize(net.model(net.binary("ADD", net.input([1, 8]), noise)), Recipe())
    assert next(cleaned.ops()).kind == "RANDOM_UNIFORM"


def test_a_constant_output_keeps_its_name(tmp_path):
    net = Builder()
    outputs = net.dense(net.input([1, 8]), 4), net.op("EXP", [net.weights(3)], name="prior")
    result = convert(tmp_path, net.model(*outputs))
    assert result.report.outputs[1].tensor == "prior"
    assert result.sqnr_db() > 30


def test_with_nothing_to_fold_no_interpreter_is_made(monkeypatch):
    monkeypatch.delattr(evaluator, "Session")
    model = small_classifier()
    assert canonicalize(model, Recipe())[0].tensors() == model.tensors()


def test_unused_subgraphs_go_and_signatures_follow(tmp_path):
    model, other = small_classifier(), small_classifier(seed=1)
    model.subgraphs += [Subgraph([], [], []), *other.subgraphs]
    model.signatures.append(Signature("tail", 2, {"x": 0}, {"logits": 0}))
    result = convert(tmp_path, model, calibrate=False)
    assert [(s.key, s.subgraph) for s in result.model.signatures] == [
        ("serving_default", 0),
        ("tail", 1),
    ]
    assert result.sqnr_db(signature="tail") > 30
