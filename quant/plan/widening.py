"""What it takes for a tensor not to be rounded: its writer and all its readers must be wide."""

from __future__ import annotations

from collections import defaultdict

from quant.api.recipe import LayerScheme
from quant.backends.backend import Backend, Form
from quant.backends.cost import cost_for
from quant.ir.edit import Groups
from quant.ir.graph import Op, Tensor
from quant.ops.roles import (
    has_role,
    real_operands,
    real_results,
    rounds,
    table_of,
    weights_of,
)
from quant.plan import Plan


def ops_around(plan: Plan) -> dict[Tensor, list[Op]]:
    """The integer ops that touch each tensor's codes. Tensors with the same codes share a list."""
    groups = Groups()
    for op in plan.steps:
        for tensor in real_operands(op) if not rounds(op) and real_results(op) else ():
            groups.join(real_results(op)[0], tensor)
    around: defaultdict[Tensor, list[Op]] = defaultdict(list)
    for op, step in plan.steps.items():
        if step.precision.is_integer and not op.trained_grid:
            for tensor in (*real_operands(op), *real_results(op)):
                around[groups.find(tensor)].append(op)
    return {tensor: around[groups.find(tensor)] for tensor in list(groups)}


def wide_scheme(op: Op, target: Backend) -> LayerScheme:
    """The fastest scheme on the target that does not round the op's activations to 8 bits."""
    if target.wide_scheme != "dynamic":
        return target.wide_scheme
    if not weights_of(op):
        return "float32"
    if table_of(op) or not target.runs_scheme("weight-only"):
        return "dynamic"
    # A dynamic dense layer has a scale for each row. A convolution has one for the whole image.
    times = [cost_for(target).planned(op, Form(kind, "int8")) for kind in ("dynamic", "float32")]
    return (
        "dynamic" if has_role(op, "quick when dynamic") and times[0] < times[1] else "weight-only"
    )
