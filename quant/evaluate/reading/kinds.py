"""The likely kinds of a part of an output, and the metric for each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quant.api.recipe import Kind
from quant.evaluate.metrics.base import Metric, energy
from quant.evaluate.metrics.classes import Answers, Classes, Tokens, as_logits, temperature_of
from quant.evaluate.metrics.scores import (
    DENSE_SCORE_COST,
    LEAST_POSITIVES,
    MAP_FLIP_COST,
    Link,
    Mask,
    Scores,
)
from quant.evaluate.metrics.values import (
    ATTACHED_COST,
    EMBEDDING_COST,
    ROUGH_COST,
    VALUES_COST,
    Values,
    evened,
    variation,
)
from quant.evaluate.reading.evidence import MANY_ROWS, Evidence

_FEW_COLUMNS = 8  # so few numbers are each a quantity of its own
_UNLIKE = 16.0  # in variance
_LEAST_ROWS = 5  # among fewer, a column may be small by chance
_EMBEDDING_WIDTH = 64
_DEAD_LOGIT = -16.0  # a sigmoid gives 1e-7
_LEAST_CLASS_SHARE = 0.01
_LEAST_STAKE = 0.2


def likely(seen: Evidence, reconstructs: bool = False) -> Sequence[Metric]:
    """The likeliest reading comes first. A file has to hold under all."""
    choice = as_mask if seen.is_image else as_classes
    if seen.is_ragged:
        return as_values(seen, "its length varies")
    if seen.is_distribution or seen.is_log_distribution:
        return [choice(seen, "each row is a probability distribution")]
    if seen.is_unit:
        return as_values(seen, "each row has length 1", "embedding")
    if seen.bounded.all() and seen.origin != "linear" and (found := _bounded(seen)):
        return found
    if seen.origin == "linear":
        return _linear(seen, reconstructs)
    if seen.rows == 1 and seen.width >= _EMBEDDING_WIDTH and not reconstructs:
        return as_values(seen, "it is a vector of features, with no layer after it", "embedding")
    return as_values(seen, "nothing shows that it makes decisions")


def _bounded(seen: Evidence) -> list[Metric]:
    if seen.origin != "sigmoid" and not (seen.is_decisive and seen.table.max() > 0.5):
        return []
    if seen.has_objectness and not seen.is_image and seen.part.columns is None:
        gate = as_scores(seen.only(np.arange(1)), "it is the objectness beside a row's classes")
        return [gate, attached(seen.only(np.arange(1, seen.width)), gate)]
    found: list[Metric] = [(as_mask if seen.is_image else as_scores)(seen, "it lies from 0 to 1")]
    exclusive = seen.table.sum() < 2 * seen.table.max(axis=1).sum() and seen.table.max() > 0.5
    if seen.rows == 1 and seen.width > 1 and exclusive:
        found.append(as_classes(seen, "the highest score may be taken"))
    if seen.origin != "sigmoid" or not seen.is_decisive:
        found += as_values(seen, "it may hold coordinates or a picture")
    return found


def _linear(seen: Evidence, reconstructs: bool) -> list[Metric]:
    """The results of a last layer with no activation are logits, or just numbers."""
    threshold = as_mask if seen.is_image and seen.width == 1 else as_scores
    found: list[Metric] = []
    rare = seen.rare_logits
    if rare.mean() > 0.8 or (seen.rows >= MANY_ROWS and rare.mean() > 0.15):
        logits = (
            seen if rare.mean() > 0.8 and seen.rows < MANY_ROWS else seen.only(np.flatnonzero(rare))
        )
        found.append(threshold(logits, "it has logits that are mostly far below 0"))
        if seen.rows >= MANY_ROWS:
            return found + beside_logits(seen, logits, found[0])
    if seen.has_winners and not reconstructs:
        choice = as_mask if seen.is_image else as_classes
        return [choice(seen, "one value of each row stands out, as among logits"), *found]
    found = [*as_values(seen, "a linear layer gives it"), *found]
    if seen.rows == 1 and seen.width > 1 and not reconstructs:
        found.append(replace(as_classes(seen, "it may be a classifier's logits"), stake=1.0))
    elif seen.width == 1 and not rare.any() and seen.table.min() < -1 < 1 < seen.table.max():
        found.append(threshold(seen, "it may be a logit"))
    return found


def beside_logits(seen: Evidence, logits: Evidence, scores: Metric) -> list[Metric]:
    """Other columns matter where a score is high. The logits' far tail matters to nobody."""
    floor = min(_DEAD_LOGIT, 2 * float(np.median(logits.medians)))
    fires = max(sample.max(initial=floor) for sample in logits.samples) > 0
    rough = Values(
        kind="values",
        part=logits.part,
        assumed=f"it may be plain numbers, down to {floor:.0f}",
        variances=evened(variation([np.maximum(sample, floor) for sample in logits.samples])),
        price=ROUGH_COST if fires else VALUES_COST,
        floor=floor,
        rows=seen.rows,
    )
    others = np.flatnonzero(~seen.rare_logits)
    return [rough, attached(seen.only(others), scores)] if len(others) else [rough]


def as_classes(seen: Evidence, assumed: str) -> Classes:
    probabilities = bool(seen.bounded.all()) and seen.origin != "linear"
    commonest = int(seen.winners.argmax())
    rest = 1 - float(seen.winners[commonest])
    return Classes(
        kind="classes",
        part=seen.part,
        assumed=assumed,
        probabilities=probabilities,
        temperature=temperature_of(as_logits(seen.table, probabilities), probabilities),
        stake=float(np.clip(2 * rest, _LEAST_STAKE / max(seen.rows, 1), 1)),
        background=commonest if seen.rows >= MANY_ROWS and rest < 0.2 else None,
    )


def as_tokens(seen: Evidence, assumed: str, ids: int | None = None) -> Tokens:
    plain = as_classes(seen, assumed)
    return Tokens(
        part=seen.part,
        assumed=assumed,
        probabilities=plain.probabilities,
        temperature=plain.temperature if plain.temperature < 0.25 else 1.0,
        ids=ids,
    )


def as_scores(seen: Evidence, assumed: str) -> Scores:
    bounded = bool(seen.bounded.all()) and seen.origin != "linear"
    metric = Scores(
        kind="scores",
        part=seen.part,
        assumed=assumed,
        link="none" if bounded else "sigmoid",
        triggers=seen.rows * seen.width == 1 and bounded and bool(np.mean(seen.table > 0.5) < 0.25),
    )
    return _weighed(
        replace(metric, price=DENSE_SCORE_COST, flip_cost=MAP_FLIP_COST)
        if seen.rows >= MANY_ROWS
        else metric,
        seen,
    )


def as_mask(seen: Evidence, assumed: str) -> Scores:
    bounded = seen.bounded.all() and seen.origin != "linear"
    link: Link = "none" if bounded else "sigmoid"
    metric = Mask(kind="mask", part=seen.part, assumed=assumed, link=link, price=DENSE_SCORE_COST)
    if seen.width > 1 and (seen.is_distribution or not bounded):
        metric = replace(
            metric,
            link="none" if bounded else "softmax",
            temperature=temperature_of(seen.table, False),
            rarity=1 / np.maximum(seen.winners, _LEAST_CLASS_SHARE),
        )
    return _weighed(metric, seen)


def _weighed(metric: Scores, seen: Evidence) -> Scores:
    weights = [metric.compare(outputs, outputs).weight for outputs in seen.results[:16]]
    return replace(metric, typical=max(float(np.mean(weights)), LEAST_POSITIVES))


def as_values(seen: Evidence, assumed: str, kind: Kind = "values") -> list[Values]:
    """A few columns of unlike sizes are judged apart."""
    samples = [s.reshape(-1, 1) for s in seen.samples] if seen.is_ragged else seen.samples
    variances = variation(samples)
    price = EMBEDDING_COST if kind == "embedding" else VALUES_COST
    whole = Values(
        kind=kind,
        part=seen.part,
        assumed=assumed,
        variances=evened(variances),
        price=price,
        rows=max(seen.rows, 1),
    )
    live = np.flatnonzero(variances > 0)
    if kind != "values" or not 1 < len(live) <= len(variances) <= _FEW_COLUMNS:
        return [whole]
    alike = len(seen.table) < _LEAST_ROWS or variances[live].max() < _UNLIKE * variances[live].min()
    if alike or seen.part.columns is not None:
        return [whole]
    columns = (live[place : place + 1] for place in range(len(live)))
    return [replace(whole, part=seen.part.only(c), variances=variances[c]) for c in columns]


def attached(seen: Evidence, gate: Metric) -> Values:
    """Boxes, key points or offsets, which are read only where the gate's score is high."""
    weights = np.concatenate([gate.confidence(outputs) for outputs in seen.results]) ** 2 + 1e-30
    best = np.argsort(-weights, kind="stable")[:4096]
    rows, shares = np.concatenate(seen.samples)[best], weights[best] / weights[best].sum()
    variance = float((shares @ (rows - shares @ rows) ** 2).mean())
    # A few positives may be much alike, and then their size is the better guide.
    variance = max(variance, 0.1 * float((shares @ rows**2).mean())) or energy(rows) or 1.0
    return Values(
        kind="detections",
        part=seen.part,
        assumed="each row goes with a score, and counts as far as that is high",
        variances=np.full(seen.width, variance),
        price=ATTACHED_COST,
        gate=gate,
        rows=max(float(weights.sum()) / len(seen.results), 1e-12),
    )


def as_answers(seen: Evidence) -> Answers:
    """In a map of classes, the commonest one is the background and holds little at stake."""
    values = np.concatenate(seen.samples, axis=None)[: 1 << 18]
    stake = 1.0
    if seen.rows * seen.width >= MANY_ROWS and values.size:
        rest = 1 - np.unique(values, return_counts=True)[1].max() / values.size
        stake = float(np.clip(2 * rest, _LEAST_CLASS_SHARE, 1))
    kind: Kind = "mask" if seen.is_image else "classes"
    return Answers(kind=kind, part=seen.part, assumed="it holds no real numbers", stake=stake)
