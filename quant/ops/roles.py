"""The questions that the rest of the engine asks of an op, in place of its name."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from math import prod

import numpy as np

from quant.ir.graph import Model, Op, Shape, Subgraph, Tensor
from quant.ir.grid import EVERYTHING, Range
from quant.ir.options import Activation, BatchMatMul
from quant.ops.common import elementwise
from quant.ops.control import SELECTORS
from quant.ops.definition import ComputedAtRunTime, Filter, IntegerKernel, Role
from quant.ops.registry import definition

# XNNPACK refuses to load a model in which an op multiplies its codes by this much or more.
MAX_RESCALE = 256.0
FUSED_CLAMPS: dict[Activation, Range] = {
    "RELU": (0.0, np.inf),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU6": (0.0, 6.0),
}


def has_role(op: Op, *roles: Role) -> bool:
    """Whether it has any of these."""
    return any(role in definition(op).roles for role in roles)


def integer_kernel(op: Op) -> IntegerKernel:
    """Of an op that is known to have one."""
    kernel = definition(op).integer
    assert kernel is not None, f"{op.kind} has no integer kernel"
    return kernel


def scale_rule(op: Op) -> str | None:
    kernel = definition(op).integer
    return kernel.scale if kernel else None


def shares_grid(op: Op) -> bool:
    return scale_rule(op) in ("same", "move")


def only_moves(op: Op) -> bool:
    return scale_rule(op) == "move"


def only_clamps(op: Op) -> bool:
    return definition(op).clamp is not None


def rounds(op: Op) -> bool:
    """Whether an integer op adds rounding error, and does not just pass codes on."""
    return not (only_moves(op) or only_clamps(op))


def clamp_of(op: Op) -> Range:
    """The interval to which the op clips its result."""
    return definition(op).clamp or FUSED_CLAMPS.get(op.activation, EVERYTHING)


def filter_of(op: Op) -> Filter | None:
    return definition(op).filter


def filter_layout(op: Op) -> str | None:
    filter = filter_of(op)
    return filter.layout if filter else None


def constant_filter(op: Op) -> Filter | None:
    """The op's filter, if its weights and bias are float constants."""
    filter = filter_of(op)
    return filter if filter and filter.is_constant_in(op) else None


def weight_axis(op: Op, filter: Filter) -> int:
    transposed = op.options_as(BatchMatMul).adj_y
    return (-2 if transposed else filter.axis) % len(op.input(filter.index).shape)


def table_of(op: Op) -> Tensor | None:
    """The constant in which the op looks rows up."""
    table = op.optional_input(definition(op).table)
    return table if table and table.is_constant else None


def weights_of(op: Op) -> Tensor | None:
    """The op's float filter or table."""
    filter = constant_filter(op)
    weights = op.input(filter.index) if filter else table_of(op)
    return weights if weights and weights.is_float else None


def shared_filters(model: Model) -> set[Tensor]:
    """Weights that several ops read. A changed copy for each would multiply the file's size."""
    filters = [weights for op in model.ops() if (weights := weights_of(op))]
    uses = Counter(tensor.weight for tensor in filters)
    return {tensor for tensor in filters if uses[tensor.weight] > 1}


def multiplications(op: Op) -> int:
    """Those with its weights, or with the second of two matrices."""
    filter = filter_of(op)
    if filter is None or filter.layout == "table" or not op.input(filter.index).size:
        return 0
    weights = op.input(filter.index)
    taps = weights.shape[-2:] if filter.layout == "batched" else weights.shape
    return op.output.size * prod(taps) // weights.shape[weight_axis(op, filter)]


def result_shapes(op: Op) -> list[Shape] | None:
    """None if the op has no rule, or if only a run would tell."""
    rule = definition(op).shape
    if rule is None or any(tensor.open_shape for tensor in op.operands):
        return None
    try:
        return rule(op)
    except ComputedAtRunTime:
        return None


def real_operands(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.operands if tensor.is_float]


def real_results(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.outputs if tensor.is_float]


def softmax_inputs(ops: Iterable[Op]) -> set[Tensor]:
    """Their tails are no guide: a softmax hardly notices a lone peak being cut."""
    return {op.input(0) for op in ops if has_role(op, "softmax")}


def passed_operands(op: Op) -> list[Tensor]:
    """What a call hands to its subgraphs. A branch keeps its condition to itself."""
    return op.operands[has_role(op, "branch") :]


def is_streaming(model: Model) -> bool:
    """Whether one run leaves state for the next that only a new interpreter forgets."""
    return any(has_role(op, "writes state") for op in model.ops())


def gives_probabilities(op: Op) -> bool:
    return has_role(op, "softmax") and has_role(op, "gate")


def is_elementwise(op: Op) -> bool:
    return definition(op).shape is elementwise


def has_trained_grids(subgraph: Subgraph) -> bool:
    return any(op.trained_grid for op in subgraph.ops)


def selects(op: Op) -> bool:
    """Whether it picks or orders rows by their values, as top-k and box suppression do."""
    return has_role(op, "selects") or op.label in SELECTORS


def live_operands(op: Op) -> list[Tensor]:
    return [tensor for tensor in real_operands(op) if not tensor.is_constant]
