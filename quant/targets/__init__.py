"""Targets: which of the rule table's kernels a device has."""

from __future__ import annotations

from quant.targets.ethos import U55, U85
from quant.targets.micro import MICRO
from quant.targets.table import Target

__all__ = ["TARGETS", "Target"]

LITERT = Target("litert", "float32", "dynamic")
TARGETS: dict[str, Target] = {target.name: target for target in (LITERT, MICRO, U55, U85)}
