"""Targets: which of the rule table's kernels a device has."""

from __future__ import annotations

from quant.backends.backend import Target
from quant.backends.ethos import U55, U85
from quant.backends.micro import MICRO

__all__ = ["TARGETS", "Target"]

LITERT = Target("litert", "float32", "dynamic")
TARGETS: dict[str, Target] = {target.name: target for target in (LITERT, MICRO, U55, U85)}
