"""Reads each of a signature's outputs, and so makes its task."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Kind
from quant.evaluate.metrics.base import Metric, Outputs, Part
from quant.evaluate.metrics.classes import Answers, Classes
from quant.evaluate.metrics.scores import Scores
from quant.evaluate.metrics.values import ROUGH_COST, Closeness
from quant.evaluate.reading import detectors, kinds
from quant.evaluate.reading.evidence import MANY_ROWS, Evidence
from quant.evaluate.reading.gates import Reading, gated
from quant.evaluate.reading.structure import Origin, Structure
from quant.evaluate.reading.task import Task
from quant.ir.graph import Entry, Tensor
from quant.ir.grid import Array
from quant.ops.roles import has_trained_grids

_UNLIKE = 4.0  # in size
_GIVEN = "the recipe says so"
# Whatever the task, a little of the fit goes to plain closeness, since samples miss some uses.
_PLAIN_COST = 0.05
_NOISE_STAKE = 5.0  # on noise most answers are near-ties, so a third may change
# Degraded at 3 dB: through 150 trained grids, single steps alone leave 9 dB on noise.
_TRAINED_NOISE_COST = 0.03
_LEAST_VOCABULARY = 24  # a smaller table may have as many rows as there are classes by chance


def read_task(
    entry: Entry,
    results: Sequence[Outputs],
    labels: Array | None,
    states: dict[int, int],
    judge: Mapping[str, Kind],
) -> Task:
    """`results` are the source's outputs on some samples, and `labels` those samples'."""
    reader = _Reader(entry, results, labels)
    given = {place: judge[name] for place, name in enumerate(entry.output_names) if name in judge}
    places = [place for place in range(len(entry.output_names)) if given.get(place) != "ignore"]
    listed = reader.listed([place for place in places if place not in states], given)
    readings = [Reading(reader.whole(listed.part.place), [listed], settled=True)] if listed else []
    for place in places:
        if place in states and len(states) < len(places):
            seen = reader.whole(place)
            readings.append(Reading(seen, kinds.as_values(seen, "it is fed back", "state"), True))
        elif not (listed and place in listed.places):
            readings += reader.read(place, given.get(place))
    metrics = gated(readings)
    return Task([reader.with_labels(m) for m in metrics], states, list(reader.guides(metrics)))


def noise_task(entry: Entry, results: Sequence[Outputs], judge: Mapping[str, Kind]) -> Task:
    """On noise a model decides nothing, so all that can be seen is whether it stays close."""
    reader, assumed = _Reader(entry, results, None), "there was no data, so it was run on noise"
    places = [place for place, name in enumerate(entry.output_names) if judge.get(name) != "ignore"]
    price = _TRAINED_NOISE_COST if has_trained_grids(entry.subgraph) else ROUGH_COST
    listed = reader.listed(places, {})
    metrics: list[Metric] = [replace(listed, assumed=assumed)] if listed else []
    for place in (place for place in places if not (listed and place in listed.places)):
        seen = reader.whole(place)
        if results[0][place].dtype.kind != "f":
            metrics.append(replace(kinds.as_answers(seen), assumed=assumed, stake=_NOISE_STAKE))
            continue
        # Noise leaves a mask empty, and the error of next to nothing says nothing.
        least = 0.01 if seen.origin == "sigmoid" else 1e-30
        size = np.full(1, max(float(np.mean(seen.table**2)), least))
        metrics.append(
            Closeness(kind="values", part=seen.part, assumed=assumed, variances=size, price=price)
        )
    return Task(metrics, on_noise=True)


class _Reader:
    def __init__(self, entry: Entry, results: Sequence[Outputs], labels: Array | None) -> None:
        self.entry = entry
        self.results = results
        self.labels = labels
        self.structure = Structure(entry.subgraph)
        self.wholes: dict[tuple[int, int | None], Evidence] = {}

    def whole(self, place: int, axis: int | None = None) -> Evidence:
        if (place, axis) not in self.wholes:
            tensor, shape = self.entry.subgraph.outputs[place], list(self.results[0][place].shape)
            origin = self.structure.origin(tensor)
            chosen = self.structure.channel_axis(tensor) if axis is None else axis
            if axis is None and len(shape) >= 3 and chosen == -1:
                chosen = _axis_by_shape(shape, origin)
            del shape[chosen : chosen + 1 or None]
            seen = Evidence(Part(place, chosen), self.results, origin, tuple(shape))
            self.wholes[place, axis] = seen
        return self.wholes[place, axis]

    def listed(self, places: list[int], given: Mapping[int, Kind]) -> Metric | None:
        outputs = self.entry.subgraph.outputs
        selected = {
            place: self.whole(place)
            for place in places
            if self.results[0][place].dtype.kind in "fiu"
            if given.get(place) == "detections"
            or (place not in given and self.structure.is_selected(outputs[place]))
        }
        return detectors.listed(selected, self.results) if selected else None

    def read(self, place: int, given: Kind | None) -> list[Reading]:
        seen, tensor = self.whole(place), self.entry.subgraph.outputs[place]
        if self.results[0][place].dtype.kind != "f":
            return [Reading(seen, [kinds.as_answers(seen)], settled=True)]
        views = [seen]
        if self.results[0][place].ndim >= 3:
            views.append(self.whole(place, 1 if seen.part.axis == -1 else -1))
        size, ids = self.structure.vocabulary() or (0, None)
        words = next((view for view in views if view.width == size >= _LEAST_VOCABULARY), None)
        chances = next((v for v in views if v.is_distribution or v.is_log_distribution), None)
        if given and given != "detections":
            seen = words or chances or seen
            return [Reading(seen, self._as_given(seen, given, ids if words else None), True)]
        if words and (seen.origin == "linear" or words is chances or size > 4096):
            return [
                Reading(words, [kinds.as_tokens(words, "it has a value for each token", ids)], True)
            ]
        if chances:
            return [Reading(chances, kinds.likely(chances))]
        joined = given or (seen.origin != "linear" and self.structure.is_joined(tensor))
        for view in sorted(views, key=lambda view: view.width) if joined else ():
            if found := detectors.anchored(view):
                return [Reading(view, found, settled=True)]
        if self._predicts_labels(seen):
            return [
                Reading(seen, [kinds.as_classes(seen, "its largest value predicts the labels")])
            ]
        reconstructs = any(other.size == tensor.size for other in self.entry.subgraph.inputs)
        return [Reading(part, kinds.likely(part, reconstructs)) for part in self._parts(seen)]

    def _as_given(self, seen: Evidence, kind: Kind, ids: int | None) -> list[Metric]:
        name = self.entry.output_names[seen.part.place]
        if kind == "state" or (kind in ("classes", "tokens") and seen.width < 2):
            problem = "has one value a row. Use scores."
            if kind == "state":
                problem = "has no input of its shape to be fed to, beside another input."
            raise InputError("bad_recipe", f"Recipe field judge: output {name} {problem}", "judge")
        if kind == "tokens":
            return [kinds.as_tokens(seen, _GIVEN, ids)]
        if kind in ("values", "embedding"):
            return [m for part in self._parts(seen) for m in kinds.as_values(part, _GIVEN, kind)]
        make = {"classes": kinds.as_classes, "scores": kinds.as_scores, "mask": kinds.as_mask}[kind]
        metric: Metric = make(seen, _GIVEN)
        if kind != "scores" or seen.rows < MANY_ROWS or not seen.rare_logits.all():
            return [metric]
        return [metric, *kinds.beside_logits(seen, seen, metric)]

    def _parts(self, seen: Evidence) -> list[Evidence]:
        """Pieces of one origin and size, such as the heads of several scales, are one part."""
        tensor = self.entry.subgraph.outputs[seen.part.place]
        fixed = all(outputs[seen.part.place].shape == tensor.shape for outputs in self.results)
        pieces = self.structure.pieces(tensor) if fixed else []
        if len(pieces) < 2 or self._has_anchors(seen, [source for source, _ in pieces]):
            return [seen]
        groups: list[tuple[Evidence, float, list[Array]]] = []
        for source, places in (piece for piece in pieces if piece[1].size):
            picks = places.reshape(-1, places.shape[-1] if places.ndim else 1)
            part = Part(seen.part.place, picks=picks, name=f"the part from {source.name}")
            piece = Evidence(part, self.results, self.structure.origin(source), source.shape[:-1])
            size = float(piece.table.std())
            for first, known, members in groups:
                alike = (first.origin, first.width) == (piece.origin, piece.width)
                if alike and max(size, known) <= _UNLIKE * min(size, known):
                    members.append(picks)
                    break
            else:
                groups.append((piece, size, [picks]))
        if len(groups) == 1:
            return [seen]
        return [replace(e, part=replace(e.part, picks=np.vstack(picks))) for e, _, picks in groups]

    def _has_anchors(self, seen: Evidence, pieces: list[Tensor]) -> bool:
        """Whether the pieces are a detector's heads, however unlike their sizes are."""
        if seen.rows < MANY_ROWS:
            return False
        others = (self.whole(place) for place in range(len(self.entry.output_names)))
        beside = any(other is not seen and other.shape == seen.shape for other in others)
        stacked = all(piece.shape[-1:] == (seen.width,) for piece in pieces)
        return bool(seen.rare_logits.all()) or (beside and stacked)

    def _predicts_labels(self, seen: Evidence) -> bool:
        if self.labels is None or seen.rows != 1 or seen.width < 2 or seen.is_ragged:
            return False
        known = self.labels >= 0
        hits = (np.concatenate(seen.samples).argmax(axis=1) == self.labels)[known]
        chance = np.bincount(self.labels[known], minlength=1).max() / max(len(hits), 1)
        return (
            len(hits) >= 8 and hits.mean() > chance + 0.3 * (1 - chance) and not seen.bounded.all()
        )

    def with_labels(self, metric: Metric) -> Metric:
        size = metric.part.of(self.results[0]).size
        fits = self.labels is not None and 0 <= self.labels.max() < max(size, 2)
        lone = isinstance(metric, Answers) and size == 1 and self.labels is not None
        return replace(metric, labelled=True) if fits or lone else metric

    def guides(self, metrics: list[Metric]) -> Iterator[Metric]:
        for metric in metrics:
            logits = isinstance(metric, Classes) and not metric.probabilities
            logits |= isinstance(metric, Scores) and metric.link == "softmax"
            if logits and metric.part.name is None:
                [plain] = kinds.as_values(self.whole(metric.part.place), "", "embedding")
                yield replace(plain, price=_PLAIN_COST)


def _axis_by_shape(shape: list[int], origin: Origin) -> int:
    """[1, 1, H, W] needs no transposing, and a detector's head may be built as [1, 84, 8400]."""
    if len(shape) == 3:
        return 1 if origin != "linear" and 1 < shape[1] < shape[2] / 16 else -1
    return 1 if len(shape) == 4 and shape[1] == 1 and shape[2] == shape[3] >= 32 else -1
