"""LSTM, GRU and RNN, as loops over their gates. TFLite's fused ops cannot be given a state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.ops.calls import row, scan
from quant.importers.onnx.ops.elementwise import clamp, hard_sigmoid
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor

Activation = Callable[[Builder, Tensor], Tensor]

_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
_ACTIVATIONS = {"sigmoid": "LOGISTIC", "tanh": "TANH", "relu": "RELU"}


@dataclass
class _Cell:
    """One direction. `bias` is what cannot be added ahead of the loop."""

    node: Node
    recurrent: Tensor
    bias: Tensor | None
    peepholes: list[Tensor]
    activations: list[Activation]

    def gate(self, g: Builder, which: int, total: Tensor) -> Tensor:
        limit = self.node.attribute("clip", np.inf)
        return self.activations[which](g, clamp(g, total, -limit, limit))

    def rnn(self, g: Builder, projected: Tensor, hidden: Tensor) -> list[Tensor]:
        return [self.gate(g, 0, g.add(projected, g.dense(hidden, self.recurrent)))]

    def gru(self, g: Builder, projected: Tensor, hidden: Tensor) -> list[Tensor]:
        width = hidden.shape[1]
        inputs = g.split(projected, [width] * 3, 1)
        resets_late = self.node.attribute("linear_before_reset")
        early = self.recurrent if resets_late else g.slice(self.recurrent, {0: range(2 * width)})
        sums = g.split(g.dense(hidden, early, self.bias), [width] * (early.shape[0] // width), 1)
        update, reset = (self.gate(g, 0, g.add(inputs[i], sums[i])) for i in range(2))
        if resets_late:
            memory = g.mul(reset, sums[2])
        else:
            late = g.slice(self.recurrent, {0: range(2 * width, 3 * width)})
            memory = g.dense(g.mul(reset, hidden), late)
        fresh = self.gate(g, 1, g.add(inputs[2], memory))
        return [g.add(g.mul(update, hidden), g.mul(g.sub(1, update), fresh))]

    def lstm(self, g: Builder, projected: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
        total = g.add(projected, g.dense(hidden, self.recurrent))
        sums = g.split(total, [hidden.shape[1]] * 4, 1)  # input, output, forget, cell

        def gate(place: int, state: Tensor) -> Tensor:
            if not self.peepholes:
                return self.gate(g, 0, sums[place])
            return self.gate(g, 0, g.add(sums[place], g.mul(state, self.peepholes[place])))

        admit = gate(0, cell)
        forget = g.sub(1, admit) if self.node.attribute("input_forget") else gate(2, cell)
        cell = g.add(g.mul(forget, cell), g.mul(admit, self.gate(g, 1, sums[3])))
        return [g.mul(gate(1, cell), self.activations[2](g, cell)), cell]


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    names = node.attribute("activations") or _DEFAULTS[node.kind] * directions
    alphas, betas = (iter(node.attribute(f"activation_{n}", [])) for n in ("alpha", "beta"))

    def activation(name: str) -> Activation:
        if name.lower() == "hardsigmoid":
            alpha, beta = next(alphas, 0.2), next(betas, 0.5)
            return lambda g, x: hard_sigmoid(g, x, alpha, beta)
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"with the activation {name}")
        return lambda g, x: g.apply(_ACTIVATIONS[name.lower()], x)

    return map(activation, names)


def _direction(g: Builder, node: Node, place: int, activations: list[Activation]) -> list[Tensor]:
    """The hidden state at every step, and then the last states."""

    def own(index: int, axis: int = 0) -> Tensor | None:
        tensor = node.optional(index)
        return tensor and g.take(tensor, np.array(place), axis)

    layout = node.attribute("layout", 0)
    x, kernel, recurrent = g.move_axis(node.x, layout, 0), own(1), own(2)
    assert kernel and recurrent
    (count, batch, _), (rows, width) = x.shape, recurrent.shape
    bias, late_bias = g.split(own(3) or g.constant(np.zeros(2 * rows)), [rows] * 2, 0)
    keeps_apart = node.attribute("linear_before_reset")
    peepholes = own(7)
    cell = _Cell(
        node,
        recurrent,
        late_bias if keeps_apart else None,
        g.split(peepholes, [width] * 3, 0) if peepholes else [],
        activations,
    )
    projected = g.dense(x, kernel, bias if keeps_apart else g.add(bias, late_bias))
    zeros = g.constant(np.zeros((batch, width)))
    initial = [own(index, layout) or zeros for index in (5, 6)[: 1 + (node.kind == "LSTM")]]
    lengths = node.optional(4)
    if lengths and lengths.is_constant and (lengths.values == count).all():
        lengths = None

    def step(g: Builder, number: Tensor, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        after = getattr(cell, node.kind.lower())(g, row(g, projected, number), *states)
        if lengths is None:
            return after, after[:1] if node.wants(0) else []
        within = g.apply("GREATER", g.reshape(lengths, (batch, 1)), number)
        kept = [g.select(within, new, old) for new, old in zip(after, states, strict=True)]
        return kept, [g.select(within, after[0], 0)] if node.wants(0) else []

    backward = place or node.attribute("direction") == "reverse"
    states, stacks = scan(g, range(count)[:: -1 if backward else 1], initial, step)
    return [*(stacks or [zeros]), *states]


def _layer(g: Builder, node: Node) -> list[Tensor | None]:
    count, layout = node.input(1).shape[0], node.attribute("layout", 0)
    activations, each = list(_activations(node, count)), len(_DEFAULTS[node.kind])
    directions = [_direction(g, node, p, activations[p * each :]) for p in range(count)]
    sequences, *states = zip(*directions, strict=True)
    # Joined on the last axis, where the transpose that every exporter puts next wants them.
    joined = g.concat(sequences, -1)
    whole = g.reshape(joined, (*joined.shape[:-1], count, -1))
    order = (1, 0, 2, 3) if layout else (0, 2, 1, 3)
    hidden = g.transpose(whole, order) if node.wants(0) else None
    return [hidden, *(g.stack(state, layout) for state in states)]


CONVERTERS = dict.fromkeys(_DEFAULTS, Converter(_layer, floats=True, folds=False))
