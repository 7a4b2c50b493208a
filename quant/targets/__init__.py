"""Targets: which of the rule table's kernels a device has."""

from __future__ import annotations

from dataclasses import dataclass

from quant.graph import Op
from quant.recipe import TargetName


@dataclass(frozen=True)
class Target:
    """The planner's questions. Ops are those of the float graph, and types are activations'."""

    name: TargetName
    default_io: str  # on other targets than litert, "integer": the type of the activations
    wide_scheme: str  # what a layer that 8 bits ruin is widened to

    def runs(self, op: Op, dtype: str) -> bool:
        """Whether the op has a sound kernel for this type, given that the rule table has one."""
        return True

    def runs_scheme(self, scheme: str) -> bool:
        return True

    def per_axis(self, op: Op, dtype: str, storage: str) -> bool:
        """Whether the op's weights, stored as `storage`, may have a scale per output channel."""
        return op.kind != "BATCH_MATMUL" or dtype == "float32"

    def packs(self, op: Op, dtype: str, storage: str) -> bool:
        """Whether the op's weights may be stored as int4 or int2."""
        # XNNPACK takes a dense layer only if its packed rows end on a byte.
        per_byte = 2 if storage == "int4" else 4
        return op.kind != "FULLY_CONNECTED" or op.input(1).shape[-1] % per_byte == 0


TARGETS: dict[str, Target] = {"litert": Target("litert", "float32", "dynamic")}
