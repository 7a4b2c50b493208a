"""Outputs whose answer is the largest value of each row.

If the source's probabilities are right, a changed answer costs their difference, so a near-tie
costs next to nothing. The squared difference of two rows of probabilities (the Brier divergence)
is that regret averaged over all cases like this one, and needs far fewer samples to be measured.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quant.analysis.sensitivity import through_softmax
from quant.api.recipe import Kind
from quant.evaluate.metrics.base import (
    Metric,
    Outputs,
    Part,
    Tally,
    energy,
    log_softmax,
    noise_like,
)
from quant.ir.grid import Array

# The regret of small errors over their Brier divergence, where margins are evenly spread.
_REGRET_PER_BRIER = 0.75
# A KL of 0.1 is about 10% more perplexity, and a point of next-token accuracy.
_LOSS_PER_NAT = 0.1
_VALUES_AT_ONCE = 1 << 20
_LEAST_PROBABILITY = 1e-12


def as_logits(values: Array, probabilities: bool) -> Array:
    return np.log(np.maximum(values, _LEAST_PROBABILITY)) if probabilities else values


def temperature_of(logits: Array, probabilities: bool) -> float:
    """What the logits are divided by, so that a near-tie is one beside their usual variation.

    It is about 1 for a trained classifier. Stored probabilities are never softened, since that
    would blow up the rounding of those near zero.
    """
    centred = logits - logits.mean(axis=1, keepdims=True)
    spread = np.sqrt(centred.var(axis=0).mean())
    best = np.partition(logits, -2, axis=1)[:, -2:]
    margin = np.sqrt(np.mean((best[:, 1] - best[:, 0]) ** 2))
    found = float(max(spread / 2, margin / 4)) or 1.0
    return min(found, 1.0) if probabilities else found


@dataclass(frozen=True, kw_only=True, eq=False)
class Classes(Metric):
    """`stake` is what a row has to lose. It is under 1 where most rows are one `background`."""

    probabilities: bool = False
    temperature: float = 1.0
    stake: float = 1.0
    background: int | None = None

    measure = "top-1 agreement"
    counts_regret = True

    def chances(self, values: Array) -> Array:
        return np.exp(log_softmax(as_logits(values, self.probabilities) / self.temperature))

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        ours, theirs = self._pair(expected, found)
        wanted, given = ours.argmax(axis=1), theirs.argmax(axis=1)
        chances, rows = self.chances(ours), np.arange(len(ours))
        tally = Tally(
            weight=self.stake * len(rows),
            error=_REGRET_PER_BRIER * energy(chances - self.chances(theirs)),
            regret=float((chances[rows, wanted] - chances[rows, given]).sum()),
            agreed=int((wanted == given).sum()),
            decisions=len(rows),
        )
        if label is None or len(rows) != 1 or not 0 <= label < ours.shape[1]:
            return tally
        return tally._replace(labelled=1, float_score=wanted[0] == label, score=given[0] == label)

    def directions(
        self, outputs: Outputs, random: np.random.Generator
    ) -> Iterator[tuple[Part, Array]]:
        values = self.part.of(outputs)
        noise = noise_like(values, random) * (_REGRET_PER_BRIER / self.stake / len(values)) ** 0.5
        if not self.probabilities:
            noise = through_softmax(noise, self.chances(values)) / self.temperature
        yield self.part, noise

    def confidence(self, outputs: Outputs) -> Array | None:
        if self.background is None:
            return None
        return np.asarray(1 - self.chances(self.part.of(outputs))[:, self.background])


@dataclass(frozen=True, kw_only=True, eq=False)
class Tokens(Classes):
    """The label is the row of ids that was fed. The last row of logits follows its last id."""

    kind: Kind = "tokens"
    ids: int | None = None  # the input that has them

    measure = "next-token agreement"
    counts_regret = False

    def truth(self, inputs: Outputs, label: Array | None) -> Array | None:
        return None if self.ids is None else inputs[self.ids]

    def directions(
        self, outputs: Outputs, random: np.random.Generator
    ) -> Iterator[tuple[Part, Array]]:
        """KL is half the variance of the logits' errors, under the source's probabilities."""
        values = self.part.of(outputs)
        if self.probabilities:
            yield from super().directions(outputs, random)
            return
        chances = self.chances(values)
        noise = noise_like(values, random) * np.sqrt(chances)
        noise -= chances * noise.sum(axis=1, keepdims=True)
        yield self.part, noise * ((_LOSS_PER_NAT / 2 / len(values)) ** 0.5 / self.temperature)

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        ours, theirs = self._pair(expected, found)
        following = np.full(len(ours), -1)
        if label is not None and label.size >= len(ours) > 1:
            following[:-1] = label.reshape(-1)[1 - len(ours) :]
        step = max(_VALUES_AT_ONCE // ours.shape[1], 1)
        pieces = (slice(start, start + step) for start in range(0, len(ours), step))
        tallies = [self._compare_rows(ours[at], theirs[at], following[at]) for at in pieces]
        return Tally(*np.sum(tallies, axis=0).tolist())

    def _compare_rows(self, ours: Array, theirs: Array, following: Array) -> Tally:
        wanted, given = (log_softmax(as_logits(x, self.probabilities)) for x in (ours, theirs))
        divergence = sharpened = _divergence(wanted, given)
        if self.temperature != 1:
            sharpened = _divergence(*(log_softmax(x / self.temperature) for x in (wanted, given)))
        known = np.flatnonzero((following >= 0) & (following < ours.shape[1]))
        return Tally(
            weight=len(ours),
            error=_LOSS_PER_NAT * sharpened,
            agreed=int((ours.argmax(axis=1) == theirs.argmax(axis=1)).sum()),
            decisions=len(ours),
            labelled=len(known),
            float_score=float(wanted[known, following[known]].sum()),
            score=float(given[known, following[known]].sum()),
            divergence=divergence,
        )

    def details(self, total: Tally) -> dict[str, float]:
        details = {"kl": total.divergence / max(total.decisions, 1)}
        if total.labelled:
            for name, score in ("float_perplexity", total.float_score), ("perplexity", total.score):
                details[name] = float(np.exp(min(-score / total.labelled, 50)))
        return details


def _divergence(wanted: Array, given: Array) -> float:
    return max(float((np.exp(wanted) * (wanted - given)).sum(dtype=np.float64)), 0.0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Answers(Metric):
    """Integers, flags or text: the graph has already decided, and hides how close it was."""

    stake: float = 1.0

    measure = "equal answers"

    def compare(self, expected: Outputs, found: Outputs, label: Array | None = None) -> Tally:
        ours, theirs = self._pair(expected, found)
        agreed = int((ours == theirs).sum())
        tally = Tally(self.stake * ours.size, ours.size - agreed, 0, agreed, ours.size)
        if label is None or ours.size != 1 or label < 0:
            return tally
        hits = ours.item() == label, theirs.item() == label
        return tally._replace(labelled=1, float_score=hits[0], score=hits[1])

    def cost(self, share: float) -> float:
        """The first answers to change are near-ties: 6% cost the corpus's classifiers a point."""
        return share * min(0.12 + share, 1)
