import numpy as np
import pytest

from quant.api.errors import InputError
from quant.api.requests import Compare, InspectModel
from quant.engine import handle
from quant.importers.onnx import folding
from testkit.jobs import run, sqnr_db
from testkit.onnx_models import Net, expected, imported, kinds, quantize


def segmenter(folder, *shape):
    net = Net()
    x = net.Relu(net.conv(net.input(*shape or (1, 3, 8, 12), name="image"), 3, 8))
    x = net.BatchNormalization(x, *(1 + net.normal(8, scale=0.1) for _ in range(4)))
    return net, net.save(folder, net.conv(x, 8, 2), net.ReduceMean(x, [2, 3], keepdims=0))


def ends(ports):
    return [(port.name, port.shape) for port in ports]


def ask(request):
    return handle(request, lambda stage, fraction: None)


def test_a_conv_net_becomes_integer_with_the_sources_ends(tmp_path):
    net, path = segmenter(tmp_path)
    data = net.samples()
    result = quantize(path, data, scheme="w8a8")
    names = [value.name for value in net.graph.output]
    assert ends(result.report.inputs) == [("image", [1, 3, 8, 12])]
    assert ends(result.report.outputs) == list(zip(names, ([1, 2, 8, 12], [1, 8]), strict=True))
    assert not result.float_ops and len(result.ops("TRANSPOSE")) == 2
    rows = zip(*(expected(path, {"image": image}) for image in data["image"]), strict=True)
    wanted = dict(zip(names, map(np.ravel, rows), strict=True))
    assert sqnr_db(wanted, run(result.content, data)) > 25


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (0, 1, 3, 4, 2)], ids=["first", "last"])
def test_layout_leaves_no_transposes_and_takes_data_either_way(tmp_path, order):
    net, path = segmenter(tmp_path, "batch", 3, "height", "width")
    data = {"image": net.normal(9, 1, 3, 8, 12).transpose(order)}
    result = quantize(path, data, scheme="w8a8", layout="channels-last")
    assert ends(result.report.inputs) == [("image", [1, 8, 12, 3])]
    assert [port.shape for port in result.report.outputs] == [[1, 8, 12, 2], [1, 8]]
    assert not result.ops("TRANSPOSE") and result.report.sqnr_db > 25
    files = {"quantized": str(tmp_path / "result.tflite"), "data": str(tmp_path / "data.npz")}
    assert ask(Compare(model=str(path), **files)).sqnr_db == pytest.approx(result.report.sqnr_db)


def test_a_fault_in_the_import_shows_in_the_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(folding._Layer, "finish", lambda layer: None)
    net = Net()
    path = net.save(tmp_path, net.Mul(net.conv(net.input(1, 3, 8, 8), 3, 4), -1.0))
    assert quantize(path, net.samples(), scheme="w8a8").report.verdict == "degraded"


def test_open_sizes_come_from_the_recipe_or_the_data(tmp_path):
    net, path = segmenter(tmp_path, "batch", 3, "height", "width")
    with pytest.raises(InputError, match=r"input_shapes.*'image'.*\[1, 3, -1, -1\]"):
        quantize(path)
    with pytest.raises(InputError, match=r"cannot be \[1, 4, 6, 6\]"):
        quantize(path, input_shapes={"image": [1, 4, 6, 6]})
    sized = imported(path, input_shapes={"image": [2, 3, 6, 5]}).model
    assert sized.subgraphs[0].outputs[0].shape == (2, 2, 6, 5)
    report = quantize(path, {"image": net.normal(9, 3, 7, 9)}).report
    assert report.inputs[0].shape == [1, 3, 7, 9]
    with pytest.raises(InputError, match="several sizes"):
        quantize(path, {f"image/{size}": net.normal(3, size, 9) for size in (5, 6, 7)})


def test_an_open_first_axis_that_counts_steps_is_no_batch(tmp_path):
    net = Net()
    x = net.input("steps", 1, 3)
    path = net.save(tmp_path, net.GRU(x, net.normal(1, 12, 3), net.normal(1, 12, 4), hidden_size=4))
    result = quantize(path, {"x": net.normal(9, 5, 1, 3)}, scheme="w8a8")
    assert result.report.outputs[0].shape == [5, 1, 1, 4]
    assert not result.float_ops and result.report.sqnr_db > 20


def test_all_unsupported_ops_are_named_at_once_and_can_be_cut_off(tmp_path):
    net = Net()
    scores = net.conv(net.input(1, 3, 4, 4), 3, 4)
    found = net.NonZero(net.Det(scores))
    path = net.save(tmp_path, net.Unique(found), net.Det(scores))
    with pytest.raises(InputError, match=r"Det \(at .* and 1 more\); NonZero.*; Unique.*`outputs`"):
        imported(path)
    summary = ask(InspectModel(model=str(path)))
    assert summary.ops["Det"] == 2 and summary.findings[0].code == "unsupported_model"
    result = quantize(path, net.samples(), outputs=[scores], scheme="w8a8")
    assert ends(result.report.outputs) == [(scores, [1, 4, 4, 4])] and result.report.sqnr_db > 25
    with pytest.raises(InputError, match=f"Did you mean '{scores}'"):
        imported(path, outputs=[scores + "x"])


def test_inputs_cuts_off_what_comes_before(tmp_path):
    net = Net()
    middle = net.Acosh(net.input(1, 3, 4, 4))
    source = imported(net.save(tmp_path, net.Relu(middle)), inputs=[middle])
    assert kinds(source.model) == ["RELU"]
    assert source.original([-np.ones((1, 3, 4, 4), np.float32)])[0].max() == 0


def test_inspect_shows_the_file_as_it_declares_itself(tmp_path):
    _, path = segmenter(tmp_path, "batch", 3, "height", "width")
    summary = ask(InspectModel(model=str(path)))
    assert (summary.format, summary.ops["Conv"], summary.parameters) == ("onnx", 2, 402)
    assert summary.inputs[0].shape == [-1, 3, -1, -1]
    assert [finding.code for finding in summary.findings] == ["open_sizes"]
