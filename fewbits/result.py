"""What a quantization gives to a Python caller."""

from __future__ import annotations

import warnings
from dataclasses import dataclass

from fewbits.summaries import summary
from quant.api.report import Report


class QualityWarning(UserWarning):
    """A file was made, but its verdict is not `ok`."""


@dataclass(frozen=True, repr=False)
class Result:
    """The bytes of the .tflite file, and the report on it."""

    model: bytes
    report: Report

    def __post_init__(self) -> None:
        if self.report.verdict != "ok":
            message = f"{self!r}: see its report's findings before you use this model."
            warnings.warn(message, QualityWarning, stacklevel=4)  # the caller of `quantize`

    def __repr__(self) -> str:
        report = self.report
        verdict = ", ".join(dict.fromkeys(["degraded"] * report.degraded + [report.verdict]))
        return f"<Result {verdict}, {len(self.model):,} bytes, SQNR {report.worst_sqnr_db:.1f} dB>"

    def _repr_html_(self) -> str:
        return summary(self.report).html()
