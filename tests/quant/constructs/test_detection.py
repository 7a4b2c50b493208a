import numpy as np
import pytest
from flatbuffers import flexbuffers

from quant.backends.litert.writer import serialize
from quant.ir.graph import Op, Tensor
from quant.ops.control import DETECTOR
from testkit.builder import Builder
from testkit.jobs import compare, convert, normal_data, run, sqnr_db

NAMES = ("boxes", "classes", "scores", "count")


def detector(regular=False, threshold=0.3, damage=None):
    """An SSD with three classes. `damage` names a head that gets other weights."""
    net = Builder()
    features = net.conv(net.input([1, 16, 16, 3]), 16, stride=2, activation="RELU6")
    heads = {}
    for head, width in (("boxes", 4), ("scores", 4)):
        heads[head] = net.reshape(net.conv(features, width), (1, 64, width))
        weights = net.ops[-2].input(1)
        if damage == head:
            weights.values[:] = np.roll(weights.values, 1, axis=0) * (4 if head == "boxes" else 1)
    centres = (np.mgrid[:8, :8].reshape(2, -1).T + 0.5) / 8
    anchors = net.constant(np.hstack([centres, np.full((64, 2), 0.2)]))
    settings = {"max_detections": 10, "max_classes_per_detection": 1, "detections_per_class": 10}
    settings |= {"use_regular_nms": regular, "nms_score_threshold": threshold, "num_classes": 3}
    settings |= {"nms_iou_threshold": 0.6, "y_scale": 10.0, "x_scale": 10.0}
    settings |= {"h_scale": 5.0, "w_scale": 5.0}
    inputs = [heads["boxes"], net.op("LOGISTIC", [heads["scores"]]), anchors]
    outputs = [Tensor(name, ()) for name in NAMES]
    net.ops.append(
        Op("CUSTOM", inputs, outputs, None, DETECTOR, bytes(flexbuffers.Dumps(settings)))
    )
    return net.model(*outputs)


@pytest.mark.parametrize("io", ["float32", "uint8"])
@pytest.mark.parametrize(("regular", "threshold"), [(False, 0.3), (True, 0.3), (False, 0.87)])
def test_the_backbone_is_integer_and_the_detections_agree(regular, threshold, io, tmp_path):
    model = detector(regular, threshold)
    result = convert(tmp_path, model, normal_data(model, 100), scheme="w8a8", io=io)
    assert result.float_ops == {DETECTOR}
    assert result.ops(DETECTOR)[0].custom_options == model.subgraphs[0].ops[-1].custom_options
    assert [output.type for output in result.report.outputs] == ["float32"] * 4
    assert result.report.verdict == "ok"
    assert result.report.agreement > 0.9
    assert result.report.outputs[0].sqnr_db > 40


def test_reordered_detections_would_fail_a_plain_comparison(tmp_path):
    result = convert(tmp_path, detector(), scheme="w8a8")
    expected, found = (run(content, result.data) for content in (result.source, result.content))
    assert sqnr_db(expected, found) < 15
    assert result.report.verdict == "ok"


@pytest.mark.parametrize("damage", [None, "boxes", "scores"])
def test_a_bad_detector_is_not_hidden(damage, tmp_path):
    (tmp_path / "source.tflite").write_bytes(serialize(detector()))
    (tmp_path / "result.tflite").write_bytes(serialize(detector(damage=damage)))
    np.savez(tmp_path / "data.npz", **normal_data(detector()))
    assert compare(tmp_path).verdict == ("degraded" if damage else "ok")
