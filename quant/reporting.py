"""Puts a job's report together: the verdict, what explains it, and the tables."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from dataclasses import dataclass

import ai_edge_litert
import msgspec
import numpy as np

from quant import __version__
from quant.analysis.statistics import shown_histograms
from quant.api.report import Finding, Picture, Report, Size, TargetFit, TensorStatistics
from quant.api.requests import Quantize
from quant.check.shipping import min_runtime
from quant.evaluate.diagnosis import diagnose, on_checked_samples
from quant.evaluate.diagnosis.blame import Blame
from quant.evaluate.diagnosis.causes import equalized_channels, floors, mask_constants
from quant.evaluate.diagnosis.drift import drift
from quant.evaluate.diagnosis.economy import larger, slower
from quant.evaluate.diagnosis.remedies import Remedies
from quant.evaluate.measure import Measurement
from quant.evaluate.tensor_rows import Seen, fake_quant_rows, tensor_rows
from quant.evaluate.verdict import comparison
from quant.ir.graph import Source
from quant.search.attempts import Attempt, Attempts


@dataclass(frozen=True)
class Outcome:
    """The file that a job chose, and how it measured."""

    request: Quantize
    source: Source
    attempts: Attempts
    chosen: Attempt
    measured: Measurement

    def report(self, findings: list[Finding], fit: TargetFit, pictures: list[Picture]) -> Report:
        """`findings` are those that the job made on its way."""
        source, measured, asked = self.source, self.measured, self.request.recipe
        candidate, quantized = self.chosen.candidate, self.chosen.quantized
        size = Size(source_bytes=source.tflite_bytes, bytes=self.chosen.bytes)
        findings = [
            *findings,
            *self._findings_on_the_plan(),
            *slower(source.model, quantized, measured.latency, asked),
            *larger(source.model, quantized, size),
        ]
        checked_on = self.attempts.workload.checked_on(measured.subsets)
        compared = comparison(quantized, measured, checked_on, size, findings)
        compared.min_runtime = min_runtime(quantized, fit.target)
        blame, has_data = self._blame(), self.request.data is not None
        remedies = Remedies(blame, measured, asked, candidate.recipe, has_data)
        diagnose(compared, blame, measured, remedies)
        return Report(
            **msgspec.structs.asdict(compared),
            recipe=candidate.recipe,
            target=fit,
            tensors=self._tensors(),
            fake_quants=fake_quant_rows(source, candidate.plan, quantized),
            trials=self.attempts.trials,
            pictures=pictures,
            stage_seconds={},
            versions={
                "fewbits": __version__,
                "ai-edge-litert": ai_edge_litert.__version__,
                "numpy": np.__version__,
                "python": platform.python_version(),
            },
        )

    def _findings_on_the_plan(self) -> Iterator[Finding]:
        quantizer, candidate = self.attempts.quantizer, self.chosen.candidate
        plan, seen = candidate.plan, candidate.calibration
        extremes = seen.statistics.extremes
        yield from plan.findings
        yield from quantizer.skipped_methods(candidate)
        yield from floors(plan, seen.spans({}), seen.visible, quantizer.target)
        yield from mask_constants(extremes, seen.visible, plan.grids())
        if candidate.factors and self.attempts.trials:
            yield from equalized_channels(seen.profiles, candidate.factors)
        if self.request.eval_data and extremes:
            yield from drift(seen.model, extremes, self.attempts.inputs, quantizer.threads)

    def _blame(self) -> Blame:
        """A search has measured the profiles already. A degraded file is worth measuring them."""
        quantizer, candidate = self.attempts.quantizer, self.chosen.candidate
        seen, degraded = candidate.calibration, self.measured.degraded
        if not (self.attempts.trials or degraded):
            return Blame(candidate.model, candidate.plan, {}, {}, candidate.refitted)
        if degraded and quantizer.measures_activations and not seen.statistics.extremes:
            seen = on_checked_samples(seen, self.measured)
        profiles, lattices = seen.scaled_profiles(candidate.factors), quantizer.lattices
        return Blame(candidate.model, candidate.plan, profiles, lattices, candidate.refitted)

    def _tensors(self) -> list[TensorStatistics]:
        candidate = self.chosen.candidate
        seen, factors = candidate.calibration, candidate.factors
        spans, scaled = seen.spans({}), seen.spans(factors)
        histograms = shown_histograms(seen.model, self.attempts.quantizer.fit, spans)
        shown = Seen(seen.model, spans, histograms, {tensor: scaled[tensor] for tensor in factors})
        return tensor_rows(self.chosen.quantized, candidate.model, shown, self.source.model)
