"""Finds the outputs that a caller feeds back as the next call's inputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from quant.api.recipe import Kind
from quant.evaluate.metrics.base import Outputs
from quant.evaluate.reading.structure import Structure
from quant.ir.graph import Entry
from quant.ir.grid import Array

_STATE_WORDS = frozenset({"state", "states", "hidden", "cell", "cache", "memory", "carry"})
_STATE_LETTERS = frozenset({"h", "c", "hn", "cn"})
_DIRECTIONS = frozenset(
    {"in", "input", "out", "output", "new", "next", "old", "prev", "past", "present", "n"}
)


def fed_back(
    entry: Entry,
    inputs: Sequence[Outputs],
    results: Sequence[Outputs],
    judge: Mapping[str, Kind],
) -> dict[int, int]:
    """For each output that is state, the input that it goes to. One input always stays free."""
    subgraph, structure = entry.subgraph, Structure(entry.subgraph)
    candidates = []
    for place, output in enumerate(subgraph.outputs):
        name = entry.output_names[place]
        alike = [
            target
            for target, tensor in enumerate(subgraph.inputs)
            if tensor.dtype == output.dtype and inputs[0][target].shape == results[0][place].shape
        ]
        if not alike or len(subgraph.inputs) < 2 or judge.get(name, "state") != "state":
            continue
        ancestors = structure.ancestors(output)
        # State is computed on the way to the results, and those are computed for their own sake.
        others = structure.ancestors(*(t for t in subgraph.outputs if t is not output))
        inner = not others.isdisjoint(structure.moved_from(output))
        for target in alike:
            words, own = _words(entry.input_names[target]), _words(name)
            named = any(not _STATE_WORDS.isdisjoint(w) or w & _STATE_LETTERS for w in (words, own))
            given, made = [x[target] for x in inputs], [y[place] for y in results]
            distance = _distance(given, made)
            carried = subgraph.inputs[target] in ancestors and output.is_float
            declared = name in judge or (named and own == words)
            continues = distance < 1 or not np.any(given[0])
            if declared or (carried and (named or (inner and continues))):
                candidates.append((name not in judge, own != words, distance, place, target))
    pairs: dict[int, int] = {}
    for *_, place, target in sorted(candidates):
        free = place not in pairs and target not in pairs.values()
        if free and len(pairs) + 1 < len(subgraph.inputs):
            pairs[place] = target
    return pairs


def _words(name: str) -> frozenset[str]:
    words = re.findall(r"[a-z]+|[0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    return frozenset(words) - _DIRECTIONS


def _distance(given: list[Array], made: list[Array]) -> float:
    """How unlike two sets of values are, in mean and spread. 0 if the first are only a stand-in."""
    if len({values.shape for values in (*given, *made)}) > 1:
        return np.inf
    first, second = np.array(given, np.float64), np.array(made, np.float64)
    if (first == first[0]).all():
        return 0.0
    gaps = (first.mean(0) - second.mean(0)) ** 2 + (first.std(0) - second.std(0)) ** 2
    return float(4 * gaps.sum() / max((first**2).mean(0).sum() + (second**2).mean(0).sum(), 1e-30))
