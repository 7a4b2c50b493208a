"""Tells when further shuffled samples have stopped widening a model's ranges."""

from __future__ import annotations

import numpy as np

from quant.analysis.budget import run_cost
from quant.ir.graph import Subgraph
from quant.ir.grid import Array

# Samples are always run up to this many multiplications, which is all of them for a small model.
_FREE_WORK = 1e10
_LEAST_SAMPLES, _ROUND = 32, 16
# Over one round. Both are well within the headroom that effort `fast` leaves.
_MEAN_GROWTH, _MOST_GROWTH = 1.03, 1.5


class Settling:
    def __init__(self, subgraph: Subgraph) -> None:
        self.least = max(_FREE_WORK / run_cost(subgraph), _LEAST_SAMPLES)
        self.count = 0
        self.reach: Array = np.zeros(1)
        self.widths: Array = np.zeros(1)

    def has_settled(self, ends: Array) -> bool:
        """Takes one more sample: how far each tensor reaches below zero, and above."""
        self.count += 1
        self.reach = np.maximum(self.reach, np.nan_to_num(ends, posinf=0))
        if self.count % _ROUND:
            return False
        before, self.widths = self.widths, self.reach.sum(axis=0, dtype=np.float64) + 1e-30
        growth = self.widths / np.maximum(before, 1e-30)
        steady = growth.mean() < _MEAN_GROWTH and growth.max() < _MOST_GROWTH
        return bool(self.count >= self.least and steady)
