"""The ops that can work on their operands in any order of axes, and how each is told of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.options import Concatenation, Gather, StridedSlice
from quant.ops.convolution import is_pointwise
from quant.ops.roles import filter_layout, is_elementwise
from quant.passes.layout.orders import Order, permuted

_REDUCING = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ALL", "REDUCE_ANY")


@dataclass(frozen=True)
class Rule:
    """`data` is the place of the operand that comes in the order, or None if all do.

    The constants at `axes` name axes, and those at `rows` have a row for each axis.
    """

    data: int | None = 0
    axes: tuple[int, ...] = ()
    rows: tuple[int, ...] = ()
    reduces: bool = False
    last_stays: bool = False
    applies: Callable[[Op], bool] = lambda op: True

    def places(self, op: Op) -> range:
        return range(len(op.inputs)) if self.data is None else range(self.data, self.data + 1)

    def rank(self, op: Op) -> int:
        return max(len(op.input(place).shape) for place in self.places(op))

    def dropped(self, op: Op) -> list[int]:
        """The axes that the result lacks."""
        if not self.reduces or len(op.output.shape) == self.rank(op):
            return []
        return sorted(set((op.input(1).values.ravel() % self.rank(op)).tolist()))


def _only_slices(op: Op) -> bool:
    options = op.options_as(StridedSlice)
    return not (options.ellipsis_mask or options.new_axis_mask or options.shrink_axis_mask)


def _picks_from_one_axis(op: Op) -> bool:
    return len(op.input(1).shape) == 1 and not op.options_as(Gather).batch_dims


_ON_ALL = Rule(data=None)
_RULES = {
    **dict.fromkeys((*_REDUCING, "ARG_MAX", "ARG_MIN"), Rule(axes=(1,), reduces=True)),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "TILE", "BROADCAST_TO"), Rule(rows=(1,))),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), Rule(last_stays=True)),
    **dict.fromkeys(("CUMSUM", "REVERSE_V2"), Rule(axes=(1,))),
    "CONCATENATION": _ON_ALL,
    "FAKE_QUANT": Rule(applies=lambda op: bool(op.trained_grid and op.trained_grid.axis is None)),
    "GATHER": Rule(applies=_picks_from_one_axis),
    "SLICE": Rule(rows=(1, 2)),
    "SPLIT": Rule(data=1, axes=(0,)),
    "SPLIT_V": Rule(axes=(2,)),
    "STRIDED_SLICE": Rule(rows=(1, 2, 3), applies=_only_slices),
}
_BY_LAYOUT: dict[str | None, Rule] = {
    "convolution": Rule(last_stays=True, applies=is_pointwise),
    "dense": Rule(
        last_stays=True, applies=lambda op: op.input(0).shape[:-1] == op.output.shape[:-1]
    ),
}


def is_plain(op: Op) -> bool:
    """Whether all of its tensors have known shapes, and hold plain numbers."""
    return all(
        t.size and not (t.open_shape or t.grid or t.sparsity or t.is_variable)
        for t in (*op.operands, *op.outputs)
    )


def rule_of(op: Op) -> Rule | None:
    rule = _ON_ALL if is_elementwise(op) else _RULES.get(op.kind, _BY_LAYOUT.get(filter_layout(op)))
    if rule is None or not is_plain(op) or not rule.applies(op):
        return None
    rank = rule.rank(op)
    told = all(op.input(place).is_constant for place in (*rule.axes, *rule.rows))
    fits = told and all(op.input(place).shape[:1] == (rank,) for place in rule.rows)
    return rule if fits and len(op.output.shape) + len(rule.dropped(op)) == rank else None


def reordered(op: Op, rule: Rule, order: Order) -> Op:
    """A copy whose constants and options suit data in this order."""
    inputs: list[Tensor | None] = list(op.inputs)
    for place in (*rule.axes, *rule.rows):
        values = op.input(place).values
        moved = np.argsort(order)[values] if place in rule.axes else values[list(order)]
        moved = np.sort(moved) if place in rule.axes and moved.ndim else moved
        inputs[place] = op.input(place).with_values(np.asarray(moved, values.dtype))
    options = op.options
    if op.kind in ("CONCATENATION", "GATHER"):
        named = op.options_as(Gather) if op.kind == "GATHER" else op.options_as(Concatenation)
        options = replace(named, axis=order.index(named.axis % len(order)))
    elif isinstance(options, StridedSlice):
        begin, end = (_mask(mask, order) for mask in (options.begin_mask, options.end_mask))
        options = replace(options, begin_mask=begin, end_mask=end)
    return replace(op, inputs=inputs, options=options)


def _mask(mask: int, order: Order) -> int:
    bits = permuted([mask >> axis & 1 for axis in range(len(order))], order)
    return sum(bit << place for place, bit in enumerate(bits))
