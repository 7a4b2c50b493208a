"""The least s-t cut of a network whose source edges only grow (Gallo, Grigoriadis and Tarjan).

The flow is kept from one cut to the next, so a whole sweep costs little more than one cut. Each
source side contains the one before.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from itertools import pairwise

SOURCE, SINK = "source", "sink"
_EMPTY = 1e-9


class Network:
    """Any hashable value is a node."""

    def __init__(self) -> None:
        self.spare: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def add(self, tail: Hashable, head: Hashable, capacity: float = float("inf")) -> None:
        """Raise what it costs to have `tail` on the source's side and `head` on the sink's."""
        self.spare[tail][head] = self.spare[tail].get(head, 0.0) + capacity
        self.spare[head].setdefault(tail, 0.0)

    def source_side(self) -> set[Hashable]:
        """The smallest source side of a least cut, by Dinic's algorithm."""
        while SINK in (levels := self._levels()):
            self._saturate(levels)
        return set(levels)

    def _levels(self) -> dict[Hashable, int]:
        levels: dict[Hashable, int] = {SOURCE: 0}
        queue: list[Hashable] = [SOURCE]
        for tail in queue:
            for head, spare in self.spare[tail].items() if tail != SINK else ():
                if spare > _EMPTY and head not in levels:
                    levels[head] = levels[tail] + 1
                    queue.append(head)
        return levels

    def _saturate(self, levels: dict[Hashable, int]) -> None:
        """Push flow until every path that climbs one level at a time is blocked."""
        onward = {
            tail: [head for head in self.spare[tail] if levels.get(head) == level + 1]
            for tail, level in levels.items()
        }
        path: list[Hashable] = [SOURCE]
        while path:
            tail = path[-1]
            if tail == SINK:
                edges = list(pairwise(path))
                flow = min(self.spare[tail][head] for tail, head in edges)
                for tail, head in edges:
                    self.spare[tail][head] -= flow
                    self.spare[head][tail] += flow
                del path[1:]
            elif not onward[tail]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif self.spare[tail][onward[tail][-1]] > _EMPTY:
                path.append(onward[tail][-1])
            else:
                onward[tail].pop()
