import numpy as np

from quant.importers.example import write_example
from tests.quant.importers.sources import float_ops, imported, quantize, run


def test_both_example_models_have_learnt_and_quantize_well(tmp_path):
    aware, plain, data, evaluation = write_example(tmp_path / "example")
    samples = np.load(evaluation)
    for path, calibration in ((aware, None), (plain, np.load(data)["x"])):
        source = imported(path, input_shapes={"x": samples["x"].shape} if path == aware else {})
        assert (run(source, samples["x"])[0].argmax(axis=1) == samples["labels"]).mean() > 0.95
        report, output = quantize(path, calibration)
        assert (report.verdict, float_ops(output)) == ("ok", [])
        assert bool(report.fake_quants) == (path == aware)
