import pytest

from quant.api.errors import InputError
from quant.api.requests import InspectModel
from quant.engine import handle
from testkit.builder import Builder
from testkit.jobs import convert


@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize(
    ("name", "words"), [("FlexErf", "TensorFlow's own Erf"), ("my.Op", "my.Op is a custom op")]
)
def test_an_op_with_no_kernel_is_named(tmp_path, name, words, calibrate):
    net = Builder()
    output = net.op("CUSTOM", [net.dense(net.input([1, 4]), 3)], (1, 3))
    net.ops[-1].custom_code = name
    with pytest.raises(InputError, match=words) as caught:
        convert(tmp_path, net.model(output), calibrate=calibrate)
    assert "data" not in str(caught.value) and "http" not in str(caught.value)
    fit = handle(InspectModel(model=str(tmp_path / "source.tflite"), target="litert"), print).target
    assert not fit.accepted and [refusal.op for refusal in fit.refusals] == [name]
