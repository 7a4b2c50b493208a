"""Cancels transposes, by running each op that does not mind in the order its operands have.

A TRANSPOSE or a RESHAPE only makes a new view. Values move when an op needs an order that they
are not in, so the two transposes between neighbouring convolutions never happen.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.ir.edit import prune, sole_consumers
from quant.ir.graph import Op, Shape, Subgraph, Tensor
from quant.ops.chain import identity
from quant.ops.roles import constant_filter, filter_layout, has_role, is_elementwise
from quant.passes.layout.orders import Order, gathered, permuted, plain, reshaped, squeezed
from quant.passes.layout.rules import Rule, is_plain, reordered, rule_of
from quant.passes.layout.views import Buffers, View, itself
from quant.passes.layout.wishes import Wishes, axes_of


def cancel_transposes(subgraph: Subgraph, always: bool = False) -> None:
    """Unless told `always`, it leaves a graph alone in which no fewer values would move."""
    if always or _moved(subgraph.ops):
        ops = Rewriter(subgraph).ops()
        if always or _moved(ops) < _moved(subgraph.ops):
            subgraph.ops = ops


def _moved(ops: list[Op]) -> int:
    return sum(op.output.size for op in ops if op.kind == "TRANSPOSE")


class Rewriter:
    """Changes nothing in the subgraph. `views` tells in which order each tensor came to be."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.subgraph = subgraph
        self.wishes = Wishes(subgraph)
        self.sole = sole_consumers(subgraph)
        self.buffers = Buffers()
        self.views: dict[Tensor, View] = {}
        self.weights: dict[Op, Tensor] = {}  # for dense layers that read an image in another order
        for tensor in subgraph.inputs:
            # One transpose at the start serves every branch.
            if not tensor.open_shape and (wish := self.wishes.agreed(tensor)):
                self.views[tensor] = self.buffers.ordered(itself(tensor), wish, tensor.name)
        for op in subgraph.ops:
            self._visit(op)

    def ops(self) -> list[Op]:
        """The new ops, which write the subgraph's own outputs."""
        outputs, ops = self.subgraph.outputs, self.buffers.ops
        found = {tensor: self._plain(tensor) for tensor in outputs}
        free = {tensor for op in ops for tensor in op.outputs}.difference(outputs)
        renamed: dict[Tensor, Tensor] = {}
        for output, tensor in found.items():
            if tensor in free and tensor not in renamed:
                renamed[tensor] = output
            elif tensor is not output:
                ops += identity(tensor, output)
        for op in ops:
            op.inputs = [tensor and renamed.get(tensor, tensor) for tensor in op.inputs]
            op.outputs = [renamed.get(tensor, tensor) for tensor in op.outputs]
        rewritten = replace(self.subgraph, ops=ops)
        prune(rewritten)
        return rewritten.ops

    def _view(self, tensor: Tensor) -> View:
        return self.views.get(tensor) or itself(tensor)

    def _plain(self, tensor: Tensor) -> Tensor:
        if tensor not in self.views:
            return tensor
        view = self.buffers.ordered(self.views[tensor], plain(tensor.shape), tensor.name)
        return self.buffers.shaped(view.buffer, tensor.shape, tensor.name)

    def _visit(self, op: Op) -> None:
        if op in self.weights:
            op = replace(op, inputs=[op.input(0), self.weights[op], *op.inputs[2:]])
        is_live = not all(tensor.is_constant for tensor in op.operands[:1])
        if is_live and (axes := axes_of(op)):
            self.views[op.output] = self._view(op.input(0)).transposed(axes)
        elif is_live and has_role(op, "reshape") and is_plain(op):
            self.views[op.output] = self._reshaped(op)
        elif (rule := rule_of(op)) and any(tensor in self.views for tensor in op.operands):
            self._in_best_order(op, rule)
        else:
            inputs = [tensor and self._plain(tensor) for tensor in op.inputs]
            self.buffers.ops.append(replace(op, inputs=inputs, outputs=list(op.outputs)))

    def _reshaped(self, op: Op) -> View:
        view, shape = self._view(op.input(0)), op.output.shape
        if (order := reshaped(view.shape, view.order, shape)) is not None:
            return View(view.buffer, shape, order)
        if self._reorder_columns(op, view):
            return View(view.buffer, shape, plain(shape))
        wish = self.wishes.agreed(op.output)
        before = (wish and reshaped(shape, wish, view.shape)) or gathered(
            view.shape, view.order, shape
        )
        view = self.buffers.ordered(view, before, op.name)
        return View(view.buffer, shape, reshaped(view.shape, before, shape) or plain(shape))

    def _reorder_columns(self, flatten: Op, view: View) -> bool:
        """A dense layer can read a flattened image as it lies, if its weights are moved to suit."""
        reader = self.sole.get(flatten.output)
        while reader and reader.trained_grid and rule_of(reader):
            reader = self.sole.get(reader.output)
        if not reader or filter_layout(reader) != "dense" or not constant_filter(reader):
            return False
        weights, count = reader.input(1), view.buffer.size
        places = np.arange(count).reshape(view.shape).transpose(view.order)
        rows = places.reshape(-1, weights.shape[1])
        starts = np.arange(0, count, weights.shape[1])[:, None]
        by_column = weights.trained and not weights.trained.varies_only_along(0)
        if by_column or (rows != rows[0] + starts).any():
            return False
        assert weights.weight
        moved = weights.weight.derived(rows[0].tobytes(), lambda values: values.take(rows[0], 1))
        self.weights[reader] = replace(weights, weight=moved)
        return True

    def _in_best_order(self, op: Op, rule: Rule) -> None:
        rank = rule.rank(op)
        views = {place: self._view(op.input(place)).with_rank(rank) for place in rule.places(op)}
        live = [view for view in views.values() if not view.buffer.is_constant]
        live.sort(key=lambda view: -view.buffer.size)
        order = self._best_order(op, rule, live)
        new = reordered(op, rule, order)
        for place, view in views.items():
            views[place] = self.buffers.ordered(view, order, op.input(place).name)
        axes = [axis for axis in order if axis not in rule.dropped(op)]
        result_order = tuple(map(sorted(axes).index, axes))
        frame = self._frame(op, list(views.values()), order)
        for place, tensor in enumerate(new.inputs):
            if place in views:
                new.inputs[place] = self._operand(op, place, views[place], frame)
            elif tensor:
                new.inputs[place] = self._plain(tensor)
        new.outputs = []
        for tensor in op.outputs:
            shape = frame or permuted(tensor.shape, result_order)
            is_same = shape == tensor.shape and result_order == plain(shape)
            new.outputs.append(tensor if is_same else self._stand_in(tensor, shape))
            if not is_same:
                self.views[tensor] = View(new.outputs[-1], tensor.shape, result_order)
        new.origin = op.origin if new.name == op.name else op.layer
        self.buffers.ops.append(new)

    def _stand_in(self, tensor: Tensor, shape: Shape) -> Tensor:
        suffix = "/channels_last" if tensor in self.subgraph.outputs else ""
        return replace(tensor, name=tensor.name + suffix, shape=shape)

    def _best_order(self, op: Op, rule: Rule, live: list[View]) -> Order:
        as_given = tuple(range(rule.rank(op)))
        orders = [*(view.order for view in live), as_given]
        if rule.last_stays:
            orders = [as_given, *(order for order in orders if order[-1:] == as_given[-1:])]
        elif (wish := self.wishes.agreed(op.output)) and len(wish) == len(as_given):
            # One operand alone keeps its order, and so stays next to the op that it can fuse with.
            orders.insert(len(live) == 1, wish)
        return min(orders, key=lambda order: sum(self.buffers.cost(view, order) for view in live))

    def _frame(self, op: Op, views: list[View], order: Order) -> Shape | None:
        """An operand's own shape, if an elementwise op can work in it and so spare a reshape.

        A signal is then an image of one row from one convolution to the next.
        """
        live = [tensor for tensor in op.operands if not tensor.is_constant]
        is_alone = len(live) == 1 and live[0] in self.sole
        if not (is_elementwise(op) or op.trained_grid) or not (
            is_alone or order != plain(op.output.shape)
        ):
            return None
        wanted = squeezed(permuted(op.output.shape, order))
        shapes = (view.buffer.shape for view in views if not view.buffer.is_constant)
        return next(
            (shape for shape in shapes if squeezed(shape) == wanted and len(shape) <= 4), None
        )

    def _operand(self, op: Op, place: int, view: View, frame: Shape | None) -> Tensor:
        shape = permuted(view.shape, view.order)
        if frame:
            full = permuted(op.output.shape, view.order)
            sides = iter(side for side, size in zip(shape, full, strict=True) if size != 1)
            shape = tuple(1 if size == 1 else next(sides) for size in frame)
        rank = len(op.input(place).shape)
        # What did not broadcast must not start to, since ADD_N and SELECT cannot.
        if is_elementwise(op) and op.input(place).shape != op.output.shape:
            # Broadcasting adds leading axes again, and XNNPACK wants a slope per channel bare.
            least = min(rank, 1) if view.buffer.is_constant else rank
            while len(shape) > least and shape[0] == 1 and self._is_smaller(op, place):
                shape = shape[1:]
        return self.buffers.shaped(view.buffer, shape, op.input(place).name)

    def _is_smaller(self, op: Op, place: int) -> bool:
        """Whether another operand is sure to give the result its rank."""
        rank, own = len(op.output.shape), op.input(place)
        others = [t for t in op.operands if not t.is_constant and len(t.shape) == rank]
        return bool(others) and own not in others
