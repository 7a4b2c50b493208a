"""The rule table: what each op's integer kernel requires. An op with no row has only float.

Scale constraints are those of the kernels in tflite/kernels and of tfl_ops.td; versions are those
of op_version.cc.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Literal

from quant.ir.graph import Model, Op, Tensor
from quant.ir.grid import Grid

# XNNPACK refuses to load a model in which an op multiplies its codes by this much or more.
MAX_RESCALE = 256.0
# Comparison kernels rescale by the scale itself, assume it is under 1, and keep 8 more bits.
COMPARISON_STEPS = (2.0**-10, 1.0)
# It takes and gives float32, and its results are no grid's business: classes, counts and boxes.
DETECTOR = "TFLite_Detection_PostProcess"


@dataclass(frozen=True)
class Filter:
    """Where an op keeps its weights, and the widths that its kernels get right.

    Other widths load and run on some kernels, and give wrong numbers.
    """

    index: int
    axis: int  # of the output channels
    bias: int | None
    int8: tuple[int, ...]
    int16: tuple[int, ...]
    hybrid: tuple[int, ...]
    source: int = 0  # the operand that the weights multiply

    def widths(self, activations: str) -> tuple[int, ...]:
        return {"int8": self.int8, "int16": self.int16}.get(activations, self.hybrid)


@dataclass(frozen=True)
class Rule:
    """`scale` says how the output's grid relates to the inputs'.

    free: any grid. same: one grid on all real-valued operands and results. move: the same, and
    the results are picked from the operands. fixed: `output`. index: the result is not real.
    """

    scale: Literal["free", "same", "move", "fixed", "index"]
    int8_version: int = 2
    int16_version: int | None = None  # None: no int16 kernel, or a wrong one
    filter: Filter | None = None
    output: tuple[float, int] | None = None
    clamp: tuple[float, float] | None = None
    rescale: Literal["product", "each"] | None = None  # which ratio MAX_RESCALE bounds
    compares: bool = False

    @property
    def shares_grid(self) -> bool:
        return self.scale in ("same", "move")

    def output_grid(self, dtype: str) -> Grid | None:
        if self.output is None:
            return None
        return Grid.full(dtype, *self.output) if dtype == "int8" else Grid.full(dtype, 2.0**-15)


def _weighted(int8_version: int, int16_version: int, filter: Filter) -> Rule:
    return Rule("free", int8_version, int16_version, filter, rescale="product")


_INFINITY = float("inf")
ACTIVATION_RANGES = {1: (0.0, _INFINITY), 2: (-1.0, 1.0), 3: (0.0, 6.0)}
_COMPARISON = Rule("index", compares=True)

RULES: dict[str, Rule] = {
    "CONV_2D": _weighted(3, 4, Filter(1, 0, 2, (4, 8), (4, 8), (4, 8))),
    "DEPTHWISE_CONV_2D": _weighted(3, 5, Filter(1, 3, 2, (4, 8), (8,), (8,))),
    "FULLY_CONNECTED": _weighted(4, 7, Filter(1, 0, 2, (2, 4, 8), (2, 4, 8), (2, 4, 8))),
    "TRANSPOSE_CONV": _weighted(2, 5, Filter(1, 0, 3, (8,), (8,), (8,), source=2)),
    "BATCH_MATMUL": _weighted(2, 3, Filter(1, -1, None, (8,), (8,), (8,))),
    "EMBEDDING_LOOKUP": Rule("move", 3, filter=Filter(1, 0, None, (8,), (), (2, 4, 8))),
    "ADD": Rule("free", 2, 3, rescale="each"),
    "SUB": Rule("free", 2, 5, rescale="each"),
    "MUL": Rule("free", 2, 4, rescale="product"),
    "SQUARED_DIFFERENCE": Rule("free"),
    "MEAN": Rule("free", 2, 3, rescale="each"),
    "SUM": Rule("free", 2, 2, rescale="each"),
    "ABS": Rule("free", 2, 3),
    "EXP": Rule("free", 2, 2),
    "LOG": Rule("free", 2, 2),
    "SQRT": Rule("free", 2, 2),
    "RSQRT": Rule("free", 2, 3),
    "RELU": Rule("free", 2, 3, clamp=(0, _INFINITY)),
    "RELU6": Rule("free", 2, 3, clamp=(0, 6)),
    "RELU_N1_TO_1": Rule("free", 1, clamp=(-1, 1)),
    "RELU_0_TO_1": Rule("free", 1, clamp=(0, 1)),
    "LEAKY_RELU": Rule("free", 1, 2),
    "PRELU": Rule("free", 1),
    "ELU": Rule("free", 1),
    "GELU": Rule("free", 2, 2),
    "HARD_SWISH": Rule("free", 1),
    "LOGISTIC": Rule("fixed", 2, 3, output=(1 / 256, -128)),
    "SOFTMAX": Rule("fixed", 2, 3, output=(1 / 256, -128)),
    "TANH": Rule("fixed", 2, 3, output=(1 / 128, 0)),
    "L2_NORMALIZATION": Rule("fixed", output=(1 / 128, 0)),
    "LOG_SOFTMAX": Rule("fixed", output=(1 / 16, 127)),
    "AVERAGE_POOL_2D": Rule("same", 2, 3),
    "RESIZE_BILINEAR": Rule("same", 2, 4),
    "MAX_POOL_2D": Rule("move", 2, 3),
    "RESIZE_NEAREST_NEIGHBOR": Rule("move", 2, 4),
    "RESHAPE": Rule("move", 1, 1),
    "SQUEEZE": Rule("move", 1, 1),
    "EXPAND_DIMS": Rule("move", 1, 1),
    "TRANSPOSE": Rule("move", 2, 5),
    "PAD": Rule("move", 2, 3),
    "PADV2": Rule("move", 2, 3),
    "MIRROR_PAD": Rule("move", 2, 3),
    "TILE": Rule("move", 3, 3),
    "BROADCAST_TO": Rule("move", 3, 3),
    "FILL": Rule("move", 3, 3),
    "GATHER": Rule("move", 2, 4),
    "GATHER_ND": Rule("move", 1, 3),
    "SLICE": Rule("move", 2, 4),
    "STRIDED_SLICE": Rule("move", 2, 2),
    "SPLIT": Rule("move", 2, 4),
    "SPLIT_V": Rule("move", 2, 2),
    "CONCATENATION": Rule("move", 2, 3),
    "PACK": Rule("move", 2, 3),
    "UNPACK": Rule("move", 2, 4),
    "REVERSE_V2": Rule("move", 3, 1),
    "SELECT": Rule("move", 2, 1),
    "SELECT_V2": Rule("move", 1, 1),
    "DYNAMIC_UPDATE_SLICE": Rule("move", 1, 4),
    "MAXIMUM": Rule("move", 2, 4),
    "MINIMUM": Rule("move", 2, 4),
    "REDUCE_MAX": Rule("move", 2, 3),
    "REDUCE_MIN": Rule("move", 2, 3),
    "TOPK_V2": Rule("move", 2, 3),
    "DEPTH_TO_SPACE": Rule("move"),
    "SPACE_TO_DEPTH": Rule("move"),
    "SPACE_TO_BATCH_ND": Rule("move", 2, 4),
    "BATCH_TO_SPACE_ND": Rule("move", 2, 4),
    "ARG_MAX": Rule("index"),
    "ARG_MIN": Rule("index"),
    "SHAPE": Rule("index", 1, 1),
    "EQUAL": _COMPARISON,
    "NOT_EQUAL": _COMPARISON,
    "LESS": _COMPARISON,
    "LESS_EQUAL": _COMPARISON,
    "GREATER": _COMPARISON,
    "GREATER_EQUAL": _COMPARISON,
}


def scale_rule(op: Op) -> str | None:
    rule = RULES.get(op.kind)
    return rule.scale if rule else None


def filter_of(op: Op) -> Filter | None:
    rule = RULES.get(op.kind)
    return rule.filter if rule else None


def constant_filter(op: Op) -> Filter | None:
    """The op's filter row, if its weights and bias are float constants."""
    filter = filter_of(op)
    if filter is None:
        return None
    weights, bias = op.input(filter.index), op.optional_input(filter.bias)
    constant = weights.is_constant and (bias is None or bias.is_constant)
    return filter if constant and weights.is_float else None


def weight_axis(op: Op, filter: Filter) -> int:
    transposed = op.kind == "BATCH_MATMUL" and getattr(op.options, "adjY", False)
    return (-2 if transposed else filter.axis) % len(op.input(filter.index).shape)


def real_operands(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.operands if tensor.is_float]


def real_results(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.outputs if tensor.is_float]


def fused_activation(op: Op) -> int:
    return int(getattr(op.options, "fusedActivationFunction", 0))


def clamp_of(op: Op) -> tuple[float, float]:
    """The interval to which the op clips its result."""
    rule = RULES.get(op.kind)
    if rule and rule.clamp:
        return rule.clamp
    return ACTIVATION_RANGES.get(fused_activation(op), (-_INFINITY, _INFINITY))


def scalar_operand(op: Op) -> tuple[Tensor, float] | None:
    """The live operand and the number, for a binary op with a constant scalar."""
    for live, constant in (op.operands, op.operands[::-1]):
        scalar = constant.is_constant and constant.is_float and constant.size == 1
        if scalar and not live.is_constant and live.shape == op.output.shape:
            return live, float(constant.values.item())
    return None


def rounds(op: Op) -> bool:
    """Whether an integer op adds rounding error, and does not just pass codes on."""
    rule = RULES.get(op.kind)
    return rule is None or not (rule.scale == "move" or rule.clamp)


def shared_filters(model: Model) -> set[Tensor]:
    """Filters that several ops read. A changed copy for each would multiply the file's size."""
    filters = [op.input(1) for op in model.ops() if constant_filter(op)]
    filters += [
        op.input(0) for op in model.ops() if op.kind == "GATHER" and op.input(0).is_constant
    ]
    uses = Counter(id(tensor.data) for tensor in filters)
    return {tensor for tensor in filters if uses[id(tensor.data)] > 1}
