"""Works back from the readers of each tensor to the orders in which they would like it."""

from __future__ import annotations

from collections import defaultdict

from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.roles import has_role
from quant.passes.layout.orders import Order, essential, permuted, plain, reshaped
from quant.passes.layout.rules import is_plain, rule_of


def axes_of(op: Op) -> Order | None:
    """Those of a TRANSPOSE that can be moved."""
    if op.kind != "TRANSPOSE" or not is_plain(op) or not op.input(1).is_constant:
        return None
    return tuple((op.input(1).values % len(op.output.shape)).tolist())


class Wishes:
    def __init__(self, subgraph: Subgraph) -> None:
        # Each tensor's orders are the keys of a dictionary, which keeps their sequence.
        self.orders: defaultdict[Tensor, dict[Order, None]] = defaultdict(dict)
        for output in subgraph.outputs:
            self.orders[output][plain(output.shape)] = None
        for op in reversed(subgraph.ops):
            for place, tensor in enumerate(op.inputs):
                if tensor and not tensor.is_constant:
                    self.orders[tensor] |= dict.fromkeys(self._at(op, place)[:4])

    def _at(self, op: Op, place: int) -> list[Order]:
        shape = op.input(place).shape
        later = [order for tensor in op.outputs for order in self.orders[tensor]]
        if axes := axes_of(op):
            return [permuted(axes, order) for order in later]
        if has_role(op, "reshape") and is_plain(op) and not place:
            return [found for o in later if (found := reshaped(op.output.shape, o, shape))]
        rule = rule_of(op)
        if rule is None or rule.last_stays or place not in rule.places(op):
            return [plain(shape)]
        return later if len(shape) == len(op.output.shape) and not rule.reduces else []

    def agreed(self, tensor: Tensor) -> Order | None:
        """The order that all of its readers would like, if there is one."""
        orders = list(self.orders[tensor])
        return orders[-1] if len({essential(tensor.shape, o) for o in orders}) == 1 else None
