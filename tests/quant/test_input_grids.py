import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from quant.api.errors import InputError
from testkit.builder import Builder, small_classifier
from testkit.jobs import convert

PIXELS = {
    "x": np.random.default_rng(0).uniform(0.1, 0.8, (24, 12, 12, 3)).astype(np.float32)[:, None]
}


def moved_first():
    net = Builder()
    return net.model(net.dense(net.reshape(net.input([1, 12, 12, 3]), [1, 432]), 5))


@pytest.mark.parametrize("model", [small_classifier, moved_first])
@pytest.mark.parametrize(
    ("io", "zero_point", "recipe", "conversions"),
    [
        ("int8", -128, {"scheme": "w8a8"}, 0),
        ("int8", -100, {"scheme": "w8a8", "effort": "balanced"}, 0),
        ("uint8", 3, {"scheme": "w8a8"}, 2),
        ("int8", -128, {"scheme": "w8a16"}, 2),
        ("int16", 0, {"scheme": "w8a16"}, 0),
    ],
)
def test_an_input_has_its_pinned_grid(tmp_path, model, io, zero_point, recipe, conversions):
    grids = {"x": {"scale": 1 / 255, "zero_point": zero_point}}
    result = convert(tmp_path, model(), PIXELS, io=io, input_grids=grids, **recipe)
    [port] = Interpreter(model_content=result.content).get_input_details()
    assert (port["dtype"], port["quantization"]) == (
        np.dtype(io),
        (np.float32(1 / 255), zero_point),
    )
    assert len(result.ops("QUANTIZE")) == conversions
    assert result.sqnr_db() > 30


@pytest.mark.parametrize(
    ("io", "grids", "message"),
    [
        ("auto", {"x": {"scale": 1}}, "Set io"),
        ("uint8", {"x": {"scale": 1, "zero_point": -1}}, "from 0 to 255"),
        ("int8", {"x": {"scale": 0}}, "scale"),
        ("int8", {"x": {"scale": 1, "zero": 0}}, "zero_point"),
        ("int8", {"image": {"scale": 1}}, "Those that do: x"),
    ],
)
def test_a_pin_that_cannot_hold_is_refused(tmp_path, io, grids, message):
    with pytest.raises(InputError, match=message):
        convert(tmp_path, small_classifier(), io=io, input_grids=grids)
