"""The form of what is known about an op. The modules beside this one fill it in, by family."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.ir.grid import Array, Grid, Range
from quant.ir.options import Options
from quant.ir.precision import Precision

Role = Literal[
    "arithmetic",  # ADD, SUB and MUL, which keep whole numbers whole
    "block",  # several ops as one, which legalizing spells by its last rewrite if by no other
    "bound",  # MAXIMUM and MINIMUM
    "branch",
    "bulk weights",  # a layer whose weights are worth 4 bits: many bytes, and little error each
    "cast",
    "comparison",
    "composite",
    "conversion",  # between codes and real values, or between two grids
    "difference",
    "equality",
    "fuses",  # its kernel applies a clamp for free
    "gate",  # its result is bounded, and usually multiplies another tensor
    "impure",  # equal operands do not make equal results
    "initializer",
    "join",
    "linear",  # in its first operand
    "loop",
    "needs codes",  # its integer form has no float twin with the same operands
    "product",
    "quick when dynamic",  # XNNPACK runs it fast with inputs that are quantized at run time
    "quotient",
    "reads bits",  # it takes a quantized operand for plain numbers
    "reads state",
    "reshape",  # the same values in the same order
    "selects",  # it picks or orders rows by their values
    "sigmoid",
    "softmax",
    "sum",  # along axes, or a mean
    "transposition",
    "updates slice",
    "swish",  # it is x times a gate of x, or may be that gate
    "writes state",
]

# The results' shapes, for operands of fixed shapes.
ShapeRule = Callable[[Op], list[Shape]]
# Takes the op, the gradient of its result, the result, and its operands' values. Gives the
# gradients of the first so many operands. Only their size matters, so some are approximate.
Gradient = Callable[[Op, Array, Array, list[Array]], list[Array | None]]
# Other ops that compute the same, or None if this op is not of the form that it knows.
Spelling = Callable[[Op], list[Op] | None]
# Tells whether an op's result cannot be negative, given the same test for its operands.
SignRule = Callable[[Op, Callable[[Tensor], bool]], bool]


class ComputedAtRunTime(Exception):
    """A shape depends on values that are not constant."""


@dataclass(frozen=True, kw_only=True)
class Filter:
    """Where an op keeps its weights, and the widths in bits that its kernels get right.

    Other widths load and run on some kernels, and give wrong numbers.
    """

    layout: Literal["dense", "convolution", "depthwise", "transposed", "batched", "table"]
    axis: int  # of the output channels
    int8: tuple[int, ...]
    int16: tuple[int, ...]
    hybrid: tuple[int, ...]  # with float activations
    rank: int | None = None
    index: int = 1
    bias: int | None = None
    source: int = 0  # the operand that the weights multiply

    def widths(self, activations: str) -> tuple[int, ...]:
        return {"int8": self.int8, "int16": self.int16}.get(activations, self.hybrid)

    def is_constant_in(self, op: Op) -> bool:
        """Whether the op's weights and bias are float constants."""
        weights, bias = op.input(self.index), op.optional_input(self.bias)
        return weights.is_constant and weights.is_float and (bias is None or bias.is_constant)


@dataclass(frozen=True, kw_only=True)
class IntegerKernel:
    """What the op's integer kernel requires (tflite/kernels, tfl_ops.td and op_version.cc).

    `scale` says how the result's grid relates to the operands'. free: any grid. same: one grid
    on all real-valued operands and results. move: the same, and the results are picked from the
    operands. fixed: `output`. index: the result is not real.
    """

    scale: Literal["free", "same", "move", "fixed", "index"]
    int8_version: int = 2
    int16_version: int | None = None  # None: no int16 kernel, or a wrong one
    # The later versions that some uses need, each with whether this op is such a use.
    features: Callable[[Op], list[tuple[int, bool]]] = lambda op: []
    output: tuple[float, int] | None = None  # the int8 scale and zero point
    any_int8_output: bool = False  # LiteRT does not insist on `output`, though devices do
    rescale: Literal["product", "each"] | None = None  # which ratio MAX_RESCALE bounds
    input_steps: Range = (0.0, np.inf)  # outside these, the op is better off in float
    mixes_types: bool = False
    # The op has no kernel, and is written as a lookup in a table of this function, by int8 codes.
    tabulated: Callable[[Array], Array] | None = None

    @property
    def shares_grid(self) -> bool:
        return self.scale in ("same", "move")

    def output_grid(self, dtype: str) -> Grid | None:
        if self.output is None:
            return None
        return Grid.full(dtype, *self.output) if dtype == "int8" else Grid.full(dtype, 2.0**-15)


@dataclass(frozen=True)
class ChannelMap:
    """How a factor for each channel of the last axis passes through an op, unchanged."""

    carriers: Sequence[tuple[Tensor, int]] = ()  # operands, and where their channels land
    constants: Sequence[int] = ()  # the operands to scale along with the result
    repeated: bool = False  # the carrier's channels recur all along the result's
    any_one: bool = False  # one carrier is enough, and the others stay as they are


@dataclass(frozen=True)
class Domain:
    """The values that make sense at an operand."""

    positive: bool = False
    rows: int | None = None  # they index so many rows
    strict: bool = False  # a value past those stops the interpreter
    sizes: Shape | None = None  # they are these sizes of the result
    added: bool = False


@dataclass(frozen=True)
class Sight:
    """What an op is told when it is asked which of an operand's values it can tell apart."""

    result: Range  # what its own readers can
    reach: float  # 1 for the precision of int8, and 2 for that of int16
    span: Callable[[Tensor], Range]
    weakest_peak: Callable[[Tensor], float | None]


@dataclass(frozen=True)
class Rewrite:
    """A spelling that beats the op's own kernel at some precisions."""

    spell: Spelling
    when: Callable[[Precision], bool] = lambda precision: True
    adds_rounding: bool = False  # which would show before a trained grid
    needs_equalization: bool = False  # its further ops pay only if that follows


@dataclass(frozen=True, kw_only=True)
class OpDef:
    """`shape` and `gradient` have no default, so that neither is forgotten."""

    shape: ShapeRule | None  # None where a subgraph or a plug-in decides
    # by position: it only moves values, so LiteRT is asked where each one goes.
    gradient: Gradient | Literal["by position"] | None
    options: type[Options] | None = None
    roles: tuple[Role, ...] = ()
    first_version: int = 1  # the lowest that LiteRT's resolver has (register.cc)
    integer: IntegerKernel | None = None
    filter: Filter | None = None
    table: int | None = None  # the operand that it looks rows up in
    clamp: Range | None = None  # it only clips to this
    channels: Callable[[Op], ChannelMap | None] = lambda op: None
    visible: Callable[[Op, Tensor, Sight], Range] | None = None
    non_negative: SignRule | None = None
    domain: Callable[[Op, int], Domain | None] = lambda op, place: None
    # Whether its result holds all or some of its first operand's values, or stays near any's.
    carries: Literal["all", "some", "near"] | None = None
    # What is wrong with its quantized form, in a file that another tool wrote.
    unsound: Callable[[Op], str | None] = lambda op: None
    rewrites: tuple[Rewrite, ...] = ()
    fallbacks: tuple[Spelling, ...] = ()  # tried in order, for a device that lacks the op
