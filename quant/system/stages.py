"""Reports a job's progress, and times its stages."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quant.api.requests import Progress

# The fraction of the job at which each stage starts and ends.
_SPANS = {
    "load": (0.0, 0.05),
    "clean": (0.05, 0.08),
    "calibrate": (0.08, 0.4),
    "improve": (0.4, 0.85),
    "lower": (0.85, 0.88),
    "check": (0.88, 0.9),
    "compare": (0.9, 0.97),
    "report": (0.97, 1.0),
}


class Stages:
    """Stages may nest and repeat. The fraction never falls, and time counts for the innermost."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.seconds: dict[str, float] = {}
        self.open: list[str] = []
        self.since = time.perf_counter()
        self.shown = ("", 0.0)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[Callable[[float], None]]:
        """Yields a function that takes the finished fraction of this stage."""
        self._book()
        self.open.append(stage)
        self._advance(0.0)
        yield self._advance
        self._book()
        self.open.pop()

    def _book(self) -> None:
        now = time.perf_counter()
        if self.open:
            self.seconds[self.open[-1]] = self.seconds.get(self.open[-1], 0.0) + now - self.since
        self.since = now

    def _advance(self, done: float) -> None:
        stage = self.open[0]
        start, end = _SPANS[stage]
        fraction = max(round(start + (end - start) * done, 2), self.shown[1])
        if (stage, fraction) != self.shown:
            self.shown = stage, fraction
            self.progress(stage, fraction)
