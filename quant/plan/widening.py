"""What it takes for a tensor not to be rounded: its writer and all its readers must be wide."""

from __future__ import annotations

from collections import defaultdict

from quant.api.recipe import LayerScheme
from quant.backends.backend import Backend
from quant.ir.edit import Groups
from quant.ir.graph import Op, Tensor
from quant.ops.registry import layer_definition
from quant.ops.roles import constant_filter, real_operands, real_results, rounds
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
    # A loop's small steps would spend more on conversions than int16 costs.
    if target.wide_scheme != "dynamic" or any(tensor.step_of for tensor in op.outputs):
        return "w8a16"
    # XNNPACK is quick at dynamic dense layers, and at convolutions only on float values.
    if "quick when dynamic" in layer_definition(op).roles:
        return "dynamic"
    return "weight-only" if op.layer[1] == op.kind and constant_filter(op) else "float32"
