"""The target litert-gpu, on the real delegate where Chromium's software Vulkan driver is there."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from quant.api.errors import InputError
from quant.api.report import TargetFit
from quant.check import gpu_run
from testkit.builder import small_classifier
from testkit.device_zoo import build, samples
from testkit.jobs import convert

SWIFTSHADER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")
# The delegate refuses these as they are, or gets them wrong.
RESPELLED = (
    "CONV_2D grouped",
    "TRANSPOSE_CONV stride 3",
    "BATCH_MATMUL adjoint",
    "SQUEEZE",
    "EMBEDDING_LOOKUP",
    "SIN",
)


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(SWIFTSHADER))
    if not gpu_run.has_gpu():
        pytest.skip("needs the packages chromium and libvulkan1")


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("scheme", ["w8a8", "dynamic"])
def test_a_file_is_measured_on_the_delegate(tmp_path, scheme):
    model = build(*RESPELLED)
    fit = convert(tmp_path, model, samples(model), scheme=scheme, target="litert-gpu").report.target
    assert fit.accepted
    assert fit.tool
    assert fit.estimates["sqnr_db"] > 30


def test_with_no_gpu_the_table_decides(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_run, "has_gpu", lambda: False)
    result = convert(tmp_path, small_classifier(), scheme="w4a8", target="litert-gpu")
    assert result.report.target.accepted
    assert "target_unconfirmed" in result.findings
    assert {op.input(1).dtype for op in result.ops("CONV_2D")} == {"int8"}
    with pytest.raises(InputError, match="cannot run the scheme w8a16"):
        convert(tmp_path, small_classifier(), scheme="w8a16", target="litert-gpu")
    with pytest.raises(InputError, match="4 axes at most"):
        convert(tmp_path, build("ADD rank 5"), target="litert-gpu")


@pytest.mark.parametrize(
    ("on_cpu", "on_gpu", "missed"), [(0.001, 0.02, True), (0.02, 0.025, False), (0.02, 0.5, True)]
)
def test_a_loss_on_the_cpu_excuses_no_larger_one_on_the_delegate(on_cpu, on_gpu, missed):
    def measure(path, model, calls, on=None):
        loss = on_gpu if on else on_cpu
        return SimpleNamespace(sqnr_db=10.0, loss=loss, degraded=loss > 0.015, sample_count=2)

    fit, reference = TargetFit(target="litert-gpu", accepted=True), SimpleNamespace(measure=measure)
    assert bool(gpu_run.judge_outputs(fit, None, small_classifier(), {}, reference)) == missed
