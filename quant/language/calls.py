"""Inputs for each signature of a model with a KV cache, made from rows of ids."""

from __future__ import annotations

from functools import partial

import numpy as np

from quant.data.ports import Ports
from quant.data.samples import Samples
from quant.data.synthetic import synthetic_samples
from quant.data.workload import Calls, Subset
from quant.ir.graph import Model
from quant.ir.grid import Array
from quant.language.decoder import prefilled
from quant.language.model import LanguageModel, ends_of

_MAX_CACHE_BYTES = 256 << 20
_MOST_STEPS = 256


def first_calls(model: Model, rows: Subset) -> Calls:
    """Each signature on the start of each row, with an empty cache. Any other gets noise."""

    def call(ports: Ports, index: int) -> list[Array]:
        return ports.feed(np.resize(rows[index][0], ports.length or 0))

    ends = ends_of(model)
    everyone = (*ends.prefills, ends.scoring)
    known = {p.entry.key: Samples(len(rows), partial(call, p)) for p in everyone}
    return {
        e.key: Subset(known.get(e.key) or synthetic_samples(model, e, 1)) for e in model.entries()
    }


def driven_calls(language: LanguageModel, model: Model, rows: Subset) -> Calls:
    """The same, but steps are from all positions, with caches that the source has filled."""
    decode, length = ends_of(model).scoring, language.length
    each = sum(4 * decode.entry.subgraph.inputs[place].size for place, _ in decode.caches.values())
    picked = rows.spread(max(_MAX_CACHE_BYTES // each, 2))
    ids = [picked[index][0].ravel() for index in range(len(picked))]
    with language.driver() as call:
        filled = [prefilled(language.ends, language.slots, call, row) for row in ids]

    def step(index: int) -> list[Array]:
        # The mask hides the slots after a step, so one cache serves all the positions of its row.
        row, (done, cache) = ids[index % len(ids)], filled[index % len(ids)]
        at = int(np.random.default_rng(index).integers(min(done + 1, length)))
        return decode.feed(row[at : at + 1], at, cache)

    steps = Samples(min(_MOST_STEPS, len(ids) * length), step)
    first, prefills = first_calls(model, rows), language.ends.prefills
    return {p.entry.key: first[p.entry.key] for p in prefills} | {language.key: Subset(steps)}
