"""The algebra of axis orders. An order lists a tensor's axes as they lie in memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from math import prod
from typing import TypeVar

from quant.ir.graph import Shape

Order = tuple[int, ...]
Item = TypeVar("Item")

CHANNELS_LAST: Order = (0, 2, 3, 1)


def plain(shape: Shape) -> Order:
    return tuple(range(len(shape)))


def permuted(items: Sequence[Item], order: Iterable[int]) -> tuple[Item, ...]:
    return tuple(items[axis] for axis in order)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def essential(shape: Shape, order: Order) -> Order:
    """The order less the axes of size 1, whose places make no difference in memory."""
    return tuple(axis for axis in order if shape[axis] != 1)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def simplest(shape: Shape, order: Order) -> tuple[Shape, Order]:
    """The same transposition with the fewest axes: neighbours that stay together are merged."""
    kept = essential(shape, order)
    ranks = sorted(kept)
    steps = groupby(enumerate(kept), lambda pair: ranks.index(pair[1]) - pair[0])
    runs = [[axis for _, axis in run] for _, run in steps]
    stored = sorted(runs)
    return tuple(prod(permuted(shape, run)) for run in stored), tuple(map(stored.index, runs))


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of axes that a reshape turns into each other, less the axes of size 1."""
    olds, news = (list(essential(shape, plain(shape))) for shape in (old, new))
    groups = []
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while (left := prod(permuted(old, before))) != (right := prod(permuted(new, after))):
            (before if left < right else after).append((olds if left < right else news).pop(0))
        groups.append((before, after))
    return groups


def gathered(old: Shape, order: Order, new: Shape) -> Order:
    """The nearest order in which a tensor can be reshaped without moving its values."""
    groups = sorted(_groups(old, new), key=lambda group: max(map(order.index, group[0])))
    return _completed(old, [axis for before, _ in groups for axis in before])


def reshaped(old: Shape, order: Order, new: Shape) -> Order | None:
    """The order of a reshaped tensor in the same memory, or None if its values must move."""
    if old == new:
        return order
    if len(old) == len(new) == 4:  # converters write these transposes as reshapes where they can
        for turn in (CHANNELS_LAST, inverse(CHANNELS_LAST)):
            if permuted(old, turn) == new and essential(old, turn) == essential(old, plain(old)):
                return permuted(inverse(turn), order)
    groups = sorted(_groups(old, new), key=lambda group: order.index(group[0][0]))
    if tuple(axis for before, _ in groups for axis in before) != essential(old, order):
        return None
    return _completed(new, [axis for _, after in groups for axis in after])


def _completed(shape: Shape, axes: list[int]) -> Order:
    """With the axes of size 1 put where they leave the batch first and the channels last."""
    if axes == sorted(axes):
        return plain(shape)
    ones = [axis for axis, size in enumerate(shape) if size == 1]
    leading = [axis for axis in ones if axis < min(axes)]
    return (*leading, *axes[:-1], *ones[len(leading) :], axes[-1])
