"""What outputs are taken for, and what each kind counts as a loss."""

import numpy as np
import pytest

from quant.api.errors import InputError
from quant.backends.litert.writer import serialize
from quant.evaluate.measure import MAX_LOSS
from quant.evaluate.metrics.classes import Classes, Tokens
from quant.evaluate.metrics.scores import Scores
from quant.evaluate.reading.reader import noise_task, read_task
from quant.ir.edit import prune
from quant.ir.graph import Op
from quant.ir.grid import TrainedGrid
from quant.ir.options import Gather, IndexType, Pack
from testkit import purposes
from testkit.builder import Builder, small_classifier, tensor_of
from testkit.jobs import compare, convert, normal_data

RANDOM = np.random.default_rng(0)
COUNT = 60


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    RANDOM.bit_generator.state = np.random.default_rng(1).bit_generator.state


def normal(*shape):
    return RANDOM.normal(size=(COUNT, *shape)).astype(np.float32)


def peaked(*shape):
    """Logits in which one class of each row stands out."""
    return (
        normal(*shape)
        + 6 * np.eye(shape[-1])[RANDOM.integers(shape[-1], size=(COUNT, *shape[:-1]))]
    )


def rare(*shape):
    return normal(*shape) - 8 + 10 * (normal(*shape) > 2.3)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def task_of(*outputs, **judge):
    """Each output is the op that ends it, if any does after a dense layer, and its values."""
    net, tensors = Builder(), []
    x = net.input([1, 7])
    for ending, values in outputs:
        y = net.reshape(net.dense(x, values[0].size), values[0].shape)
        tensors.append(net.op(ending, [y]) if ending else y)
        tensors[-1].name = f"y{len(tensors) - 1}"
    results = list(zip(*(values.astype(np.float32) for _, values in outputs), strict=True))
    return read_task(net.model(*tensors).entries()[0], results, None, {}, judge), results


def loss(task, results, change):
    pairs = [(outputs, change(*(values.copy() for values in outputs))) for outputs in results]
    return max(m.result(np.array([m.compare(*pair) for pair in pairs])).loss for m in task.metrics)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


LANDMARKS = (
    100 + 30 * RANDOM.normal(size=63) + normal(1, 63) * 3 + normal(1, 1) ** 2 * np.arange(63) / 9
)


@pytest.mark.parametrize(
    ("ending", "values", "kinds"),
    [
        ("RELU", softmax(normal(1, 10)), ["classes"]),
        (None, peaked(1, 100), ["classes"]),
        (None, peaked(1, 40, 30), ["classes"]),
        (None, normal(1, 100), ["values", "classes"]),
        (None, LANDMARKS, ["values", "classes"]),
        (None, normal(1, 1) + 40, ["values"]),
        ("LOGISTIC", sigmoid(rare(1, 1)), ["scores"]),
        ("LOGISTIC", sigmoid(normal(1, 4) / 2), ["scores", "values"]),
        (None, rare(1, 300, 1), ["scores", "values"]),
        ("LOGISTIC", sigmoid(normal(1, 16, 16, 1) * 9), ["mask"]),
        ("RELU", softmax(peaked(1, 16, 16, 5)), ["mask"]),
        ("RELU", softmax(np.moveaxis(peaked(1, 16, 16, 5), -1, 2), 2), ["mask"]),
        ("TANH", unit(normal(1, 32)), ["embedding"]),
        ("RELU", np.maximum(normal(1, 128), 0), ["embedding"]),
    ],
)
def test_likely_kinds(ending, values, kinds):
    assert [metric.kind for metric in task_of((ending, values))[0].metrics] == kinds


def test_boxes_count_only_where_their_score_is_high():
    task, results = task_of((None, normal(1, 300, 16) * 5 - np.arange(16)), (None, rare(1, 300, 1)))
    assert task.metrics[0].kind == "detections"
    assert loss(task, results, lambda boxes, logits: [boxes * (logits > -3), logits]) < 0.001
    assert loss(task, results, lambda boxes, logits: [boxes * (logits < -3), logits]) > 0.2


def test_a_logit_matters_at_the_threshold_and_not_in_the_tail():
    task, results = task_of((None, rare(1, 300, 1) - 300 * (normal(1, 300, 1) > 2)))
    assert loss(task, results, lambda y: [np.maximum(y, -20)]) == pytest.approx(0, abs=1e-9)
    assert loss(task, results, lambda y: [np.minimum(y, 0)]) > 0.05


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_near_tie_is_one_at_any_scale(scale):
    logits = peaked(1, 10)
    logits[::4, 0, :2] = logits[::4].max(axis=-1) + np.array([1, 0.99])
    task, results = task_of((None, logits * scale), y0="classes")
    assert loss(task, results, lambda y: [y + 0.02 * scale * (np.arange(10) == 1)]) < 0.003
    assert loss(task, results, lambda y: [y[:, [0, 1, 2, 3, 4, 5, 9, 8, 7, 6]]]) > 0.05


def test_a_small_class_of_a_mask_is_not_hidden_by_the_background():
    classes = np.zeros((COUNT, 1, 20, 20), int)
    classes[..., :6, :], classes[..., 9:12, :3] = 1, 2
    task, results = task_of(("RELU", softmax(9.0 * np.eye(3)[classes])))
    assert loss(task, results, lambda y: [np.where(y[..., 2:] > 0.5, y[..., ::-1], y)]) > 0.1


def test_wide_channels_do_not_hide_the_rest():
    sizes = np.where(np.arange(48) < 2, 100, 1)
    task, results = task_of(("TANH", normal(1, 5, 48) * sizes))
    assert loss(task, results, lambda y: [y + normal(5, 48)[:1] * 0.3]) > 0.05


def test_tokens_give_kl_and_perplexity():
    expected, found, ids = peaked(6, 50)[:1], peaked(6, 50)[:1], RANDOM.integers(50, size=(1, 6))
    figure = Tokens().result(np.array([Tokens().compare([expected], [found], ids)]))
    p, q = softmax(expected[0]), softmax(found[0])
    assert figure.details["kl"] == pytest.approx((p * np.log(p / q)).sum(-1).mean())
    perplexity = np.exp(-np.log(q[np.arange(5), ids[0, 1:]]).mean())
    assert figure.details["perplexity"] == pytest.approx(perplexity)


def test_a_language_model_is_told_by_its_table(tmp_path):
    net = Builder()
    rows = net.op("GATHER", [net.weights(90, 16), net.input([1, 6], dtype="int32")], opts=Gather())
    data = {"x": RANDOM.integers(90, size=(12, 1, 6), dtype=np.int32)}
    [output] = convert(
        tmp_path, net.model(net.dense(rows, 90)), data, scheme="dynamic"
    ).report.outputs
    assert output.kind == "tokens"
    assert output.judgements[0].details.keys() == {"kl", "perplexity", "float_perplexity"}


@pytest.mark.parametrize("metric", [Classes(kind="classes"), Scores(kind="scores", link="sigmoid")])
def test_the_interval_holds_the_true_loss_about_nine_times_in_ten(metric):
    random = np.random.default_rng(1)
    expected = random.normal(0, 2, (3000, 1, 4))
    found = expected + random.normal(0, 0.3, expected.shape)
    tallies = np.array([metric.compare([e], [f]) for e, f in zip(expected, found, strict=True)])
    truth = metric.result(tallies).loss
    draws = [metric.result(tallies[random.integers(3000, size=64)]) for _ in range(100)]
    assert 0.75 < np.mean([figure.low <= truth <= figure.high for figure in draws]) < 1


def test_judge_corrects_the_guess_and_can_leave_an_output_out(tmp_path):
    net = Builder()
    x = net.input([1, 8])
    model = net.model(
        net.dense(x, 3, name="fine"), purposes.affine(net, net.dense(x, 1), 1.0, 900.0)
    )
    name, recipe = model.entries()[0].output_names[1], {"scheme": "w8a8", "io": "int8"}
    report = convert(tmp_path, model, **recipe).report
    assert (report.verdict, [o.degraded for o in report.outputs]) == ("degraded", [False, True])
    report = convert(tmp_path, model, **recipe, judge={"fine": "scores", name: "ignore"}).report
    assert (report.verdict, [o.kind for o in report.outputs]) == ("ok", ["scores", "ignore"])


@pytest.mark.parametrize(
    ("judge", "words"),
    [
        ({"logit": "classes"}, "The outputs are logits"),
        ({"logits": "class"}, "Did you mean 'classes'"),
        ({"logits": "ignore"}, "nothing would be checked"),
        ({"logits": "state"}, "no input of its shape"),
    ],
)
def test_a_judge_that_cannot_be_followed_is_refused(judge, words, tmp_path):
    with pytest.raises(InputError, match=words):
        convert(tmp_path, small_classifier(), judge=judge)


def test_a_frame_that_comes_out_as_it_went_in_is_not_state(tmp_path):
    net = Builder()
    near, far = net.input([1, 8], "near"), net.input([1, 8], "far")
    mixed = net.binary("ADD", net.dense(near, 8), net.dense(far, 8))
    model = net.model(net.dense(mixed, 8, name="clean"), net.dense(mixed, 1, name="level"))
    assert "closed_loop" not in convert(tmp_path, model).findings


def test_a_file_that_gives_no_numbers_is_degraded(tmp_path):
    for name, gain in (("source", 1.0), ("result", np.nan)):
        net = Builder()
        model = net.model(net.binary("MUL", net.dense(net.input([1, 8]), 4), net.constant(gain)))
        (tmp_path / f"{name}.tflite").write_bytes(serialize(model))
    np.savez(tmp_path / "data.npz", **normal_data(model))
    assert compare(tmp_path).verdict == "degraded"


def test_noise_shows_little_and_is_worth_no_bytes(tmp_path):
    net = Builder()
    x, weights = net.input([1, 64]), net.weights(16, 64)
    nearly = net.constant(weights.values + net.random.normal(0, 0.002, (16, 64)))
    twins = [net.op("TANH", [net.dense(x, 16, weights=one)]) for one in (weights, nearly)]
    net.ops[2].inputs[2] = net.ops[0].inputs[2]
    result = convert(tmp_path, net.model(net.binary("SUB", *twins)), calibrate=False)
    assert result.report.sqnr_db < 10
    assert (result.report.recipe.scheme, result.report.loss) == ("weight-only", None)
    assert "little_shown" in result.findings


def odd_outputs(net, x):
    y = net.dense(x, 6)
    yield "a scalar", [net.mean(y, [0, 1])]
    yield "an index", [net.op("ARG_MAX", [y, 1], (1,), IndexType(), "int32")]
    yield "flags", [net.op("GREATER", [y, net.constant(0.0)], dtype="bool")]
    yield "the input, and one output twice", [x, y, y]
    yield "zeros", [net.binary("MUL", y, net.constant(0.0))]
    yield "minus infinity", [net.op("LOG", [net.op("RELU", [y])])]
    yield (
        "a spectrum",
        [net.op("RFFT2D", [net.reshape(y, (1, 1, 6)), [1, 4]], (1, 1, 3), dtype="complex64")],
    )
    yield "nothing", [y, net.op("SLICE", [y, [0, 0], [1, 0]])]
    yield (
        "a stack",
        [net.op("PACK", [y, net.op("LOGISTIC", [y])], opts=Pack(values_count=2, axis=1))],
    )


@pytest.mark.parametrize("samples", [0, 1, 12])
@pytest.mark.parametrize("case", range(9))
def test_any_output_can_be_judged(case, samples, tmp_path):
    net = Builder()
    name, outputs = list(odd_outputs(net, net.input([1, 8])))[case]
    model = net.model(*outputs)
    prune(model.subgraphs[0])
    data = normal_data(model, max(samples, 1))
    report = convert(tmp_path, model, data, calibrate=samples > 0, effort="balanced").report
    assert report.verdict == "ok", name
    assert all(np.isfinite(j.loss_high) for output in report.outputs for j in output.judgements)
    assert all(output.judgements for output in report.outputs)


@pytest.mark.parametrize(("trained", "degraded"), [(False, True), (True, False)])
def test_noise_is_read_more_mildly_behind_trained_grids(trained, degraded):
    net, one = Builder(), np.ones(1)
    x, y = net.input([1, 50]), tensor_of("y", (1, 50))
    grid = TrainedGrid("y", "FAKE_QUANT", 8, False, one, 0 * one, -128 * one, 127 * one)
    net.ops.append(Op.marker(x, y, grid) if trained else Op("NEG", [x], [y]))
    results = [[values] for values in normal(1, 50)]
    task = noise_task(net.model(y).entries()[0], results, {})
    assert (loss(task, results, lambda y: [y * 0.6]) > MAX_LOSS) == degraded


def test_names_are_judged_as_answers():
    net = Builder()
    entry = net.model(net.input([1], dtype="string")).entries()[0]
    cat, dog = [np.array([b"cat"])], [np.array([b"dog"])]
    [metric] = read_task(entry, [cat, dog], None, {}, {}).metrics
    assert (metric.compare(cat, cat).agreed, metric.compare(cat, dog).agreed) == (1, 0)


def test_a_haze_of_low_scores_does_not_hide_changed_decisions():
    notes = np.where(normal(1, 40, 30) > 2.3, 0.55 + normal(1, 40, 30) / 20, 0.12)
    task, results = task_of(("LOGISTIC", notes))
    assert loss(task, results, lambda y: [np.where(y > 0.3, y - 0.04, y)]) > 0.05


def test_heads_of_unlike_sizes_follow_their_scores_together():
    net = Builder()
    heads = [net.dense(net.input([1, 100, 3], name), 4) for name in "ab"]
    model = net.model(purposes.joined(net, heads, axis=1), net.dense(net.input([1, 200, 3]), 1))
    boxes = normal(1, 200, 4) * np.repeat([100, 1], 100)[:, None]
    task = read_task(
        model.entries()[0], list(zip(boxes, rare(1, 200, 1), strict=True)), None, {}, {}
    )
    assert [(m.kind, m.part.name) for m in task.metrics if not m.part.place] == [
        ("detections", None)
    ]
