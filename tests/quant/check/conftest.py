import pytest


@pytest.fixture
def tool(target):
    """Imports the target's tool here, which spares each forked run the wait."""
    if target == "tflite-micro":
        pytest.importorskip("tflite_micro", reason="needs the extra tflite-micro")
    else:
        pytest.importorskip("ethosu.vela.vela", reason="needs the extra ethos-u-vela")
