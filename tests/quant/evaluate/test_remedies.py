import re

import numpy as np
import pytest

from quant.api.names import short_names
from quant.api.recipe import changed
from quant.ir.options import Concatenation
from testkit.builder import Builder
from testkit.jobs import compare, convert, normal_data
from testkit.networks import correlated_data, deep_dense_net, dominant_channel_net


def remedied(folder, model, data, **recipe):
    """The degraded result, and the one that its first remedy gives."""
    before = convert(folder, model, data, **recipe)
    assert before.report.degraded
    first = before.report.findings[0]
    assert first.code == "degraded"
    return before, convert(folder, model, data, **changed(recipe, first.recipe_change))


def raw_features():
    mean, deviation = np.float32([[1013, 290, 0.5, 0.01, 45000], [8, 6, 0.3, 0.006, 15000]])
    net = Builder()
    centred = net.binary("SUB", net.input([1, 5]), net.constant(mean))
    scaled = net.binary("MUL", centred, net.constant(1 / deviation))
    model = net.model(net.dense(net.dense(scaled, 16, "RELU"), 1))
    return model, {"x": normal_data(model, 100)["x"] * deviation + mean}


@pytest.mark.parametrize(
    "recipe",
    [
        {"scheme": "w8a8", "weights": {"num_bits": 3}},
        {"scheme": "w8a8", "activations": {"num_bits": 4}},
        {"scheme": "weight-only", "weights": {"num_bits": 2}},
        {
            "scheme": "auto",
            "overrides": [{"match": r"dense\[2\]", "scheme": "w8a8", "num_bits": 2}],
        },
    ],
)
@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_the_first_remedy_mends_a_degraded_file(tmp_path, recipe, effort):
    model = deep_dense_net(width=32)
    _, after = remedied(tmp_path, model, normal_data(model, 60), effort=effort, **recipe)
    assert after.report.verdict == "ok"


def test_a_size_goal_that_ruins_the_task_is_named(tmp_path):
    model = deep_dense_net(width=32)
    before, after = remedied(tmp_path, model, normal_data(model, 60), goal={"max_bytes": 100})
    assert "max_bytes" in before.report.findings[0].remedy
    assert after.report.verdict == "ok"


def test_the_layer_at_fault_is_named_and_mended_at_effort_fast(tmp_path):
    model = deep_dense_net()
    overrides = [{"match": r"dense\[2\]", "scheme": "weight-only", "num_bits": 2}]
    recipe = {"scheme": "weight-only", "overrides": overrides}
    before, _ = remedied(tmp_path, model, correlated_data(model), **recipe)
    failure, cause = before.report.findings[:2]
    assert (cause.code, "at dense[2]:" in cause.message) == ("weight_rounding", True)
    assert [row["match"] for row in failure.recipe_change["overrides"]] == [r"dense\[2\]"]


def test_features_of_unlike_sizes_are_blamed_on_the_input_and_mended(tmp_path):
    before, after = remedied(tmp_path, *raw_features(), target="tflite-micro", effort="balanced")
    cause = before.report.findings[1]
    assert (cause.code, cause.tensor) == ("dominant_channel", "x")
    assert "each feature" in cause.remedy
    assert after.report.verdict == "ok"


def test_the_remedy_for_boxes_beside_scores_keeps_integer_ends(tmp_path):
    net = Builder()
    x = net.input([1, 16, 8])
    boxes, scores = (net.op("LOGISTIC", [net.dense(x, 4)]) for _ in range(2))
    pixels = net.binary("MUL", boxes, net.constant([640]))
    model = net.model(net.op("CONCATENATION", [pixels, scores], opts=Concatenation(axis=2)))
    recipe = {"scheme": "w8a8", "io": "int8", "effort": "balanced"}
    before, after = remedied(tmp_path, model, normal_data(model, 60), **recipe)
    assert before.report.findings[1].code == "shared_scale"
    assert after.report.verdict == "ok"
    assert all(port.type == "int8" for port in after.report.inputs + after.report.outputs)


def test_the_floor_of_a_log_softmax_is_named_and_lifted(tmp_path):
    net = Builder()
    logits = net.dense(net.input([1, 16]), 10, weights=net.weights(10, 16, spread=10))
    model = net.model(net.op("LOG_SOFTMAX", [logits]))
    recipe, data = {"scheme": "w8a8", "io": "int8"}, normal_data(model, 60)
    before = convert(tmp_path, model, data, **recipe)
    first = next(finding for finding in before.report.findings if finding.code != "degraded")
    assert "floor at -15.94" in first.message
    compared = compare(tmp_path)
    assert any("floor at -15.94" in finding.message for finding in compared.findings)
    assert max(compared.layers, key=lambda layer: layer.error_share).op == "LOG_SOFTMAX"
    after = convert(tmp_path, model, data, **changed(recipe, first.recipe_change))
    assert after.sqnr_db() > before.sqnr_db() + 15


def test_one_boundless_estimate_does_not_hide_the_other_causes(tmp_path):
    net = Builder()
    x = net.input([1, 32])
    power = net.binary("ADD", net.binary("MUL", x, x), net.constant([1e-12]))
    model = net.model(net.dense(net.op("LOG", [power]), 32))
    data = {"x": normal_data(model, 60)["x"] ** 5}
    _, after = remedied(tmp_path, model, data, scheme="w8a8", weights={"num_bits": 2})
    assert after.report.verdict == "ok"


def test_clipping_is_not_claimed_of_samples_that_the_range_holds(tmp_path):
    model = dominant_channel_net(ratio=1)
    data = {"x": normal_data(model, 9)["x"] ** 3}
    result = convert(tmp_path, model, data, scheme="w8a8", activations={"method": "min-max"})
    codes = {finding.code for finding in compare(tmp_path).findings}
    assert result.report.verdict == "ok" and codes
    assert "clipping" not in codes


def test_a_file_that_keeps_its_task_gets_no_button(tmp_path):
    model = dominant_channel_net()
    result = convert(tmp_path, model, normal_data(model, 40), effort="balanced")
    assert result.report.verdict == "ok"
    assert not any(finding.recipe_change for finding in result.report.findings)
    assert "In 1 tensors" not in " ".join(finding.message for finding in result.report.findings)


def test_a_finding_quotes_the_share_that_the_table_has(tmp_path):
    model = deep_dense_net()
    report = convert(
        tmp_path, model, correlated_data(model), scheme="w4a8", effort="balanced"
    ).report
    quoted = re.findall(r"(\d+%) of the error arises at (\S+):", str(report.findings))
    shares = {layer.name: f"{layer.error_share:.0%}" for layer in report.layers}
    assert quoted
    assert all(shares[name] == share for share, name in quoted)


@pytest.mark.parametrize(
    ("recipe", "written"),
    [
        ({"scheme": "w8a8"}, "w8a8"),
        ({"scheme": "w8a8", "overrides": [{"match": ".*", "scheme": "dynamic"}]}, "dynamic"),
        (
            {"scheme": "dynamic", "weights": {"num_bits": 4, "block_size": 32}},
            "dynamic with 4-bit weights in blocks of 32",
        ),
        (
            {"scheme": "w8a8", "overrides": [{"match": r"dense\[2\]", "scheme": "float16"}]},
            "w8a8 in 3 layers, float16 in 1 layer",
        ),
    ],
)
def test_the_report_says_what_was_written(tmp_path, recipe, written):
    assert convert(tmp_path, deep_dense_net(), **recipe).report.written == written


def test_long_names_are_cut_to_the_part_that_differs():
    stem = "__main__.Net/models.vit.modeling_vit.ViTEncoder_encoder/models.vit.ViTLayer_"
    norm = f"{stem}2/torch.nn.modules.normalization.LayerNorm_ln_2"
    fused = "model/re_lu_31/Relu6;model/batch_normalization_46/FusedBatchNormV3"
    names = [f"{norm};5", f"{norm};6", f"{stem}3/torch.nn.modules.linear.Linear_fc1;", "logits"]
    assert list(short_names(names).values()) == ["2/ln_2;5", "2/ln_2;6", "3/fc1"]
    assert list(short_names([fused, f"{fused};more"]).values()) == ["Relu6", "Relu6 #2"]


def test_findings_use_short_names(tmp_path):
    net = Builder()
    stem = "package.models.modeling.VeryLongModelName_model/torch.nn.modules.linear.Linear_"
    first = net.dense(net.input([1, 32]), 32, name=f"{stem}up;")
    model = net.model(net.dense(first, 32, name=f"{stem}down;"))
    report = convert(tmp_path, model, scheme="w8a8", weights={"num_bits": 2}).report
    assert [layer.label for layer in report.layers] == ["up", "down"]
    causes = [finding for finding in report.findings if finding.code == "weight_rounding"]
    assert causes
    assert not any("torch" in finding.message + finding.remedy for finding in causes)
