"""The engine's answers in a few lines, for a terminal or a notebook."""

from __future__ import annotations

import html
import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from fewbits.terminal import columns, plain
from quant.api.names import short_names
from quant.api.report import (
    Answer,
    Comparison,
    Finding,
    Judgement,
    Latency,
    ModelSummary,
    Output,
    Port,
    Report,
    SignatureLatency,
    TargetFit,
)

MAX_ROWS = 8
MAX_CHANGE_CHARACTERS = 300
WIDTH = 100
DEGRADED = "degraded: the outputs differ too much from the source's"
GOAL_MISSED = "goal missed: this is the closest file that was found"
SAMPLES = {
    "eval_data": "evaluation samples",
    "held_out": "samples kept out of the fit",
    "calibration": "calibration samples",
    "self_written": "samples that the model wrote",
    "synthetic": "synthetic samples",
}

Row = tuple[str, str]


@dataclass
class Summary:
    """Titled rows, then the findings, of which the engine puts the real cause first."""

    rows: list[Row]
    findings: list[Finding]

    def lines(self) -> list[str]:
        lines = columns(self.rows)
        for text, change in self._paragraphs():
            wrapped = textwrap.wrap(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
            lines += ["", *wrapped, *([f"  In the recipe: {change}"] if change else [])]
        return lines

    def html(self) -> str:
        """With no script or style sheet, which a notebook would strip or let leak."""
        left = 'style="text-align: left"'
        rows = "".join(
            f"<tr><th {left}>{title}</th><td {left}>{html.escape(plain(text))}</td></tr>"
            for title, text in self.rows
        )
        findings = "".join(
            f"<p>{html.escape(text)} <code>{html.escape(change)}</code></p>"
            for text, change in self._paragraphs()
        )
        return f'<div class="tex2jax_ignore mathjax_ignore"><table>{rows}</table>{findings}</div>'

    def _paragraphs(self) -> Iterator[tuple[str, str]]:
        gravity = ("error", "warning", "info").index
        for finding in sorted(self.findings, key=lambda found: gravity(found.severity))[:MAX_ROWS]:
            change = json.dumps(finding.recipe_change) if finding.recipe_change else ""
            if len(change) > MAX_CHANGE_CHARACTERS:
                change = "this finding's recipe_change, which the JSON report holds"
            yield plain(f"{finding.severity}: {finding.message} {finding.remedy}"), change
        if len(self.findings) > MAX_ROWS:
            yield f"The full report has {len(self.findings) - MAX_ROWS:,} more findings.", ""


def summary(answer: Comparison | ModelSummary) -> Summary:
    rows = _model_rows(answer) if isinstance(answer, ModelSummary) else _comparison_rows(answer)
    return Summary(list(rows), answer.findings)


def _as_html(answer: Comparison | ModelSummary) -> str:
    return summary(answer).html()


# IPython looks for this method. The engine's types know nothing of how they are shown.
setattr(Answer, "_repr_html_", _as_html)  # noqa: B010


def print_json(answer: object) -> None:
    """Print ASCII-only JSON, in which no name can act on a terminal."""
    print(json.dumps(msgspec.json.decode(msgspec.json.encode(answer)), indent=2))


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def _comparison_rows(result: Comparison) -> Iterator[Row]:
    verdicts = [DEGRADED] * result.degraded + [GOAL_MISSED] * (result.verdict == "goal_missed")
    yield from _titled("Verdict", verdicts or [result.verdict])
    # Stable, so outputs that lose nothing keep their order.
    outputs = sorted(result.outputs, key=lambda output: (not output.degraded, -(output.loss or 0)))
    yield from _quality_rows(result, outputs)
    if isinstance(result, Report):
        recipe = result.recipe
        yield "Written", f"{result.written or recipe.scheme}; effort {recipe.effort}"
        yield "Target", _fit(result.target)
    elif result.written:
        yield "Holds", result.written
    size, latency = result.size, result.latency
    sizes = f"{size_text(size.source_bytes)} -> {size_text(size.bytes)}"
    yield "Size", f"{sizes} ({size.bytes / size.source_bytes:.0%} of the source)"
    several = latency.signatures if len(latency.signatures) > 1 else []
    times = [[f"{_time(each)}, for {each.signature}"] for each in several]
    yield from _titled("Latency", _few(times) or [_time(latency)])
    if result.min_runtime:
        yield "Runtime", f"{result.min_runtime} or later"
    yield from _port_rows(result.inputs, outputs)
    if result.verdict != "ok":
        blamed = sorted(result.layers, key=lambda layer: -(layer.error_share or 0))[:3]
        shares = [
            f"{layer.label or layer.name} ({layer.op}), about {layer.error_share:.0%}"
            for layer in blamed
            if layer.error_share
        ]
        yield from _titled("Error from", shares)


def _quality_rows(result: Comparison, worst_first: list[Output]) -> Iterator[Row]:
    checked, several = result.checked_on, len(worst_first) > 1
    samples = f"{checked.samples:,} {SAMPLES[checked.source]}"
    if checked.calibration_samples:
        samples += f" and {checked.calibration_samples:,} that were in it"
    if worst_first and (judgements := worst_first[0].judgements):
        worst = f", at the worst output, {worst_first[0].name}" if several else ""
        yield "Task", f"{_loss(judgements[0])}{worst}"
    if result.metric:
        yield "Metric", f"{result.metric.source:.6g} -> {result.metric.quantized:.6g}"
    quality = f"SQNR {result.sqnr_db:.1f} dB"
    if several:
        quality += f" on average, {result.worst_sqnr_db:.1f} dB at worst"
    if result.agreement is not None:
        quality += f", agreement {result.agreement:.1%}"
    yield "Quality", f"{quality}, on {samples}"


def _time(timed: Latency | SignatureLatency) -> str:
    return f"{timed.float_ms:.3g} ms -> {timed.quantized_ms:.3g} ms on one thread"


def _loss(judgement: Judgement) -> str:
    span = f"{judgement.loss_low:.1f} to {judgement.loss_high:.1f}"
    return f"an estimated {judgement.loss:.1f} points lost ({span})"


def _model_rows(model: ModelSummary) -> Iterator[Row]:
    yield "Format", f"{model.format}, {size_text(model.bytes)}"
    yield "Parameters", f"{model.parameters:,}, {'quantized' if model.quantized else 'float'}"
    if model.fake_quants:
        yield "Fake-quant", f"{model.fake_quants:,} nodes"
    if model.min_runtime:
        yield "Runtime", f"{model.min_runtime} or later"
    if model.signatures:
        yield "Signatures", ", ".join(model.signatures)
    yield from _port_rows(model.inputs, model.outputs)
    ops = ", ".join(f"{op}:{n}" for op, n in sorted(model.ops.items(), key=lambda pair: -pair[1]))
    yield from _titled("Ops", textwrap.wrap(ops, WIDTH - 12))
    if model.target:
        yield "Target", _fit(model.target)
        labels = short_names(refusal.tensor for refusal in model.target.refusals)
        refusals = [
            [f"{r.op} at {labels.get(r.tensor, r.tensor)}: {r.reason.rstrip('.')}. {r.remedy}"]
            for r in model.target.refusals
        ]
        yield from _titled("Refused", _few(refusals))


def _fit(fit: TargetFit) -> str:
    parts = [f"{fit.target} {'takes' if fit.accepted else 'does not take'} it"]
    if fit.tool:
        parts.append(f"checked with {fit.tool}")
    for name, count in (("arena", fit.arena_bytes), ("flash", fit.flash_bytes)):
        if count is not None:
            parts.append(f"{name} {size_text(count)}")
    if "loss" in fit.estimates:
        parts.append(f"an estimated {fit.estimates['loss']:.1f} points lost there")
    if fit.cpu_ops:
        parts.append(f"{len(fit.cpu_ops)} ops on the CPU")
    return ", ".join(parts)


def _port_rows(inputs: Sequence[Port], outputs: Sequence[Port]) -> Iterator[Row]:
    has_signatures = len({port.signature for port in (*inputs, *outputs)}) > 1

    def describe(port: Port) -> list[str]:
        name = f"{port.signature}/{port.name}" if has_signatures else port.name
        parts = [f"{name}: {port.type} {port.shape}"]
        if port.scale is not None:
            parts.append(f"scale {port.scale:.9g}, zero point {port.zero_point}")
        if not isinstance(port, Output):
            return [", ".join(parts)]
        if len(outputs) > 1:
            parts.append(f"SQNR {port.sqnr_db:.1f} dB")
        if port.accuracy is not None:
            parts.append(f"accuracy {port.float_accuracy:.1%} -> {port.accuracy:.1%}")
        return [", ".join(parts), *map(_judgement, port.judgements[:3])]

    yield from _titled("Inputs", _few([describe(port) for port in inputs]))
    yield from _titled("Outputs", _few([describe(port) for port in outputs]))


def _judgement(judgement: Judgement) -> str:
    figures = [f"{judgement.measure} {judgement.value:.3g}"]
    details = judgement.details
    if "perplexity" in details and "float_perplexity" in details:
        figures.append(
            f"perplexity {details['float_perplexity']:.4g} -> {details['perplexity']:.4g}"
        )
    if "kl" in details:
        figures.append(f"KL {details['kl']:.3g}")
    figures.append(f"{judgement.loss:.1f} points" + ("" if judgement.holds else ", too many"))
    reading = " ".join(filter(None, [judgement.part, "as", judgement.kind]))
    return f"  {reading}: {', '.join(figures)}"


def _titled(title: str, lines: list[str]) -> list[Row]:
    return [("" if index else title, line) for index, line in enumerate(lines)]


def _few(items: list[list[str]]) -> list[str]:
    rest = [f"and {len(items) - MAX_ROWS:,} more"] if len(items) > MAX_ROWS else []
    return [line for lines in items[:MAX_ROWS] for line in lines] + rest
