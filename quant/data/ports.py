"""Tells a language model by its ends: token ids go in, and a score for each token comes out."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import numpy as np

from quant.ir.graph import Entry, Model, Tensor
from quant.ir.grid import Array
from quant.ops.roles import gives_probabilities, table_of

_HIDDEN = np.float32(-1e30)  # added to the scores that a mask hides
_MIN_VOCABULARY = 32
# The names that litert-torch and transformers give, and that LiteRT-LM looks for.
_POSITIONS = re.compile(r"input_pos|position", re.IGNORECASE)
_MASK = re.compile(r"mask", re.IGNORECASE)


@dataclass(frozen=True)
class Ports:
    """The part that each of an entry's inputs and outputs plays, by its place."""

    entry: Entry
    tokens: int
    logits: int | None
    positions: list[int] = field(default_factory=list)
    masks: list[int] = field(default_factory=list)
    caches: dict[str, tuple[int, int]] = field(default_factory=dict)  # by name: input and output

    @property
    def length(self) -> int | None:
        """The tokens that one call takes. None is any number."""
        tokens = self.entry.subgraph.inputs[self.tokens]
        return None if tokens.open_shape and tokens.open_shape[-1] < 0 else tokens.shape[-1]

    def input(self, place: int, positions: Array) -> Array:
        """The values of an input that depends only on where the tokens stand."""
        tensor = self.entry.subgraph.inputs[place]
        if place in self.masks:
            return _mask(tensor, positions)
        return positions.reshape(*tensor.shape[:-1], -1)

    def feed(
        self, ids: Array, start: int = 0, cache: dict[str, Array] | None = None
    ) -> list[Array]:
        """All the inputs, for tokens from a position on. With no cache it starts empty."""
        tensors, positions = self.entry.subgraph.inputs, np.arange(start, start + ids.size)
        values = {place: self.input(place, positions) for place in (*self.positions, *self.masks)}
        values[self.tokens] = ids.reshape(1, -1)
        for name, (place, _) in self.caches.items():
            values[place] = cache[name] if cache else np.zeros(tensors[place].shape, np.float32)
        return [np.ascontiguousarray(values[i], t.dtype) for i, t in enumerate(tensors)]


@dataclass(frozen=True)
class Language:
    """`scoring` gives the logits: for a whole row or, with a cache, for one token at a time."""

    scoring: Ports
    prefills: list[Ports]  # from the shortest
    vocabulary: int

    @property
    def has_cache(self) -> bool:
        return bool(self.scoring.caches)


def language_of(model: Model) -> Language | None:
    """None also for a model with an input whose meaning is not known."""
    if not _attends(model):
        return None
    rows = {table.shape[0] for op in model.ops() if (table := table_of(op)) and table.shape}
    found = [_ports(entry, rows) for entry in model.entries()]
    scoring = [p for p in found if p and p.logits is not None and (p.length == 1) == bool(p.caches)]
    if not scoring or (not scoring[0].caches and len(found) > 1):
        return None
    main = scoring[0]
    prefills = [p for p in found if p and p is not main and p.caches.keys() == main.caches.keys()]
    vocabulary = main.entry.subgraph.outputs[main.logits or 0].shape[-1]
    return Language(main, sorted(prefills, key=lambda ports: ports.length or 0), vocabulary)


def _attends(model: Model) -> bool:
    """Whether it has a softmax, and none that makes probabilities of its results."""
    results = {tensor for entry in model.entries() for tensor in entry.subgraph.outputs}
    softmaxes = [op.output for op in model.ops() if gives_probabilities(op)]
    return bool(softmaxes) and results.isdisjoint(softmaxes)


def _ports(entry: Entry, table_rows: set[int]) -> Ports | None:
    inputs, outputs = entry.subgraph.inputs, entry.subgraph.outputs
    written = {name: place for place, name in enumerate(entry.output_names)}
    tokens, positions, masks, caches = [], [], [], {}
    for place, (name, tensor) in enumerate(zip(entry.input_names, inputs, strict=True)):
        whole = tensor.dtype in ("int32", "int64")
        if name in written and tensor.is_float and outputs[written[name]].shape == tensor.shape:
            caches[name] = place, written[name]
        elif _MASK.search(name) and len(tensor.shape) in (2, 4):
            masks.append(place)
        elif _POSITIONS.search(name) and whole and tensor.shape:
            positions.append(place)
        elif whole and len(tensor.shape) == 2 and tensor.shape[0] == 1:
            tokens.append(place)
        else:
            return None
    if len(tokens) != 1 or (caches and (not positions or any(t.open_shape for t in inputs))):
        return None
    logits = [
        place
        for place, tensor in enumerate(outputs)
        if tensor.is_float
        and tensor.shape[:-1] == inputs[tokens[0]].shape
        and tensor.shape[-1] in table_rows
        and tensor.shape[-1] >= _MIN_VOCABULARY
    ]
    return Ports(entry, tokens[0], logits[0] if logits else None, positions, masks, caches)


def _mask(tensor: Tensor, positions: Array) -> Array:
    """With two axes it marks the real tokens, and with four what each position may look at."""
    if len(tensor.shape) == 2:
        width = positions[-1] + 1 if tensor.open_shape else tensor.shape[1]
        return np.asarray(np.arange(width)[None] <= positions[-1])
    width = len(positions) if tensor.open_shape else tensor.shape[3]
    visible = np.arange(width) <= positions[:, None]
    values = np.where(visible, np.float32(0), _HIDDEN) if tensor.is_float else visible
    return np.broadcast_to(values, (*tensor.shape[:2], *values.shape))
