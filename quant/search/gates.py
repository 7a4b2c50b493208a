"""What a swish's filter costs in time, and what it saves in error.

A bare swish is one table lookup, but its channels cannot be equalized. A 1x1 filter before the
gate frees them, and makes three passes of the one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np

from quant.backends.backend import Backend
from quant.ir.graph import LayerKey, Model, Op, Tensor
from quant.ir.precision import Precision
from quant.ops.registry import layer_definition
from quant.ops.roles import constant_filter, has_role
from quant.search.quantizer import Candidate
from quant.search.regions import layer_times


class Gates:
    """The draft's gate filters in some layers. `plain` is the same model with none."""

    def __init__(
        self, draft: Candidate, plain: Model, free: Collection[LayerKey], backend: Backend
    ) -> None:
        self.draft = draft
        self.filters = {
            op.layer: op for op in draft.model.ops() if op.layer in free and _filters(op)
        }
        precisions = {op: step.precision for op, step in draft.plan.steps.items()}
        filtered = layer_times(draft.model, precisions, backend)
        bare = layer_times(plain, dict.fromkeys(plain.ops(), Precision.of("w8a8")), backend)
        self.bare_times = {layer: bare[layer] for layer in self.filters}
        self.filter_times = {layer: filtered[layer] - bare[layer] for layer in self.filters}
        for subgraph in plain.subgraphs if not backend.is_device else ():
            readers = subgraph.consumers()
            for op in (
                op for op in subgraph.ops if op.layer in self.filters and has_role(op, "gate")
            ):
                # XNNPACK folds the product into the sigmoid's table.
                for product in (r for r in readers[op.output] if op.input(0) in r.operands):
                    self.bare_times[product.layer] = 0.0
                    self.filter_times[op.layer] += filtered[product.layer]

    def bare_errors(self, layer: LayerKey, errors: Mapping[Tensor, float]) -> dict[Tensor, float]:
        """How the errors of the tensors that were scaled with the gate's operand would grow."""
        factors, profiles = self.draft.factors, self.draft.calibration.profiles
        if (own := factors.get(self.filters[layer].input(0))) is None:
            return {}
        grown = {}
        for tensor in (t for t, by in factors.items() if np.array_equal(by, own)):
            both = profiles[tensor], profiles[tensor].scaled(own)
            bare, scaled = (seen.rounding_error(float(np.ptp(seen.span))) for seen in both)
            grown[tensor] = errors.get(tensor, 0.0) * max(bare / (scaled + 1e-30) - 1, 0)
        return grown


def _filters(op: Op) -> bool:
    return "swish" in layer_definition(op).roles and constant_filter(op) is not None
