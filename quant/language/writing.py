"""Lets a language model write its own samples, when it came with no data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from quant.ir.grid import Array

# From a row of ids to the logits that follow each, [length, vocabulary].
Score = Callable[[Array], Array]


def is_causal(score: Score, length: int, vocabulary: int) -> bool:
    """Whether its logits ignore later tokens. A masked model would only copy what it is given."""
    ids = np.random.default_rng(0).integers(vocabulary, size=length)
    before = score(ids)[: length // 2]
    ids[length // 2 :] = (ids[length // 2 :] + 1) % vocabulary
    return bool(np.abs(score(ids)[: length // 2] - before).max() <= 1e-3 * np.ptp(before))


def write_row(
    score: Score, length: int, vocabulary: int, start: Sequence[int], seed: int, phrase: int
) -> Array:
    """A row of phrases that each have `phrase` tokens, drawn from the model's distribution.

    A pass scores every position, so all phrases grow at once, and a row takes only so many passes.
    Before a phrase stand the earlier ones as far as they have got, and single likely tokens.
    """
    random = np.random.default_rng(seed)
    ids = _drawn(score(random.integers(vocabulary, size=length)), random)
    ids[: len(start)] = start
    first = max(len(start), 1)
    for offset in range(min(phrase, length - first)):
        places = np.arange(first + offset, length, phrase)
        ids[places] = _drawn(score(ids)[places - 1], random)
    return ids.astype(np.int32)


def _drawn(logits: Array, random: np.random.Generator) -> Array:
    ladders = np.cumsum(np.exp(logits - logits.max(axis=1, keepdims=True)), axis=1)
    draws = random.random(len(logits)) * ladders[:, -1]
    return np.asarray((ladders < draws[:, None]).sum(axis=1))
