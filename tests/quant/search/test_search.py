import msgspec
import numpy as np
import pytest

from quant.api.errors import InputError
from quant.backends.litert.writer import serialize
from quant.ir.options import Concatenation
from testkit.builder import Builder, small_classifier
from testkit.jobs import convert, normal_data, run, sqnr_db
from testkit.networks import correlated_data, deep_dense_net, dominant_channel_net
from testkit.purposes import yolo


def search(folder, model, data, **recipe):
    return convert(folder, model, data, **{"effort": "balanced"} | recipe)


def cancelling_net():
    """Two huge values cancel after a sound first layer, which no scaling of channels can mend."""
    net = Builder()
    x = net.dense(
        net.dense(net.input([1, 8, 32]), 32, activation="RELU", name="first"), 32, name="signal"
    )
    huge = net.binary("MUL", net.op("TANH", [net.dense(x, 32)]), net.constant(300.0))
    difference = net.binary("SUB", net.binary("ADD", x, huge), huge)
    return net.model(net.dense(net.dense(difference, 32, activation="RELU"), 8, name="last"))


def test_auto_leaves_a_sound_model_in_8_bits(tmp_path):
    model = small_classifier()
    result = search(tmp_path, model, normal_data(model, 40))
    assert not result.float_ops
    assert (result.report.recipe.scheme, result.report.recipe.overrides) == ("w8a8", ())
    assert {trial.label for trial in result.report.trials} > {"w8a8", "w8a8, plain rounding"}


def test_auto_widens_only_the_layers_at_fault_and_its_recipe_reproduces_the_file(tmp_path):
    model = cancelling_net()
    data = normal_data(model, 40)
    assert search(tmp_path, model, data, scheme="w8a8").report.verdict == "degraded"
    result = search(tmp_path, model, data)
    schemes = {layer.name: layer.scheme for layer in result.report.layers}
    assert result.report.verdict == "ok"
    assert result.sqnr_db(normal_data(model, 20, seed=1)) > 18
    assert schemes["first"] == schemes["last"] == "w8a8"
    assert "widened" in result.findings
    recipe = msgspec.json.decode(msgspec.json.encode(result.report.recipe))
    assert convert(tmp_path, model, data, **recipe).content == result.content


def test_auto_at_effort_fast_goes_on_rather_than_ruin_a_model(tmp_path):
    model = cancelling_net()
    result = convert(tmp_path, model, normal_data(model, 40), effort="fast")
    assert (result.report.verdict, result.report.recipe.effort) == ("ok", "balanced")
    assert "effort_raised" in result.findings


def test_a_higher_goal_costs_more_bytes_and_each_holds_on_unseen_data(tmp_path):
    model = deep_dense_net()
    data, unseen = correlated_data(model), correlated_data(model, seed=1)
    sizes = []
    for decibels in (12, 30, 50):
        result = search(tmp_path, model, data, goal={"min_sqnr_db": decibels})
        assert result.report.verdict == "ok"
        assert result.sqnr_db(unseen) > decibels - 1
        assert sum(trial.chosen for trial in result.report.trials) == 1
        sizes.append(len(result.content))
    assert sizes[0] < sizes[1] < sizes[2]
    recipe = msgspec.json.decode(msgspec.json.encode(result.report.recipe))
    assert convert(tmp_path, model, data, **recipe).content == result.content


def test_a_size_goal_mixes_widths(tmp_path):
    model = deep_dense_net()
    data = correlated_data(model)
    small, large = (search(tmp_path, model, data, scheme=scheme) for scheme in ("w4a8", "w8a8"))
    limit = (len(small.content) + len(large.content)) // 2
    result = search(tmp_path, model, data, goal={"max_bytes": limit})
    assert result.report.verdict == "ok"
    assert len(result.content) <= limit
    assert result.sqnr_db() > small.sqnr_db()
    assert {"int4", "int8"} <= {t.dtype for t in result.model.tensors() if t.is_constant}


@pytest.mark.parametrize("goal", [{"max_bytes": 100}, {"min_sqnr_db": 150}])
def test_a_goal_out_of_reach_gives_the_nearest_file(tmp_path, goal):
    model = deep_dense_net()
    result = search(tmp_path, model, correlated_data(model), goal=goal)
    assert result.report.verdict == "goal_missed"
    if "max_bytes" in goal:
        assert len(result.content) < len(result.source) / 4
    else:
        assert result.sqnr_db() > 55


def test_a_users_override_outlasts_the_search(tmp_path):
    model = deep_dense_net()
    overrides = [{"match": r"dense\[1\]", "scheme": "float32"}]
    result = search(
        tmp_path, model, correlated_data(model), goal={"min_sqnr_db": 5}, overrides=overrides
    )
    assert [layer.scheme for layer in result.report.layers] == ["w4a8", "float32", "w4a8", "w4a8"]


def test_agreement_is_refused_where_no_output_names_a_class(tmp_path):
    model = deep_dense_net()
    with pytest.raises(InputError, match="min_sqnr_db"):
        search(tmp_path, model, correlated_data(model), goal={"min_agreement": 0.9})


def test_scores_joined_to_boxes_keep_their_resolution(tmp_path):
    net = Builder()
    x = net.input([1, 20, 16])
    boxes = net.binary("MUL", net.op("LOGISTIC", [net.dense(x, 4)]), net.constant(640.0))
    scores = net.op("LOGISTIC", [net.dense(x, 4)])
    model = net.model(net.op("CONCATENATION", [boxes, scores], (1, 20, 8), Concatenation(axis=2)))
    data = normal_data(model, 20)
    result = convert(tmp_path, model, data, scheme="w8a8")

    def scores_of(content):
        return {name: np.reshape(v, (-1, 8))[:, 4:] for name, v in run(content, data).items()}

    assert sqnr_db(scores_of(result.source), scores_of(result.content)) > 35
    assert not result.float_ops
    narrow = convert(tmp_path, model, data, scheme="w8a8", io="int8")
    assert narrow.findings["shared_scale"].severity == "warning"
    # Interleaved parts cannot be split, and the wider output must leave the input as it is.
    flat = net.model(net.reshape(model.subgraphs[0].outputs[0], (1, 160)))
    ends = {"input": "uint8", "output": "int8"}
    findings = convert(tmp_path, flat, data, scheme="w8a8", io=ends).report.findings
    joined = next(finding for finding in findings if "joins values" in finding.message)
    assert joined.recipe_change == {"io": {"input": "uint8", "output": "int16"}}


def test_auto_with_no_data_gives_up_dynamic_rather_than_ruin_a_model(tmp_path):
    model = dominant_channel_net()
    assert convert(tmp_path, model, calibrate=False, scheme="dynamic").report.verdict == "degraded"
    result = convert(tmp_path, model, calibrate=False)
    assert result.report.verdict == "ok"
    assert "weight-only" in {layer.scheme for layer in result.report.layers}
    assert result.sqnr_db() > 25


def test_a_degraded_file_that_misses_its_goal_says_both(tmp_path):
    model = cancelling_net()
    report = search(tmp_path, model, normal_data(model, 20), goal={"max_bytes": 100}).report
    assert (report.verdict, report.degraded) == ("goal_missed", True)
    assert report.findings[0].code == "degraded"


def test_agreement_is_a_goal_for_detections_too(tmp_path):
    model = yolo()
    report = search(tmp_path, model, normal_data(model, 20), goal={"min_agreement": 0.9}).report
    assert report.verdict == "ok"
    assert report.agreement > 0.9


def test_a_drop_in_accuracy_is_measured_on_the_labels(tmp_path):
    net = Builder()
    model = net.model(net.softmax(net.dense(net.dense(net.input([1, 64]), 64, "RELU"), 10)))
    data = normal_data(model, 200)
    with pytest.raises(InputError, match="no labels"):
        search(tmp_path, model, data, goal={"max_accuracy_drop": 0.1})
    data["labels"] = next(iter(run(serialize(model), data).values())).reshape(200, -1).argmax(1)
    loose, tight = (
        search(tmp_path, model, data, goal={"max_accuracy_drop": drop}) for drop in (0.3, 0.02)
    )
    assert loose.report.verdict == tight.report.verdict == "ok"
    assert len(loose.content) < len(tight.content)
    assert loose.report.outputs[0].accuracy < 0.98 <= tight.report.outputs[0].accuracy


def test_few_bits_are_raised_to_eight_before_any_becomes_float16(tmp_path):
    model = small_classifier()
    data = normal_data(model, 40)
    result = convert(tmp_path, model, data, effort="balanced", weights={"num_bits": 2})
    assert result.report.verdict == "ok"
    assert "float16" not in {layer.scheme for layer in result.report.layers}
