"""Finds the channels that can be scaled without changing a graph's function.

Every channel of every activation gets a number. Channels that must be scaled alike share one,
and those that cannot be scaled have PINNED.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quant.analysis.extremes import activations, channel_count
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ops.roles import (
    RULES,
    clamp_of,
    constant_filter,
    real_operands,
    real_results,
    scale_rule,
)

PINNED = 0

_FIRST_OPERAND = (
    *("RELU", "RELU6", "LEAKY_RELU", "PRELU", "ABS", "NEG", "AVERAGE_POOL_2D", "MAX_POOL_2D"),
    *("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"),
)
_ELEMENTWISE = ("ADD", "SUB", "MAXIMUM", "MINIMUM")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")


@dataclass(frozen=True)
class Absorber:
    """A constant operand that makes up for a tensor's factors, raised to `power`."""

    op: Op
    operand: int
    axis: int
    tensor: Tensor
    power: int


class Channels:
    """`numbers` has each activation's channels, and `absorbers` the constants that follow."""

    def __init__(self, subgraph: Subgraph, shared: set[Tensor]) -> None:
        """`shared` are the constants that must stay as they are."""
        self.shared = shared
        self.absorbers: list[Absorber] = []
        self.producers = subgraph.producers()
        self.numbers: dict[Tensor, Array] = {}
        count = 1
        for tensor in activations(subgraph):
            self.numbers[tensor] = np.arange(count, count + channel_count(tensor))
            count += channel_count(tensor)
        self.links: list[tuple[Array, Array]] = []
        for tensor in self.numbers:
            if (
                tensor in subgraph.inputs
                or tensor in subgraph.outputs
                or len(self.numbers[tensor]) < 2
            ):
                self._pin(tensor)
        for op in subgraph.ops:
            free = (
                self._follow(op)
                if clamp_of(op)[0] in (0, -np.inf) and op.kind != "RELU_0_TO_1"
                else []
            )
            if op.kind == "RELU_0_TO_1" or clamp_of(op)[0] == -1:
                free = self._filter_input(op)
            for tensor in (*real_operands(op), *real_results(op)):
                if tensor in self.numbers and tensor not in free:
                    self._pin(tensor)
        roots = _components(count, self.links)
        self.numbers = {tensor: roots[numbers] for tensor, numbers in self.numbers.items()}
        self.count = count

    def _pin(self, tensor: Tensor) -> None:
        self.links.append((self.numbers[tensor], np.full_like(self.numbers[tensor], PINNED)))

    def _link(self, source: Tensor, result: Tensor, start: int = 0) -> list[Tensor]:
        """Tie a tensor's channels to a run of another's."""
        numbers = self.numbers.get(source)
        run = self.numbers[result][start : start + source.shape[-1]] if source.shape else ()
        if numbers is None or len(numbers) != source.shape[-1] or len(run) != len(numbers):
            return []
        self.links.append((numbers, np.asarray(run)))
        return [source, result]

    def _follow(self, op: Op) -> list[Tensor]:
        """Record how factors pass through the op. Gives the tensors that it leaves free."""
        results = real_results(op)
        if not results or not all(tensor.shape for tensor in results):
            return []
        if any(t in self.shared or t.trained for t in op.operands if t.is_float):
            return []
        if constant_filter(op) and op.kind not in ("BATCH_MATMUL", "EMBEDDING_LOOKUP"):
            return self._filter_input(op) + self._filter_output(op)
        if op.kind in _ELEMENTWISE:
            return self._elementwise(op)
        if op.kind == "MUL":
            return self._product(op)
        if op.kind == "CONCATENATION":
            return self._concatenation(op)
        if op.kind == "GATHER" and op.input(0).is_constant and self._keeps_channels(op):
            self.absorbers.append(Absorber(op, 0, -1, op.output, 1))
            return [op.output]
        source = op.input(0)
        if op.kind == "PAD" and op.input(1).is_constant:
            return self._link(source, op.output, int(op.input(1).values[-1, 0]))
        if op.kind in _RESHAPES and source in self.numbers:
            return self._flattening(source, op.output)
        return self._link(source, op.output) if self._keeps_channels(op) else []

    def _keeps_channels(self, op: Op) -> bool:
        source = op.input(0)
        last = len(source.shape) - 1
        if not source.shape or source.shape[-1] != op.output.shape[-1]:
            return False
        if op.kind in _FIRST_OPERAND:
            return True
        if op.kind == "GATHER":
            return op.options is not None and op.options.axis % (last + 1) != last
        if not all(tensor.is_constant for tensor in op.operands[1:]):
            return False
        if op.kind in _REDUCTIONS:
            return last not in np.ravel(op.input(1).values) % (last + 1)
        if op.kind == "TRANSPOSE":
            return bool(op.input(1).values[-1] % (last + 1) == last)
        if op.kind == "STRIDED_SLICE":
            drops_last = op.options.shrinkAxisMask >> last or op.options.ellipsisMask
            return not drops_last and bool((op.input(3).values > 0).all())
        return op.kind in ("SLICE", "MIRROR_PAD", "TILE")

    def _flattening(self, source: Tensor, result: Tensor) -> list[Tensor]:
        inner, outer = self.numbers[source], self.numbers[result]
        if (
            (len(inner),) != source.shape[-1:]
            or len(outer) != result.shape[-1]
            or len(outer) % len(inner)
        ):
            return []
        self.links.append((np.tile(inner, len(outer) // len(inner)), outer))
        return [source, result]

    def _filter_input(self, op: Op) -> list[Tensor]:
        filter = constant_filter(op)
        if filter is None or op.input(1) in self.shared or op.input(1).trained:
            return []
        source, weights = op.input(filter.source), op.input(filter.index)
        if len(self.numbers.get(source, ())) != weights.shape[-1]:  # groups, or a multiplier
            return []
        self.absorbers.append(Absorber(op, filter.index, -1, source, -1))
        return [source]

    def _filter_output(self, op: Op) -> list[Tensor]:
        filter = RULES[op.kind].filter
        assert filter is not None
        if len(self.numbers[op.output]) != op.input(filter.index).shape[filter.axis]:
            return []
        self.absorbers.append(Absorber(op, filter.index, filter.axis, op.output, 1))
        if filter.bias is not None and op.optional_input(filter.bias):
            self.absorbers.append(Absorber(op, filter.bias, -1, op.output, 1))
        return [op.output]

    def _elementwise(self, op: Op) -> list[Tensor]:
        live = [tensor for tensor in op.operands if not tensor.is_constant]
        bounds = scale_rule(op) == "move" and len(live) < 2  # its constant would share the grid
        if bounds or not all(self._has_channels_of(tensor, op.output) for tensor in live):
            return []
        self.absorbers += [
            Absorber(op, i, -1, op.output, 1) for i in (0, 1) if op.input(i).is_constant
        ]
        return [free for tensor in live for free in self._link(tensor, op.output)]

    def _has_channels_of(self, tensor: Tensor, result: Tensor) -> bool:
        return tensor in self.numbers and tensor.shape[-1:] == result.shape[-1:]

    def _product(self, op: Op) -> list[Tensor]:
        """One operand carries the factors. The other is a gate, which stays as it is."""

        def gate_likeness(tensor: Tensor) -> tuple[bool, int]:
            producer = self.producers.get(tensor)
            bounded = producer and (
                scale_rule(producer) == "fixed" or producer.kind == "RELU_0_TO_1"
            )
            return bool(bounded), -tensor.size

        carriers = [t for t in op.operands if self._has_channels_of(t, op.output)]
        if not carriers or op.inputs[0] is op.inputs[1]:
            return []
        return self._link(min(carriers, key=gate_likeness), op.output)

    def _concatenation(self, op: Op) -> list[Tensor]:
        along_channels = op.options.axis % len(op.output.shape) == len(op.output.shape) - 1
        sizes = [tensor.shape[-1] * along_channels for tensor in op.operands]
        starts = np.cumsum([0, *sizes[:-1]]).tolist()
        links = [
            self._link(t, op.output, start) for t, start in zip(op.operands, starts, strict=True)
        ]
        return [tensor for link in links for tensor in link] if all(links) else []

    def groups(self) -> Iterator[list[Tensor]]:
        """The sets of tensors that have free channels in common."""
        tensors = [tensor for tensor, numbers in self.numbers.items() if numbers.any()]
        free = [self.numbers[tensor][self.numbers[tensor] != PINNED] for tensor in tensors]
        roots = _components(self.count, [(numbers, numbers * 0 + numbers[0]) for numbers in free])
        groups: dict[int, list[Tensor]] = {}
        for tensor, numbers in zip(tensors, free, strict=True):
            groups.setdefault(int(roots[numbers[0]]), []).append(tensor)
        yield from groups.values()


def _components(count: int, links: list[tuple[Array, Array]]) -> Array:
    """For each number, the least one that links connect it to."""
    roots = np.arange(count)
    if not links:
        return roots
    first, second = (np.concatenate(side) for side in zip(*links, strict=True))
    while (roots[first] != roots[second]).any():
        pair = roots[first], roots[second]
        np.minimum.at(roots, np.maximum(*pair), np.minimum(*pair))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots
