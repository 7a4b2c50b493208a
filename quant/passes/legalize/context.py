"""What a legalizing pass may ask."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from quant.api.recipe import Recipe
from quant.backends.backend import Backend
from quant.ir.edit import clone_op
from quant.ir.graph import LayerKey, Op
from quant.ir.precision import FLOAT32, Precision
from quant.ops.definition import Spelling
from quant.ops.roles import only_clamps

Spellings = dict[tuple[object, ...], list[Op] | None]


@dataclass(frozen=True)
class Context:
    recipe: Recipe
    backend: Backend
    precisions: Mapping[LayerKey, Precision]
    spellings: Spellings

    @property
    def equalizes(self) -> bool:
        return self.recipe.effort != "fast"

    def precision(self, op: Op) -> Precision:
        """The one that was asked for the op's layer. The plan may yet find it out of reach."""
        return self.precisions.get(op.layer, FLOAT32)

    def runs(self, ops: list[Op], precision: Precision) -> bool:
        """Lowering has forms of its own for a clamp, so that runs anywhere."""
        return all(only_clamps(op) or self.backend.runs(op, precision.dtype) for op in ops)

    def spell(self, spelling: Spelling, op: Op) -> list[Op] | None:
        """Asked again, it gives the same tensors, so that what was measured of them still holds."""
        key = spelling, *op.signature
        if key not in self.spellings:
            self.spellings[key] = spelling(op)
        ops = self.spellings[key]
        return None if ops is None else list(map(clone_op, ops))
