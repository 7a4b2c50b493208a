"""A model's task: the metrics that its outputs have to hold under."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from quant.evaluate.metrics.base import Metric, Outputs, as_real
from quant.evaluate.metrics.scores import Scores
from quant.evaluate.metrics.values import Values
from quant.ir.grid import Array


@dataclass
class Task:
    """Of one signature. `states` maps outputs to the inputs that they are fed to."""

    metrics: list[Metric]
    states: dict[int, int] = field(default_factory=dict)
    guides: list[Metric] = field(default_factory=list)
    on_noise: bool = False  # the signature has no data

    def directions(self, outputs: Outputs, random: np.random.Generator) -> dict[int, Array]:
        """By output, a random vector whose product with a small error, squared, is its loss."""
        found: dict[int, Array] = {}
        outputs = list(map(as_real, outputs))
        for metric in (*self.metrics, *self.guides):
            for part, values in metric.directions(outputs, random):
                whole = found.setdefault(part.place, np.zeros_like(outputs[part.place], order="C"))
                part.add_to(whole, values)
        return found

    def floors(self) -> dict[int, float]:
        """By output, the value under which no metric looks."""
        return {
            m.part.place: m.floor
            for m in self.metrics
            if isinstance(m, Values) and m.floor > -np.inf and not m.part.name
        }

    def logits(self) -> set[int]:
        """The outputs that may get a threshold near zero."""
        return {m.part.place for m in self.metrics if isinstance(m, Scores) and m.link == "sigmoid"}
