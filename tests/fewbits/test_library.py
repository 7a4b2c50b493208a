import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import fewbits
from fewbits.staging import Stage
from quant.importers.formats import identify
from testkit.builder import Builder, write_case

PUBLIC = """Client Comparison Dataset FewbitsError Finding InputError Job Model ModelSummary
QualityWarning Recipe Report Result Runnable compare inspect quantize"""


def test_the_public_names():
    assert dir(fewbits) == PUBLIC.split()
    for name in fewbits.__all__:
        assert getattr(fewbits, name).__name__ == name
        assert getattr(fewbits, name).__doc__
    assert not hasattr(fewbits, "quantise")
    assert Path(fewbits.__file__).with_name("py.typed").exists()


def test_every_form_of_input_gives_the_same_file(case):
    model, data = case
    samples = np.load(data)["x"]
    stages = []
    first = fewbits.quantize(
        model, data, effort="fast", output="out", progress=lambda stage, _: stages.append(stage)
    )
    assert first.report.verdict == "ok" and "calibrate" in stages
    assert Path("out").read_bytes() == first.model
    forms = [samples, {"x": samples}, iter(samples), lambda: ([sample] for sample in samples)]
    for form in forms:
        result = fewbits.quantize(model.read_bytes(), form, recipe={"effort": "max"}, effort="fast")
        assert result.model == first.model
    assert fewbits.inspect(first.model).quantized
    assert fewbits.compare(model, first.model, samples).sqnr_db > 20


def test_a_stream_of_samples_is_not_held_in_memory(tmp_path):
    net = Builder()
    model, _ = write_case(tmp_path, net.model(net.dense(net.input([1, 16384]), 2)), samples=1)
    quantize, random = fewbits.quantize, np.random.default_rng(0)
    tracemalloc.start()
    quantize(model, (random.random(16384, np.float32) for _ in range(640)), effort="fast")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 640 * 16384 * 4 / 4


def test_a_keras_model_with_a_layer_of_the_callers_own(capsys):
    import keras

    class Double(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(4), Double()])
    sample = np.random.default_rng(0).normal(size=(1, 8)).astype(np.float32)
    result = fewbits.quantize(model, scheme="weight-only", effort="fast")
    run = Interpreter(model_content=result.model).get_signature_runner("serving_default")
    [output] = run(**{result.report.inputs[0].name: sample}).values()
    np.testing.assert_allclose(output, model(sample), atol=0.05)
    assert capsys.readouterr().out == ""

    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(4)])
    model.quantize("int8")
    with Stage() as stage:
        assert identify(stage.model(model)) == "keras"


def test_the_callers_metric_steers_the_goal_with_real_values(case):
    samples = np.load(case[1])["x"][:, 0]
    expected, seen = fewbits.Runnable(case[0].read_bytes())(samples), []
    assert expected.shape == (64, 5)

    def closeness(model):
        seen.append(model.content)
        return -np.abs(model(x=samples) - expected).max()

    loose, tight = (
        fewbits.quantize(*case, metric=closeness, io="int16", goal={"max_accuracy_drop": drop})
        for drop in (1, 0.003)
    )
    assert len(loose.model) < len(tight.model) and tight.report.verdict == "ok"
    assert tight.model in seen
    assert tight.report.metric.quantized == closeness(fewbits.Runnable(tight.model))
    scores = fewbits.compare(case[0], loose.model, samples, metric=closeness).metric
    assert (scores.source, scores.quantized) == (0, closeness(fewbits.Runnable(loose.model)))
    assert -0.003 <= closeness(fewbits.Runnable(tight.model)) < 0


def test_answers_turn_into_json_and_show_names_as_text_in_a_notebook(tmp_path):
    net = Builder()
    case = write_case(tmp_path, net.model(net.dense(net.input([1, 4]), 3, name="<img src=x>")))
    result = fewbits.quantize(*case, effort="fast")
    for answer in (result.report, fewbits.inspect(result.model)):
        assert json.loads(answer.to_json()) == json.loads(json.dumps(answer.to_dict()))
        assert msgspec.json.decode(answer.to_json(), type=type(answer)) == answer
        assert "&lt;img src=x&gt;" in answer._repr_html_() and "<img" not in answer._repr_html_()
    assert result._repr_html_() == result.report._repr_html_()


def test_an_ignored_output_is_never_the_worst(case):
    result = fewbits.quantize(*case, effort="fast")
    [judged] = result.report.outputs
    result.report.outputs.append(msgspec.structs.replace(judged, kind="ignore", sqnr_db=-3.0))
    assert result.report.worst_sqnr_db == judged.sqnr_db
    assert f"SQNR {judged.sqnr_db:.1f} dB" in repr(result)
    assert f"{judged.sqnr_db:.1f} dB at worst" in result._repr_html_()


def test_an_error_in_the_metric_is_the_callers_own(case):
    with pytest.raises(ZeroDivisionError):
        fewbits.quantize(*case, metric=lambda model: 1 / 0, goal={"max_accuracy_drop": 0.1})


def test_a_result_that_is_not_ok_warns_at_the_callers_line(case):
    with pytest.warns(fewbits.QualityWarning) as caught:
        fewbits.quantize(*case, effort="fast", goal={"max_bytes": 10})
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": 7}, "The model is a int"),
        ({"model": b"not a model"}, "not a model"),
        ({"data": np.zeros((4, 5), np.float32)}, "12"),
        ({"output": "data.npz"}, "also an input"),
        ({"threads": -1}, "at least 1"),
        ({"threads": 1.5}, "whole number"),
        ({"metric": 0.9}, "must be a function"),
        ({"metric": lambda model: float("nan"), "goal": {"max_accuracy_drop": 1}}, "returned nan"),
        ({"eval_data": iter(())}, "In the evaluation data"),
        ({"sheme": "w8a8"}, "Did you mean 'scheme'"),
        ({"goal": {1, object()}}, "JSON values only"),
    ],
)
def test_bad_input_is_an_input_error(case, arguments, message):
    with pytest.raises(fewbits.InputError, match=message):
        fewbits.quantize(**{"model": "model.tflite", "data": "data.npz"} | arguments)


SCRIPT = """
import multiprocessing
import sys
import numpy as np
{before}
import fewbits

samples = np.load("data.npz")["x"]
assert fewbits.quantize("model.tflite", iter(samples), effort="fast").report.verdict == "ok"
try:
    fewbits.quantize("model.tflite", weights={{"bits": 4}})
except fewbits.InputError as error:
    assert "num_bits" in str(error)
with fewbits.Client(sys.argv[1]) as client:
    client.quantize("model.tflite", samples, effort="fast")
    assert isinstance(next(client.jobs()), fewbits.Job)
def work(bits):
    return fewbits.quantize("model.tflite", samples, effort="fast", weights={{"num_bits": bits}})

with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(work, [7]).get(60).report.recipe.weights.num_bits == 7
    try:
        pool.apply_async(work, [9]).get(60)
    except fewbits.InputError as error:
        assert error.field == "weights.num_bits"
{after}
print("done")
"""
THEIRS = "import quant.report, service.schemas; assert quant.report.MINE and service.schemas.MINE"


@pytest.mark.parametrize(
    ("script", "neighbours", "before", "after"),
    [
        ("quant.py", ["service.py"], "", "import service; assert service.MINE"),
        ("main.py", ["quant/report.py", "service/schemas.py"], THEIRS, THEIRS),
    ],
    ids=["modules", "packages"],
)
def test_a_program_keeps_its_own_quant_and_service(
    case, service, script, neighbours, before, after
):
    for path in map(Path, neighbours):
        path.parent.mkdir(exist_ok=True)
        (path.parent / "__init__.py").touch()
        path.write_text("MINE = True")
    Path(script).write_text(SCRIPT.format(before=before, after=after))
    done = subprocess.run([sys.executable, script, service.url], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("done\n", "")
