"""Ranges chosen by their effect on the outputs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from quant.analysis.ranges import RangeChooser
from quant.analysis.tails import Profile, least_error_range
from quant.data.workload import Calls
from quant.ir.graph import Model, Tensor
from quant.ir.grid import Range
from quant.ops.roles import rounds, softmax_inputs


def range_chooser(
    model: Model, profiles: Mapping[Tensor, Profile], lattices: Mapping[Tensor, float]
) -> RangeChooser:
    copies = {tensor for op in model.ops() if not rounds(op) for tensor in op.outputs}
    tables = {
        op.output for op in model.ops() if op.outputs and not rounds(op) and op.input(0).is_constant
    }
    # Rows of a table that no sample looked up must not be clipped.
    unclipped = tables | softmax_inputs(model.ops())

    def choose(tensors: list[Tensor], span: Range, levels: int) -> Range:
        for step in (lattices[tensor] for tensor in tensors if tensor in lattices):
            low = step * round(min(span[0], 0) / step)
            if round((max(span[1], 0) - low) / step) <= levels:
                spare = levels - round((span[1] - low) / step)
                low -= step * (spare // 2 if low < 0 else 0)
                return low, low + step * levels
        sources = [tensor for tensor in tensors if tensor not in copies] or tensors
        if not unclipped.isdisjoint(tensors) or any(tensor not in profiles for tensor in sources):
            return span
        return least_error_range([profiles[tensor] for tensor in sources], span, levels)

    return choose


def input_lattices(model: Model, calls: Calls) -> dict[Tensor, float]:
    """The step of each input whose values are whole multiples of one, as 8-bit sensors give.

    A grid with that step holds the input exactly. A coarse lattice, such as a flag's, is left out.
    """
    lattices = {}
    for entry in model.entries():
        samples = calls[entry.key].spread(4) if entry.key in calls else ()
        columns = zip(*(samples[index] for index in range(len(samples))), strict=True)
        for tensor, column in zip(entry.subgraph.inputs, columns, strict=False):
            values = np.unique(np.concatenate([sample.ravel()[: 1 << 14] for sample in column]))
            if tensor.is_float and 32 <= len(values) <= 256:
                width = float(values[-1]) - float(values[0])
                step = width / round(width / np.diff(values).min())
                if np.abs(values / step - np.rint(values / step)).max() < 0.02:
                    lattices[tensor] = step
    return lattices
