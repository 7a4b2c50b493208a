import numpy as np
import pytest

from quant.analysis import store
from quant.analysis.statistics import Wanted, calibrate
from quant.api.recipe import Preprocess, Recipe
from quant.api.requests import Quantize
from quant.backends.litert.runtime import running
from quant.data import Samples
from quant.data.workload import Subset
from quant.engine import handle
from quant.search import quantizer
from testkit.builder import small_classifier, write_case
from testkit.flow import FlowBuilder, recurrent_layer
from testkit.jobs import convert, normal_data
from testkit.networks import random_conv_net


def measure(model, data):
    calls = {"serving_default": Subset(Samples(len(data), lambda index: [data[index]]))}
    return calibrate(model, calls, Wanted(histograms=True), 2, lambda _: None)


def test_extremes_from_the_graph_equal_those_of_the_values():
    model = random_conv_net(3)
    data = normal_data(model, 70)["x"]
    extremes = measure(model, data).extremes
    with running(model, 0, list(extremes)) as runner:
        traces = zip(*(runner.run([sample]) for sample in data), strict=True)
        for (tensor, seen), trace in zip(extremes.items(), traces, strict=True):
            values = np.reshape(trace, (70, -1, tensor.shape[-1]))
            np.testing.assert_allclose(seen.highs, np.sort(values.max(1), 0)[:-17:-1], 1e-4, 1e-5)
            np.testing.assert_allclose(seen.lows, np.sort(values.min(1), 0)[:16], 1e-4, 1e-5)


def test_saved_halves_merge_into_the_whole():
    model = small_classifier()
    data = normal_data(model, 50)["x"]
    halves = [
        store.decode(store.encode(measure(model, part), model), model)
        for part in (data[:20], data[20:])
    ]
    merged, whole = halves[0].merged(halves[1]), measure(model, data)
    for tensor, expected in whole.extremes.items():
        np.testing.assert_array_equal(merged.extremes[tensor].highs, expected.highs)
        assert merged.extremes[tensor].mean_low == pytest.approx(expected.mean_low, rel=1e-5)
        assert merged.histograms[tensor].counts.sum() == whole.histograms[tensor].counts.sum()


def quantize(folder, recipe, **fields):
    paths = {"model": "model.tflite", "data": "data.npz", "output": "out.tflite"}
    request = Quantize(
        recipe=recipe, **{k: str(folder / name) for k, name in paths.items()}, **fields
    )
    handle(request, lambda *_: None)
    return (folder / "out.tflite").read_bytes()


def test_a_second_job_reuses_statistics_unless_its_data_differs(tmp_path, monkeypatch):
    passes = []
    monkeypatch.setattr(quantizer, "calibrate", lambda *args: passes.append(1) or calibrate(*args))
    write_case(tmp_path)
    cache = {"cache_dir": str(tmp_path / "cache")}
    first = quantize(tmp_path, Recipe(), **cache)
    assert quantize(tmp_path, Recipe(), **cache) == first
    quantize(tmp_path, Recipe(scheme="w4a8"), **cache)
    assert len(passes) == 1
    quantize(tmp_path, Recipe(preprocess=Preprocess(scale=2)), **cache)
    write_case(tmp_path, small_classifier(), seed=1)
    quantize(tmp_path, Recipe(), **cache)
    assert len(passes) == 3


@pytest.mark.parametrize("effort", ["fast", "balanced", "max"])
def test_the_bytes_do_not_depend_on_the_thread_count(tmp_path, effort):
    write_case(tmp_path, random_conv_net(5), samples=24)
    assert len({quantize(tmp_path, Recipe(effort=effort), threads=count) for count in (1, 3)}) == 1


def test_a_job_that_measured_less_does_not_stand_in_for_one_that_needs_more(tmp_path):
    net = FlowBuilder()
    model = net.model(recurrent_layer(net, net.input([140, 1, 4]))[-1])
    same = {"cache": tmp_path / "cache", "effort": "balanced"}
    fresh = convert(tmp_path, model, scheme="w8a8", effort="balanced")
    convert(tmp_path, model, scheme="dynamic", **same)
    assert convert(tmp_path, model, scheme="w8a8", **same).content == fresh.content


def test_a_damaged_cache_is_measured_again(tmp_path):
    write_case(tmp_path)
    cache = tmp_path / "cache"
    first = quantize(tmp_path, Recipe(effort="fast"), cache_dir=str(cache))
    (file,) = cache.iterdir()
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9] + bytes(byte ^ 1 for byte in whole[-9:])):
        file.write_bytes(damaged)
        assert quantize(tmp_path, Recipe(effort="fast"), cache_dir=str(cache)) == first
        assert file.read_bytes() == whole
