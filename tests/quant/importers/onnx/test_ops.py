"""Ops with drawn attributes, beside onnxruntime. ONNX's own cases have few of these together."""

from math import prod

import numpy as np
import onnx
import pytest

from quant.api.errors import InputError
from testkit.onnx_models import Net, checked, imported, kinds, results

SEEDS = range(25)


def drawn_window(net, dilates=True):
    """An input, and the attributes of a window over it."""
    draw = net.random.integers
    rank = int(net.random.choice([1, 2, 2, 3]))
    kernel = draw(1, 5, rank)
    attributes = {"kernel_shape": kernel.tolist(), "strides": draw(1, 4, rank).tolist()}
    if draw(4):
        attributes["pads"] = draw(0, np.tile(kernel // 2 + 1, 2)).tolist()
        if dilates and not draw(3):
            attributes["dilations"] = draw(1, 3, rank).tolist()
    else:
        attributes["auto_pad"] = str(net.random.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    return net.input(int(draw(1, 3)), 4, *draw(7, 11, rank).tolist()), attributes


@pytest.mark.parametrize("seed", SEEDS)
def test_convolutions(tmp_path, seed):
    net = Net(seed)
    x, attributes = drawn_window(net)
    group, kernel = int(net.random.choice([1, 1, 2, 4])), attributes["kernel_shape"]
    weights, bias = net.normal(8, 4 // group, *kernel, scale=0.2), net.normal(8)
    extra = net.random.integers(0, attributes["strides"]) * ("auto_pad" not in attributes)
    transposed = net.ConvTranspose(
        x,
        net.normal(4, 8 // group, *kernel),
        bias,
        group=group,
        output_padding=extra.tolist(),
        **attributes,
    )
    checked(tmp_path, net, net.Conv(x, weights, bias, group=group, **attributes), transposed)


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(tmp_path, seed):
    net = Net(seed)
    x, attributes = drawn_window(net)
    attributes["ceil_mode"] = int("pads" in attributes and seed % 2)
    outputs = [net.MaxPool(source, **attributes) for source in (x, net.Relu(x))]
    attributes.pop("dilations", None)
    outputs += [net.AveragePool(x, count_include_pad=flag, **attributes) for flag in (0, 1)]
    assert "PADV2" not in kinds(checked(tmp_path, net, *outputs))


@pytest.mark.parametrize("seed", SEEDS)
def test_resizes(tmp_path, seed):
    net, outputs = Net(seed), []
    shape = [1, 2, *net.random.integers(2, 16, 1 + (seed % 4 > 0)).tolist()]
    x, sizes = net.input(*shape), [1, 2, *net.random.integers(1, 24, len(shape) - 2)]
    scales = [1, 1, *net.random.choice([0.5, 1.5, 2, 3], len(shape) - 2)]
    for transform in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"):
        given = ("", sizes) if seed % 2 or transform == "align_corners" else (scales,)
        rounding = str(net.random.choice(["floor", "round_prefer_floor", "round_prefer_ceil"]))
        for mode in ("nearest", "linear", "cubic")[: len(shape) - 1]:
            modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
            outputs.append(net.Resize(x, "", *given, mode=mode, **modes))
    checked(tmp_path, net, *outputs)


@pytest.mark.parametrize(
    ("mode", "transform", "kind"),
    [
        ("nearest", "asymmetric", "RESIZE_NEAREST_NEIGHBOR"),
        ("linear", "pytorch_half_pixel", "RESIZE_BILINEAR"),
        ("linear", "align_corners", "RESIZE_BILINEAR"),
    ],
)
def test_the_resizes_of_pytorch_take_one_op(tmp_path, mode, transform, kind):
    net = Net()
    modes = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": "floor"}
    resized = net.Resize(net.input(1, 3, 5, 7), "", [1.0, 1, 2, 2], **modes)
    assert kinds(checked(tmp_path, net, resized)) == ["TRANSPOSE", kind, "TRANSPOSE"]


@pytest.mark.parametrize("seed", range(12))
def test_recurrent_layers(tmp_path, seed):
    net, draw = Net(seed), np.random.default_rng(seed).integers
    kind, gates = [("LSTM", 4), ("GRU", 3), ("RNN", 1)][seed % 3]
    direction = ["forward", "reverse", "bidirectional"][draw(3)]
    count, steps = 1 + (direction == "bidirectional"), int(draw(1, 5))
    weights = [
        net.normal(count, *shape) for shape in ((5 * gates, 3), (5 * gates, 5), (10 * gates,))
    ]
    lengths = net.input(name="lengths", values=draw(1, steps + 1, 2, np.int32)) if draw(2) else ""
    states = [net.input(count, 2, 5, name=name) for name in "hc"[: 1 + (kind == "LSTM")]]
    extras = {"linear_before_reset": seed % 2} if kind == "GRU" else {}
    inputs = [net.input(steps, 2, 3), *weights, lengths, *states]
    outputs = getattr(net, kind)(
        *inputs, outputs=1 + len(states), hidden_size=5, direction=direction, **extras
    )
    checked(tmp_path, net, *outputs)


@pytest.mark.parametrize("dtype", ["int32", "int64", "bool", "uint8"])
def test_every_type_can_be_moved(tmp_path, dtype):
    net = Net()
    x = net.input(values=net.random.integers(0, 3, (2, 3, 4, 2)).astype(dtype))
    ids = net.input(name="ids", values=np.array([[-1, 0], [2, -3]]))
    outputs = [
        net.Transpose(x, perm=[3, 1, 0, 2]),
        net.Concat(x, x, axis=-2),
        *net.Split(x, axis=2, num_outputs=2, outputs=2),
        net.Slice(x, [-1, 0], [-9, 4], [1, 2], [-1, 2]),
        net.Slice(x, [1], [3], [1]),
        net.Gather(x, ids, axis=1),
        net.Tile(x, [1, 2, 1, 2]),
        net.Expand(x, [2, 1, 1, 1, 1]),
        *(net.Pad(x, [0, 1, 2, 0] * 2, mode=mode) for mode in ("constant", "reflect", "edge")),
        net.Equal(x, net.Slice(x, [0], [1], [1])),
    ]
    checked(tmp_path, net, *outputs)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_arithmetic_on_integers(tmp_path, dtype):
    net = Net()
    x = net.input(values=net.random.integers(-9, 9, (3, 4)).astype(dtype))
    y = net.input(name="y", values=np.array([2, -3, 5, -1], dtype))
    binary = ("Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Less", "GreaterOrEqual")
    unary = ("Abs", "Neg", "Sign", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "Trilu")
    outputs = [getattr(net, kind)(x, y) for kind in binary]
    outputs += [getattr(net, kind)(y if kind == "ReduceProd" else x) for kind in unary]
    low, high = np.array(-2, dtype), np.array(np.iinfo(dtype).max, dtype)
    outputs += [net.Clip(x, low, high), net.CumSum(x, 1), net.Where(net.Less(x, y), x, y)]
    checked(tmp_path, net, *outputs, *net.TopK(x, [2], outputs=2)[:1])


def test_tensors_of_many_axes(tmp_path):
    net = Net()
    x, y = net.input(2, 3, 2, 3, 2, 3, 2), net.input(2, 1, 2, 1, 2, 1, 2, name="y")
    outputs = [
        net.Where(net.Less(x, y), net.Add(x, y), net.Max(x, y)),
        net.Slice(x, [1, 0], [3, 3], [1, 5], [1, 2]),
        net.Pad(x, [0, 1, 0, 0, 0, 1, 0] * 2),
        net.MatMul(x, net.Transpose(x, perm=[0, 3, 2, 1, 4, 6, 5])),
        net.Softmax(net.ReduceMean(x, [1, 5]), axis=2),
    ]
    checked(tmp_path, net, *outputs)


SPELLINGS = {
    "GELU": [
        lambda n, x: n.Mul(n.Mul(x, n.Add(n.Erf(n.Div(x, 2**0.5)), 1.0)), 0.5),
        lambda n, x: n.Mul(n.Mul(0.5, x), n.Add(1.0, n.Erf(n.Mul(x, 0.70711)))),
        lambda n, x: n.Mul(
            n.Mul(x, 0.5),
            n.Add(n.Tanh(n.Mul(n.Add(x, n.Mul(n.Pow(x, 3.0), 0.044715)), 0.7978846)), 1.0),
        ),
    ],
    "HARD_SWISH": [
        lambda n, x: n.Mul(x, n.HardSigmoid(x, alpha=1 / 6)),
        lambda n, x: n.Div(n.Mul(x, n.Clip(n.Add(x, 3.0), 0.0, 6.0)), 6.0),
    ],
}


@pytest.mark.parametrize(("kind", "spell"), [(k, s) for k, row in SPELLINGS.items() for s in row])
def test_activations_are_recognized_however_they_are_spelled(tmp_path, kind, spell):
    net = Net()
    assert kinds(checked(tmp_path, net, spell(net, net.input(4, 9)))) == [kind]


def test_a_lookalike_of_an_activation_is_left_as_it_is(tmp_path):
    net = Net()
    x = net.input(values=net.normal(40, scale=8))
    other_slope = net.Mul(x, net.HardSigmoid(x, alpha=0.2))
    clipped = net.Min(SPELLINGS["GELU"][0](net, x), 10.0)
    assert "HARD_SWISH" not in kinds(checked(tmp_path, net, other_slope, clipped, net.Erf(x)))


def branch(text):
    return onnx.parser.parse_graph(text)


@pytest.mark.parametrize("flag", [False, True])
def test_a_branch_on_an_input_stays_and_one_on_a_shape_is_decided(tmp_path, flag):
    net = Net()
    x, chosen = net.input(2, 3), net.input(name="flag", values=flag)
    sides = {
        "then_branch": branch("a () => (float[2, 3] p) {p = Tanh(x)}"),
        "else_branch": branch("b () => (float[2, 3] q) {q = Identity(x)}"),
    }
    by_shape = net.If(net.Equal(net.Size(x), prod((2, 3))), **sides)
    assert kinds(checked(tmp_path, net, net.If(chosen, **sides), by_shape)).count("IF") == 1


def test_a_branch_that_cannot_run_at_these_sizes_is_dropped(tmp_path):
    net = Net()
    net.input("rows", "columns")
    sides = {
        "then_branch": branch("wide () => (float[?, ?] p) {p = MatMul(x, x)}"),
        "else_branch": branch("any () => (float[?, ?] q) {q = Tanh(x)}"),
    }
    path = net.save(tmp_path, net.If(net.input(name="flag", values=False), **sides))
    source = imported(path, input_shapes={"x": [2, 3]})
    assert kinds(source.model) == ["TANH"] and "'wide'" in source.findings[0].message


@pytest.mark.parametrize("counted", [False, True])
def test_loops(tmp_path, counted):
    net = Net()
    x = net.input(3)
    body = branch("""body (int64 i, bool go, float[3] s) => (bool on, float[3] t, float[3] seen) {
        on = Identity(go)
        t = Add(s, x)
        seen = Tanh(t)
    }""")
    count = 3 if counted else net.input(name="count", values=3)
    total, seen = net.Loop(count, True, x, body=body, outputs=2)
    model = checked(tmp_path, net, *(total, seen)[: 1 + counted])
    assert ("WHILE" in kinds(model)) != counted


def test_a_models_own_functions_and_old_opsets(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 9, "own": 1]>
        g (float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) <float[4] s = {1, 1, 2, 2}> {
            big = Upsample(x, s)
            y = Clip<min = 0.0, max = 2.0>(big)
        }"""
    feeds = {"x": np.array([[[[-1, 1], [2, 3]]]], np.float32)}
    onnx.save(onnx.parser.parse_model(text), tmp_path / "old.onnx")
    (found,) = results(imported(tmp_path / "old.onnx").model, feeds)
    np.testing.assert_array_equal(found, feeds["x"].clip(0, 2).repeat(2, 2).repeat(2, 3))

    text = """<ir_version: 8, opset_import: ["": 18, "own": 1]>
        g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) {y = own.leak<slope = 0.5>(x)}
        <domain: "own", opset_import: ["": 18, "own": 1]>
        leak <slope> (a) => (b) {b = LeakyRelu<alpha: float = @slope>(a)}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "own.onnx")
    assert results(imported(tmp_path / "own.onnx").model, feeds)[0].min() == -0.5
    endless = text.replace("LeakyRelu<alpha: float = @slope>", "own.leak")
    onnx.save(onnx.parser.parse_model(endless), tmp_path / "own.onnx")
    with pytest.raises(InputError, match="recursion"):
        imported(tmp_path / "own.onnx")


@pytest.mark.parametrize("mask", ["none", "causal", "padding", "input"])
def test_the_guard_after_a_softmax_costs_nothing_or_little(tmp_path, mask):
    net = Net()
    x = net.input(1, 2, 5, 4)
    scores = net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))
    causal, padding = np.tri(5, dtype=bool), np.array([False, True, True, False, True])
    if mask == "padding":  # which leaves nothing of the first row
        seen = net.And(causal, net.input(name="mask", values=padding))
        scores = net.Add(scores, net.Where(seen, 0.0, -np.inf))
    elif mask != "none":
        bias = np.where(causal if mask == "causal" else causal & padding, 0, -np.inf).astype("f")
        scores = net.Add(scores, bias if mask == "causal" else net.input(name="bias", values=bias))
    weights = net.Softmax(scores)
    model = checked(tmp_path, net, net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), x))
    assert ("NOT_EQUAL" in kinds(model)) == (mask == "input")


def test_a_guard_holds_where_other_ops_read_its_mask(tmp_path):
    net = Net()
    x = net.input(1, 2, 5, 4)
    seen = net.And(np.tri(5, dtype=bool), net.input(name="mask", values=np.arange(5) > 0))
    mask = net.Where(seen, 0.0, -np.inf)
    weights = net.Softmax(net.Add(net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2])), mask))
    checked(tmp_path, net, net.Add(net.Where(net.IsNaN(weights), 0.0, weights), net.Exp(mask)))
