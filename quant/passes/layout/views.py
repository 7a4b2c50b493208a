"""Tensors as views of others, so that values move only when an op needs them in another order."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from quant.ir.graph import Op, Shape, Tensor
from quant.passes.layout.orders import Order, inverse, permuted, plain, simplest

_MAX_KEPT_RANK = 4  # what every runtime transposes; more axes are merged where they can be


@dataclass(frozen=True)
class View:
    """The values of a tensor of this shape lie in `buffer`, with its axes in this order."""

    buffer: Tensor
    shape: Shape
    order: Order

    def transposed(self, axes: Order) -> View:
        return View(self.buffer, permuted(self.shape, axes), permuted(inverse(axes), self.order))

    def with_rank(self, rank: int) -> View:
        """With the leading axes that broadcasting gives it."""
        added = rank - len(self.shape)
        order = (*range(added), *(axis + added for axis in self.order))
        return View(self.buffer, (1,) * added + self.shape, order)

    def transposition(self, order: Order) -> tuple[Shape, Order]:
        """The buffer's shape, and the transposition of that which gives another order."""
        return permuted(self.shape, self.order), permuted(inverse(self.order), order)


class Buffers:
    """Appends the transposes and reshapes that are asked for to `ops`, each only once."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self._made: dict[tuple[Tensor, Shape, Order], Tensor] = {}

    def cost(self, view: View, order: Order) -> int:
        """How many values would move."""
        shape, axes = simplest(*view.transposition(order))
        is_free = len(axes) < 2 or (view.buffer, shape, axes) in self._made
        return 0 if is_free or view.buffer.is_constant else view.buffer.size

    def ordered(self, view: View, order: Order, name: str) -> View:
        stored, turn = view.transposition(order)
        shape, axes = simplest(stored, turn)
        if len(axes) < 2:
            return View(view.buffer, view.shape, order)
        key = view.buffer, shape, axes
        if key not in self._made:
            shape, axes = (stored, turn) if len(stored) <= _MAX_KEPT_RANK else (shape, axes)
            source = self.shaped(view.buffer, shape, name)
            self._made[key] = self._add("TRANSPOSE", source, axes, permuted(shape, axes), name)
        return View(self._made[key], view.shape, order)

    def shaped(self, buffer: Tensor, shape: Shape, name: str) -> Tensor:
        if buffer.shape == shape:
            return buffer
        if (key := (buffer, shape, ())) not in self._made:
            self._made[key] = self._add("RESHAPE", buffer, shape, shape, name)
        return self._made[key]

    def _add(
        self, kind: str, x: Tensor, numbers: tuple[int, ...], shape: Shape, name: str
    ) -> Tensor:
        name = f"{name}/{kind.lower()}{len(self.ops)}"
        if x.weight is None:
            operand = Tensor.constant(f"{name}/operand", numbers, "int32")
            self.ops.append(Op(kind, [x, operand], [Tensor(name, shape, x.dtype)]))
            return self.ops[-1].output
        weight = x.weight.derived(
            (kind, x.shape, numbers),
            lambda v: v.reshape(shape) if kind == "RESHAPE" else np.transpose(v, numbers).copy(),
        )
        # A grid with one scale suits any shape.
        trained = x.trained if x.trained and x.trained.scale.size == 1 else None
        return replace(x, shape=shape, weight=weight, trained=trained and replace(trained, axis=0))


def itself(tensor: Tensor) -> View:
    return View(tensor, tensor.shape, plain(tensor.shape))
