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
from quant.ops.definition import ChannelMap, Filter
from quant.ops.registry import definition
from quant.ops.roles import (
    clamp_of,
    constant_filter,
    has_role,
    real_operands,
    real_results,
)

PINNED = 0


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
            free = self._follow(op)
            for tensor in (*real_operands(op), *real_results(op)):
                if tensor in self.numbers and tensor not in free:
                    self._pin(tensor)
        roots = _components(count, self.links)
        self.numbers = {tensor: roots[numbers] for tensor, numbers in self.numbers.items()}
        self.count = count

    def _pin(self, tensor: Tensor) -> None:
        self.links.append((self.numbers[tensor], np.full_like(self.numbers[tensor], PINNED)))

    def _link(self, source: Tensor, result: Tensor, start: int) -> bool:
        """Tie a tensor's channels to a run of another's, if each has a number of its own."""
        numbers = self.numbers[source]
        run = self.numbers[result][start : start + len(numbers)]
        if fits := (len(numbers),) == source.shape[-1:] == (len(run),):
            self.links.append((numbers, run))
        return fits

    def _follow(self, op: Op) -> list[Tensor]:
        """Record how factors pass through the op. Gives the tensors that it leaves free."""
        if clamp_of(op)[1] == 1:  # its bounds are what it is for, so they cannot be scaled away
            return self._filter_input(op)
        results = real_results(op)
        if not results or not all(tensor.shape for tensor in results):
            return []
        if any(t in self.shared or t.trained for t in op.operands if t.is_float):
            return []
        if (filter := constant_filter(op)) and filter.layout not in ("batched", "table"):
            return self._filter_input(op) + self._filter_output(op, filter)
        passage = definition(op).channels(op)
        return self._through(op, passage) if passage else []

    def _through(self, op: Op, passage: ChannelMap) -> list[Tensor]:
        carriers = passage.carriers
        if passage.any_one:
            carriers = [min(carriers, key=lambda carrier: self._gate_likeness(carrier[0]))]
        if not all(tensor in self.numbers for tensor, _ in carriers):
            return []
        if passage.repeated:
            return self._flattening(carriers[0][0], op.output)
        if not all(self._link(tensor, op.output, start) for tensor, start in carriers):
            return []
        self.absorbers += [Absorber(op, place, -1, op.output, 1) for place in passage.constants]
        return [op.output, *(tensor for tensor, _ in carriers)]

    def _gate_likeness(self, tensor: Tensor) -> tuple[bool, int]:
        """Of a product's operands, one carries the factors, and the gate stays as it is."""
        producer = self.producers.get(tensor)
        return producer is not None and has_role(producer, "gate"), -tensor.size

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

    def _filter_output(self, op: Op, filter: Filter) -> list[Tensor]:
        if len(self.numbers[op.output]) != op.input(filter.index).shape[filter.axis]:
            return []
        self.absorbers.append(Absorber(op, filter.index, filter.axis, op.output, 1))
        if filter.bias is not None and op.optional_input(filter.bias):
            self.absorbers.append(Absorber(op, filter.bias, -1, op.output, 1))
        return [op.output]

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
