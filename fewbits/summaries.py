"""The engine's answers as a few lines for a terminal."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterator, Sequence

import msgspec

from fewbits.terminal import columns, plain
from quant.api.report import Comparison, Finding, ModelSummary, Output, Port, Report, TargetFit

MAX_ROWS = 8
WIDTH = 100
VERDICTS = {
    "ok": "ok",
    "goal_missed": "goal missed: this is the closest file that was found",
    "degraded": "degraded: the outputs differ too much from the source's",
}
SAMPLES = {
    "eval_data": "evaluation samples",
    "held_out": "samples kept out of the fit",
    "calibration": "calibration samples",
    "synthetic": "synthetic samples",
}


def print_json(answer: object) -> None:
    """Print ASCII-only JSON, in which no name can act on a terminal."""
    print(json.dumps(msgspec.json.decode(msgspec.json.encode(answer)), indent=2))


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def comparison_lines(result: Comparison) -> list[str]:
    size, latency, checked = result.size, result.latency, result.checked_on
    rows = [("Verdict", VERDICTS[result.verdict])]
    if isinstance(result, Report):
        rows.append(("Recipe", f"{result.recipe.scheme}, effort {result.recipe.effort}"))
        rows.append(("Target", _fit(result.target)))
    sizes = f"{size_text(size.source_bytes)} -> {size_text(size.bytes)}"
    quality = _quality(result.sqnr_db, result.agreement)
    rows += [
        ("Size", f"{sizes} ({size.bytes / size.source_bytes:.0%} of the source)"),
        ("Quality", f"{quality}, on {checked.samples:,} {SAMPLES[checked.source]}"),
        ("Latency", f"{latency.float_ms:.3g} ms -> {latency.quantized_ms:.3g} ms on one thread"),
        *_ports(result.inputs, result.outputs),
    ]
    blamed = sorted(result.layers, key=lambda layer: -(layer.error_share or 0))[:3]
    if result.verdict != "ok":
        rows += [
            ("Error from", f"{_shortened(layer.name)} ({layer.op}), {layer.error_share:.0%}")
            for layer in blamed
            if layer.error_share
        ]
    return [*columns(rows), *_findings(result.findings)]


def model_lines(model: ModelSummary) -> list[str]:
    ops = sorted(model.ops.items(), key=lambda pair: -pair[1])
    rows = [
        ("Format", f"{model.format}, {size_text(model.bytes)}"),
        ("Parameters", f"{model.parameters:,}, {'quantized' if model.quantized else 'float'}"),
        *([("Fake-quant", f"{model.fake_quants:,} nodes")] if model.fake_quants else []),
        *([("Signatures", ", ".join(model.signatures))] if model.signatures else []),
        *_ports(model.inputs, model.outputs),
        *_titled("Ops", textwrap.wrap(", ".join(f"{op}:{n}" for op, n in ops), WIDTH - 12)),
    ]
    if model.target:
        refusals = [f"{r.op} at {r.tensor}: {r.reason} {r.remedy}" for r in model.target.refusals]
        rows += [("Target", _fit(model.target)), *_titled("Refused", _few(refusals))]
    return [*columns(rows), *_findings(model.findings)]


def _quality(sqnr_db: float, agreement: float | None) -> str:
    agrees = "" if agreement is None else f", top-1 agreement {agreement:.1%}"
    return f"SQNR {sqnr_db:.1f} dB{agrees}"


def _fit(fit: TargetFit) -> str:
    parts = [f"{fit.target} {'takes' if fit.accepted else 'does not take'} it"]
    if fit.tool:
        parts.append(f"checked with {fit.tool}")
    for name, count in (("arena", fit.arena_bytes), ("flash", fit.flash_bytes)):
        if count is not None:
            parts.append(f"{name} {size_text(count)}")
    if fit.cpu_ops:
        parts.append(f"{len(fit.cpu_ops)} ops on the CPU")
    return ", ".join(parts)


def _ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> list[tuple[str, str]]:
    def describe(port: Port) -> str:
        parts = [f"{port.name}: {port.type} {port.shape}"]
        if port.scale is not None:
            parts.append(f"scale {port.scale:.9g}, zero point {port.zero_point}")
        if isinstance(port, Output) and len(outputs) > 1:
            parts.append(_quality(port.sqnr_db, port.agreement))
        if isinstance(port, Output) and port.accuracy is not None:
            parts.append(f"accuracy {port.float_accuracy:.1%} -> {port.accuracy:.1%}")
        return ", ".join(parts)

    return [
        *_titled("Inputs", _few([describe(port) for port in inputs])),
        *_titled("Outputs", _few([describe(port) for port in outputs])),
    ]


def _titled(title: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else title, line) for index, line in enumerate(lines)]


def _few(lines: list[str]) -> list[str]:
    rest = len(lines) - MAX_ROWS
    return lines if rest <= 0 else [*lines[:MAX_ROWS], f"and {rest:,} more"]


def _shortened(text: str) -> str:
    """TensorFlow names a fused op after all its parts, joined by ";". The first part is enough."""
    return re.sub(r";\S*[^\s,.:]", "...", text)


def _findings(findings: list[Finding]) -> Iterator[str]:
    gravest_first = sorted(findings, key=lambda f: ("error", "warning", "info").index(f.severity))
    for finding in gravest_first[:MAX_ROWS]:
        yield ""
        text = plain(f"{finding.severity}: {_shortened(finding.message)} {finding.remedy}")
        yield from textwrap.wrap(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
    if len(findings) > MAX_ROWS:
        yield from ("", f"The full report has {len(findings) - MAX_ROWS:,} more findings.")
