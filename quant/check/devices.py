"""Judges a written file for a device: by the device's own tool if it is installed, or the table."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path

from quant.api.report import Finding, Refusal, TargetFit
from quant.backends.backend import Backend
from quant.backends.ethos import with_padding_absorbed
from quant.backends.gpu import GPU
from quant.backends.litert.reader import has_outside_buffers
from quant.backends.litert.runtime import scratch_file, to_stored
from quant.backends.micro import MICRO, REFERENCE_KERNELS
from quant.check import gpu_run, micro_run, vela
from quant.check.contract import violations
from quant.data import synthetic_samples
from quant.ir.graph import Model, Op
from quant.ir.grid import Array
from quant.ops.fake_quant import replay
from quant.system.isolate import ToolError

_FAILED_NODE = re.compile(r"Node (\w+) \(number (\d+)")


@dataclass
class Judgement:
    """If the tool `failed`, it gave no answer, and the table has nothing against the file."""

    fit: TargetFit
    findings: list[Finding] = field(default_factory=list)
    failed: bool = False


def tool_of(target: Backend) -> tuple[str, str | None]:
    """The package that holds the target's tool, and its version if it is installed."""
    package = {MICRO: "tflite-micro", GPU: "ai-edge-litert"}.get(target, "ethos-u-vela")
    if target is GPU and not gpu_run.has_gpu():
        return package, None
    try:
        return package, metadata.version(package)
    except metadata.PackageNotFoundError:
        return package, None


def table_refusals(model: Model, target: Backend) -> list[Refusal]:
    refusals = []
    for subgraph in model.subgraphs:
        producers = subgraph.producers()
        for op in subgraph.ops:
            reason = target.refusal(with_padding_absorbed(op, producers))
            if reason := reason or _open_shape(op, target):
                refusals.append(_refusal(op, reason, target))
    return refusals


def judge(path: Path, model: Model, target: Backend, samples: Sequence[list[Array]]) -> Judgement:
    """`model` describes the file, and `samples` are inputs for its first subgraph."""
    listed = table_refusals(model, target)
    package, version = tool_of(target)
    judgement = Judgement(TargetFit(target=target.name, accepted=False))
    fit = judgement.fit
    if version is None:
        fit.refusals = listed or violations(model)
        judgement.findings.append(_no_gpu() if target is GPU else _unconfirmed(package))
    else:
        fit.tool = f"{package} {version}"
        try:
            if target is MICRO:
                _run_micro(judgement, path, model, samples, listed)
            elif target is GPU:
                fit.refusals = listed  # it loads some forms that it gets wrong
                gpu_run.load(path, model)
            else:
                _run_vela(fit, path, target, listed)
        except ToolError as error:
            fit.refusals = listed or _named_in_log(error, model, target)
            fit.refusals = fit.refusals or gpu_run.refusals_in(error, _remedy(target))
            judgement.failed = not fit.refusals
            fit.refusals = fit.refusals or [_no_answer(model, package, error)]
    if target is MICRO:
        fit.flash_bytes = path.stat().st_size
        judgement.findings += _other_entries(model)
        if has_outside_buffers(path):
            reason = "its weights follow the flatbuffer, where Micro does not look for them"
            fit.refusals.append(_of_file(model, reason, _remedy(target)))
    elif version is None:
        fit.cpu_ops = [f"{refusal.op} {refusal.tensor}" for refusal in listed]
    fit.accepted = not fit.refusals
    return judgement


def judge_unseen(path: Path | None, model: Model, target: Backend) -> Judgement:
    """For a model that came with no data. With no path, it is judged as a float .tflite file."""
    if path is None:
        model = replace(model, subgraphs=list(map(replay, model.subgraphs)))
        with scratch_file(model) as written:
            return judge_unseen(written, model, target)
    count = micro_run.affordable_samples(model) if target is MICRO else 0
    samples, inputs = synthetic_samples(model, model.entries()[0], count), model.subgraphs[0].inputs
    return judge(
        path, model, target, [list(map(to_stored, samples[i], inputs)) for i in range(count)]
    )


def _run_micro(
    judgement: Judgement,
    path: Path,
    model: Model,
    samples: Sequence[list[Array]],
    listed: list[Refusal],
) -> None:
    fit, seen = judgement.fit, micro_run.compare(path, model, samples)
    fit.arena_bytes, fit.max_step_difference = seen.arena_bytes, seen.steps
    known = {refusal.tensor: refusal for refusal in listed}
    for op in seen.wrong:
        reason = f"Micro's result is {seen.gaps[op]} steps from LiteRT's, on the same operands"
        fit.refusals.append(known.get(op.name) or _refusal(op, reason, MICRO))
    # A run says nothing of other signatures, of a branch not taken, or without LiteRT's answer.
    unseen = Model(model.subgraphs[1:]) if seen.steps is not None else model
    fit.refusals += table_refusals(unseen, MICRO)
    # Nor does it of CMSIS-NN, since Micro's wheel has only the reference kernels.
    settled = {
        refusal.tensor for refusal in (*fit.refusals, *table_refusals(model, REFERENCE_KERNELS))
    }
    fit.refusals += [refusal for refusal in listed if refusal.tensor not in settled]
    if not fit.refusals and seen.unexplained:
        reason = f"Micro's outputs are {seen.steps} steps from LiteRT's, and no one op explains it"
        fit.refusals.append(_of_file(model, reason, "Use a model without loops or state."))
    if not fit.refusals and (seen.steps or 0) > 1:
        judgement.findings.append(_rounding(seen))


def _run_vela(fit: TargetFit, path: Path, target: Backend, listed: list[Refusal]) -> None:
    compiled = vela.compile_file(path, target.name)
    fit.arena_bytes, fit.flash_bytes = compiled.arena_bytes, compiled.flash_bytes
    fit.estimates = compiled.estimates
    fit.cpu_ops = [f"{op.label} {op.tensor}" for op in compiled.cpu_ops]
    known = {(refusal.op, refusal.tensor): refusal for refusal in listed}
    # CALL_ONCE only starts the variables off, and is no part of an inference.
    for op in (op for op in compiled.cpu_ops if op.label != "CALL_ONCE" or listed):
        reason = f"Vela leaves it on the CPU ({op.reason or 'it gives no reason'})"
        unlisted = Refusal(op=op.label, tensor=op.tensor, reason=reason, remedy=_remedy(target))
        fit.refusals.append(known.get((op.label, op.tensor), unlisted))


def _open_shape(op: Op, target: Backend) -> str | None:
    """Micro takes the stored sizes. Vela does so only for the first axis."""
    tensors = [] if target is MICRO else [*op.operands, *op.outputs]
    open_ = [tensor for tensor in tensors if -1 in (tensor.open_shape or ())[1:]]
    return f"on {target.name} {open_[0].name} needs a fixed shape" if open_ else None


def _remedy(target: Backend) -> str:
    return f"Quantize the float model with fewbits, for the target {target.name}."


def _refusal(op: Op, reason: str, target: Backend) -> Refusal:
    return Refusal(op=op.label, tensor=op.name, reason=reason, remedy=_remedy(target))


def _of_file(model: Model, reason: str, remedy: str) -> Refusal:
    outputs = model.subgraphs[0].outputs
    return Refusal(
        op="model", tensor=outputs[0].name if outputs else "", reason=reason, remedy=remedy
    )


def _named_in_log(error: ToolError, model: Model, target: Backend) -> list[Refusal]:
    if (node := _FAILED_NODE.search(error.log)) is None:
        return []
    place, cause = int(node[2]), error.log[: node.start()].strip().rpartition("\n")[2]
    ops = [op for subgraph in model.subgraphs for op in subgraph.ops[place : place + 1]]
    reason = f"Micro refuses it ({cause[-200:] or error})"
    return [_refusal(op, reason, target) for op in ops if op.label == node[1]][:1]


def _no_answer(model: Model, package: str, error: ToolError) -> Refusal:
    last_line = error.log.strip().rpartition("\n")[2][-200:]
    detail = "" if last_line.startswith("Warning") else last_line
    return _of_file(
        model,
        f"{package} failed on the file: {str(error).rstrip('.')}. {detail}".rstrip(". "),
        f"Try another version of {package}, or another scheme, before you deploy the file.",
    )


def _unconfirmed(package: str) -> Finding:
    return Finding(
        code="target_unconfirmed",
        severity="info",
        message=f"The file was held to the target's table, since {package} is not installed.",
        remedy=f"Install fewbits[{package}] to run the real tool, and to learn the memory needed.",
    )


def _no_gpu() -> Finding:
    return Finding(
        code="target_unconfirmed",
        severity="info",
        message="The file was held to the delegate's table and measured on the CPU, since LiteRT "
        "finds no GPU on this machine.",
        remedy="Run the job where there is a GPU, or a software Vulkan driver.",
    )


def _other_entries(model: Model) -> Iterator[Finding]:
    first, *others = model.entries()
    if others:
        yield Finding(
            code="one_signature",
            severity="warning",
            message=f"Micro's interpreter calls only the first signature, {first.key}.",
            remedy="Make a file for each signature, with the recipe's field signature.",
            recipe_change={"signature": first.key},
        )


def _rounding(seen: micro_run.Comparison) -> Finding:
    kinds = ", ".join(sorted({op.label for op in seen.gaps})) or "ops in loops or with state"
    return Finding(
        code="micro_rounding",
        severity="info",
        tensor=next((op.name for op in seen.gaps), None),
        message=f"Micro's outputs are up to {seen.steps} steps from those of LiteRT's reference "
        f"kernels. Run alone on the same operands, no op is more than "
        f"{max(seen.gaps.values(), default=0)} apart: {kinds} round differently, and later "
        "layers magnify that.",
        remedy="Compare a device's outputs with Micro's on the desktop, not with LiteRT's.",
    )
