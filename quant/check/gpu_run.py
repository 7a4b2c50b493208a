"""Runs a file on the GPU delegate where this machine has one, and judges its outputs there."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from quant.api.report import Finding, Refusal, TargetFit
from quant.backends.litert.gpu_session import GpuRunner, GpuSession
from quant.backends.litert.runtime import scratch_file
from quant.data.workload import Calls
from quant.evaluate.measure import MAX_LOSS
from quant.evaluate.reference import Reference
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ops.roles import multiplications
from quant.system.isolate import ToolError, isolated

# A software driver is about a thousand times as slow as a phone's GPU.
_WORK, _MAX_SAMPLES, _MIN_SAMPLES = 2e9, 64, 2
_WORK_PER_SECOND, _SECONDS_PER_OP = 2e7, 1.0


@dataclass
class OnGpu:
    sqnr_db: float
    loss: float
    degraded: bool
    samples: int


def has_gpu() -> bool:
    source, result = Tensor("x", (1, 4)), Tensor("y", (1, 4))
    with scratch_file(
        Model([Subgraph([source], [result], [Op("TANH", [source], [result])])])
    ) as path:
        try:
            return isolated(lambda: bool(GpuSession(path)))[0]
        except ToolError:
            return False


def _work(model: Model) -> int:
    return 1 + sum(multiplications(op) + 30 * op.output.size for op in model.ops() if op.outputs)


def _seconds(model: Model, samples: int) -> float:
    return samples * _work(model) / _WORK_PER_SECOND + _SECONDS_PER_OP * len(list(model.ops()))


def load(path: Path, model: Model) -> None:
    """Raises ToolError unless the delegate takes every op."""
    isolated(lambda: bool(GpuSession(path)), _seconds(model, 0))


def refusals_in(error: ToolError, remedy: str) -> list[Refusal]:
    """The delegate logs a line for each type of op that it leaves out."""
    listed = error.log.partition("not supported by GPU delegate:\n")[2]
    lines = (line.partition(": ") for line in listed.splitlines())
    return [
        Refusal(
            op=label, tensor="", reason=f"the delegate refuses it ({reason[:200]})", remedy=remedy
        )
        for label, _, reason in lines
        if label.isupper() and " " not in label and label not in ("INFO", "WARNING", "ERROR")
    ]


def judge_outputs(
    fit: TargetFit, path: Path, model: Model, calls: Calls, reference: Reference
) -> list[Finding]:
    """The delegate rounds in its own way. Its figures go into `fit`."""
    count = int(min(max(_WORK // _work(model), _MIN_SAMPLES), _MAX_SAMPLES))
    calls = {key: samples.spread(count) for key, samples in calls.items()}
    on_cpu = reference.measure(path, model, calls)

    def summary() -> OnGpu:
        measured = reference.measure(path, model, calls, on=GpuRunner)
        return OnGpu(measured.sqnr_db, measured.loss, measured.degraded, measured.sample_count)

    try:
        found = isolated(summary, _seconds(model, on_cpu.sample_count))[0]
    except ToolError as error:
        fit.accepted = False
        return [_missed(f"The GPU delegate takes the file, but failed to run it: {error}.")]
    figures = {"sqnr_db": found.sqnr_db, "loss": 100 * found.loss, "samples": found.samples}
    fit.estimates = {name: round(figure, 2) for name, figure in figures.items()}
    # So few samples may be poor on the CPU too. That excuses the CPU's loss, and no more.
    excused = on_cpu.degraded and found.loss <= on_cpu.loss + MAX_LOSS
    if not found.degraded or excused:
        return []
    return [
        _missed(
            f"On the GPU delegate the file loses about {100 * found.loss:.1f} points, with "
            f"{found.sqnr_db:.1f} dB. On the CPU the same samples give {on_cpu.sqnr_db:.1f} dB."
        )
    ]


def _missed(message: str) -> Finding:
    return Finding(
        code="goal_missed",
        severity="error",
        message=message,
        remedy="Use the scheme float16, whose ops the delegate runs as they are written.",
        recipe_change={"scheme": "float16"},
    )
