import numpy as np
from onnxruntime import InferenceSession

from quant.importers.example import write_example
from tests.quant.importers.sources import float_ops, imported, quantize, run


def test_the_example_models_have_learnt_and_quantize_well(tmp_path):
    aware, plain, exported, data, evaluation = write_example(tmp_path / "example")
    samples = np.load(evaluation)
    [logits] = InferenceSession(exported).run(None, {"x": samples["x"].transpose(0, 3, 1, 2)})
    assert (logits.argmax(axis=1) == samples["labels"]).mean() > 0.95
    for path, calibration in ((aware, None), (plain, np.load(data)["x"])):
        source = imported(path, input_shapes={"x": samples["x"].shape} if path == aware else {})
        assert (run(source, samples["x"])[0].argmax(axis=1) == samples["labels"]).mean() > 0.95
        report, output = quantize(path, calibration)
        assert (report.verdict, float_ops(output)) == ("ok", [])
        assert bool(report.fake_quants) == (path == aware)
