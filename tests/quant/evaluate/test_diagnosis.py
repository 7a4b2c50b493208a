import numpy as np
import pytest

from quant.api.errors import InputError
from quant.api.recipe import changed
from quant.api.requests import Compare, Quantize
from quant.backends.litert.writer import serialize
from quant.engine import handle
from testkit.builder import Builder, small_classifier, write_case
from testkit.jobs import convert, normal_data
from testkit.networks import correlated_data, deep_dense_net, dominant_channel_net


def compare(folder, quantized="result.tflite"):
    paths = (str(folder / name) for name in ("source.tflite", quantized, "data.npz"))
    request = Compare(**dict(zip(("model", "quantized", "data"), paths, strict=True)))
    return handle(request, lambda *_: None)


def test_the_one_coarse_layer_ranks_first(tmp_path):
    model = deep_dense_net()
    overrides = [{"match": r"dense\[2\]", "scheme": "w8a8", "num_bits": 2}]
    result = convert(
        tmp_path,
        model,
        correlated_data(model),
        scheme="w8a8",
        effort="balanced",
        overrides=overrides,
    )
    layers = result.report.layers
    assert max(layers, key=lambda layer: layer.error_share).name == "dense[2]"
    assert sum(layer.error_share for layer in layers) == pytest.approx(1, abs=1e-3)
    (remedy,) = result.findings["weight_rounding"].recipe_change["overrides"]
    mended = convert(
        tmp_path,
        model,
        result.data,
        scheme="w8a8",
        effort="balanced",
        overrides=[*overrides, remedy],
    )
    assert mended.sqnr_db() > result.sqnr_db() + 6


def test_compare_names_the_dominant_channel_in_a_plain_file(tmp_path):
    model = dominant_channel_net()
    result = convert(
        tmp_path, model, normal_data(model, 20), scheme="w8a8", activations={"method": "min-max"}
    )
    compared = compare(tmp_path)
    assert compared.verdict == "degraded"
    assert compared.sqnr_db == pytest.approx(result.sqnr_db(), abs=0.3)
    assert max(compared.layers, key=lambda layer: layer.error_share).name == "activated"
    assert any(f.code == "dominant_channel" and "channel 3" in f.message for f in compared.findings)


def test_compare_names_clipping_when_calibration_was_too_narrow(tmp_path):
    model = dominant_channel_net(ratio=1)
    data = normal_data(model, 20)
    convert(tmp_path, model, {"x": data["x"] / 8}, scheme="w8a8", effort="fast")
    np.savez(tmp_path / "data.npz", **data)
    assert "clipping" in {finding.code for finding in compare(tmp_path).findings}


def test_compare_refuses_a_different_model(tmp_path):
    convert(tmp_path, small_classifier(), scheme="w8a8")
    (tmp_path / "other.tflite").write_bytes(serialize(deep_dense_net()))
    with pytest.raises(InputError, match="same model"):
        compare(tmp_path, "other.tflite")


@pytest.mark.parametrize(("gain", "noticed"), [(1, False), (3, True)])
def test_evaluation_data_beyond_the_calibrated_ranges_is_noticed(tmp_path, gain, noticed):
    model, data = write_case(tmp_path)
    np.savez(tmp_path / "eval.npz", x=gain * normal_data(small_classifier(), 20, seed=5)["x"])
    paths = {
        "model": model,
        "data": data,
        "eval_data": tmp_path / "eval.npz",
        "output": tmp_path / "out",
    }
    report = handle(Quantize(**{key: str(path) for key, path in paths.items()}), lambda *_: None)
    assert ("eval_out_of_range" in {finding.code for finding in report.findings}) == noticed
    assert (report.checked_on.source, report.checked_on.samples) == ("eval_data", 20)


def test_the_remedy_for_an_activation_removes_its_rounding(tmp_path):
    model = dominant_channel_net()
    recipe = {"scheme": "w8a8", "effort": "balanced", "activations": {"method": "min-max"}}
    result = convert(tmp_path, model, normal_data(model, 20), **recipe)
    change = result.findings["dominant_channel"].recipe_change
    assert (
        convert(tmp_path, model, result.data, **changed(recipe, change)).sqnr_db()
        > result.sqnr_db() + 15
    )


def test_a_wide_softmax_is_blamed_on_its_fixed_step(tmp_path):
    net = Builder()
    model = net.model(net.dense(net.softmax(net.input([1, 4, 200])), 8))
    result = convert(tmp_path, model, normal_data(model, 20), scheme="w8a8", effort="balanced")
    assert "1/256" in result.findings["fixed_scale"].message
