"""Whole jobs on models that the SQNR of whole tensors gets wrong."""

import numpy as np
import pytest

from quant.backends.litert.writer import serialize
from testkit import purposes
from testkit.builder import Builder
from testkit.jobs import compare, convert, normal_data, run

INTEGER_ENDS = {"scheme": "w8a8", "io": "int8"}


def outputs(content, data):
    return np.concatenate(list(run(content, data).values()))


def unexplained(result, data):
    """The share of the first output's variance that the file gets wrong."""
    expected, found = (outputs(content, data) for content in (result.source, result.content))
    return np.mean((expected - found) ** 2) / expected.var()


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_the_few_logits_over_zero_survive_a_long_tail(effort, tmp_path):
    result = convert(tmp_path, *purposes.anchor_logits(), effort=effort)
    peaks = outputs(result.content, purposes.anchor_logits(seed=1)[1]).reshape(-1, 576).max(axis=1)
    assert peaks.min() > 0.405
    assert (result.report.verdict, result.report.outputs[0].kind) == ("ok", "scores")


@pytest.mark.parametrize("recipe", [{"effort": "balanced"}, INTEGER_ENDS])
def test_a_wake_word_can_fire_though_no_sample_did(recipe, tmp_path):
    model, quiet, spoken = purposes.wake_word()
    result = convert(tmp_path, model, quiet, **recipe)
    assert outputs(result.content, spoken).min() > 0.7
    assert result.report.verdict == "ok"
    assert "no_positive_sample" in result.findings


@pytest.mark.parametrize("recipe", [{"effort": "balanced"}, {"scheme": "w8a8"}])
def test_an_output_with_a_large_offset_keeps_its_variation(recipe, tmp_path):
    model = purposes.regressor(offset=1013.0)
    result = convert(tmp_path, model, normal_data(model, 100), **recipe)
    assert unexplained(result, normal_data(model, 50, seed=1)) < 0.01
    constant = convert(tmp_path, model, normal_data(model, 100), **INTEGER_ENDS).report
    assert constant.verdict == "degraded"
    assert constant.sqnr_db > 50


def test_a_small_column_is_not_hidden_by_a_large_one(tmp_path):
    model = purposes.regressor(gains=[1000.0, 1.0, 800.0])
    report = convert(tmp_path, model, normal_data(model, 40), **INTEGER_ENDS).report
    assert (report.verdict, report.outputs[0].judgements[0].part) == ("degraded", "column 1")


def test_boxes_beside_scores_are_degraded_until_they_are_split(tmp_path):
    model = purposes.yolo()
    data = normal_data(model, 20)
    report = convert(tmp_path, model, data, **INTEGER_ENDS).report
    assert (report.verdict, report.outputs[0].kind) == ("degraded", "detections")
    assert next(filter(None, (f.recipe_change for f in report.findings))) == {"split_outputs": True}

    result = convert(tmp_path, model, data, **INTEGER_ENDS, split_outputs=True)
    ends = [(output.name, output.shape, output.type) for output in result.report.outputs]
    assert ends == [("rows_0", [1, 64, 4], "int8"), ("rows_1", [1, 64, 4], "int8")]
    assert result.report.verdict == compare(tmp_path).verdict == "ok"
    scores = run(result.source, data)["rows"].reshape(-1, 8)[:, 4:]
    np.testing.assert_allclose(run(result.content, data)["rows_1"], scores.ravel(), atol=0.06)


@pytest.mark.parametrize("ending", [purposes.sliced_and_divided, purposes.transposed_and_divided])
def test_a_division_after_the_join_moves_before_it(ending, tmp_path):
    model = purposes.yolo(ending)
    result = convert(tmp_path, model, normal_data(model, 20), **INTEGER_ENDS)
    assert result.report.verdict == "ok"
    assert result.sqnr_db() > 30


def test_rows_that_swap_places_widen_nothing(tmp_path):
    model = purposes.yolo(purposes.best_rows)
    result = convert(tmp_path, model, normal_data(model, 30), effort="balanced")
    assert result.sqnr_db() < 20
    assert (result.report.verdict, result.report.recipe.overrides) == ("ok", ())
    assert result.report.agreement > 0.98


def test_the_largest_of_many_coordinates_may_change(tmp_path):
    net = Builder()
    model = net.model(net.dense(net.input([1, 32]), 63, weights=net.weights(63, 32, spread=0.008)))
    net.ops[-1].inputs[2] = net.weights(63, spread=0.02)
    report = convert(tmp_path, model, normal_data(model, 200), scheme="w4a8").report
    assert report.agreement < 0.95
    assert report.verdict == "ok"


def test_a_lucky_tenth_does_not_hide_the_other_samples(tmp_path):
    net = Builder()
    x = net.input([1, 16])
    model = net.model(net.dense(net.op("LOG", [net.binary("MUL", x, x)]), 1))
    loud = np.random.default_rng(0).uniform(1, 2, (50, 1, 16)).astype(np.float32)
    loud[np.random.default_rng(0).permutation(50)[:10]] *= 0.01  # none of these is held out
    report = convert(tmp_path, model, {"x": loud}, scheme="w8a8").report
    assert report.verdict == "degraded"
    assert (report.checked_on.samples, report.checked_on.calibration_samples) == (5, 45)


@pytest.mark.parametrize("names", [("state", "state_out"), ("input_2", "Identity_1")])
def test_state_has_one_grid_and_holds_when_its_bytes_are_fed_back(names, tmp_path):
    model = purposes.stream(names)
    data = normal_data(model, 200)
    data[names[0]][:] = 0  # as people save it who have only the frames
    result = convert(tmp_path, model, data, **INTEGER_ENDS)
    fed, given = result.report.inputs[1], result.report.outputs[1]
    assert (fed.scale, fed.zero_point) == (given.scale, given.zero_point)
    assert [output.kind for output in result.report.outputs] == ["values", "state"]
    assert result.report.verdict == "ok"

    state = result.model.subgraphs[0].inputs[1]
    state.grid = state.grid.with_step(state.grid.step * 1.3)
    (tmp_path / "result.tflite").write_bytes(serialize(result.model))
    assert compare(tmp_path).verdict == "degraded"


def test_a_wake_word_that_never_fired_is_still_judged_where_it_would(tmp_path):
    model, quiet, _ = purposes.wake_word()
    quiet["x"] *= 0.5
    report = convert(tmp_path, model, quiet, scheme="w8a8", weights={"num_bits": 2}).report
    assert report.verdict == "degraded"
    assert max(report.outputs[0].worst_samples, default=0) < len(quiet["x"])
    assert report.checked_on.samples == round(len(quiet["x"]) / 10)


def test_a_third_of_few_positives_is_held_out(tmp_path):
    model, quiet, spoken = purposes.wake_word()
    data = {"x": np.concatenate([quiet["x"][:88], spoken["x"][:12]])}
    result = convert(tmp_path, model, data, scheme="w8a8", effort="balanced")
    held = np.random.default_rng(0).permutation(100)[90:]
    assert result.report.checked_on.samples == 10 + 4 - (held >= 88).sum()
    assert "no_positive_sample" not in result.findings


def test_a_filter_before_a_logarithm_keeps_its_sign(tmp_path):
    net = Builder()
    bands = np.maximum(1 - abs(np.arange(64) - np.arange(4, 64, 8)[:, None]) / 7.3, 0)
    power = net.dense(net.op("EXP", [net.input([1, 10, 64])]), 8, weights=net.constant(bands))
    net.ops[-1].inputs[2] = net.constant(np.full(8, 1e-3))
    model = net.model(net.dense(net.op("LOG", [power]), 1))
    data = {"x": normal_data(model, 40)["x"] * 3}
    result = convert(tmp_path, model, data, scheme="weight-only", effort="balanced")
    stored = next(t for t in result.model.tensors() if t.is_constant and t.shape == bands.shape)
    assert not stored.values[bands == 0].any()
    assert any("keep their sign" in finding.message for finding in result.report.findings)
