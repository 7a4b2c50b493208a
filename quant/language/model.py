"""A language model, seen as one function from a row of token ids to their logits."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np

from quant.api.errors import InputError
from quant.backends.litert.runtime import RunError, Runner, running
from quant.data.ports import Language, Ports, language_of
from quant.evaluate.reference import run_source
from quant.ir.edit import rooted_at
from quant.ir.graph import Model
from quant.ir.grid import Array
from quant.language.decoder import decode_row
from quant.methods.region import run_by_regions
from quant.passes.parallel_steps import NotParallel, cache_slots, in_parallel, inlined_step

MAX_ROW_LENGTH = 512  # a row's logits are held at once: 100 MB for 50,000 tokens
_SLOTS_IF_UNKNOWN = 32
_CHECKED_STEPS = 3
_SAME_LOGITS = 1e-3  # of their range; the order of float sums accounts for about 1e-5


@dataclass
class LanguageModel:
    """`obstacle` says why the steps of a model with a cache cannot all run at once."""

    source: Model
    ends: Language
    slots: int = MAX_ROW_LENGTH
    length: int = 0  # of the rows
    obstacle: str | None = None
    shortens: bool = True
    float_seconds: dict[str | None, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        scoring = self.ends.scoring
        if self.ends.has_cache:
            try:
                self.slots = cache_slots(inlined_step(self.source, scoring), scoring)
            except NotParallel as reason:
                masks = (scoring.entry.subgraph.inputs[place].shape[-1] for place in scoring.masks)
                self.obstacle, self.slots = str(reason), min(masks, default=_SLOTS_IF_UNKNOWN)

    @classmethod
    def of(cls, source: Model) -> LanguageModel | None:
        ends = language_of(source)
        return cls(source, ends) if ends else None

    @property
    def key(self) -> str | None:
        return self.ends.scoring.entry.key

    @property
    def fixed_length(self) -> int | None:
        return None if self.ends.has_cache else self.ends.scoring.length

    def sample(self, ids: Array) -> list[Array]:
        """The inputs of the view."""
        return [ids.reshape(1, -1).copy()] if self.ends.has_cache else self.ends.scoring.feed(ids)

    def view(self, model: Model) -> Model:
        """Any float form of the model, with one entry that scores a row. It shares the weights."""
        if not self.ends.has_cache:
            return model
        scoring = ends_of(model).scoring
        return in_parallel(inlined_step(model, scoring), scoring, self.length, self.shortens)

    def settle(self, length: int, threads: int) -> None:
        """Fix the rows' length, and hold the view to what the source's own signatures give."""
        self.length = length
        if not self.ends.has_cache:
            return
        ids = np.random.default_rng(0).integers(self.ends.vocabulary, size=length, dtype=np.int32)
        with self.driver() as call:
            steps = min(_CHECKED_STEPS, length)
            wanted = decode_row(self.ends, self.slots, call, ids, steps)
        for shortens in () if self.obstacle else (True, False):
            self.shortens = shortens
            try:
                view = self.view(self.source)
                ((found,),) = run_by_regions(view, 0, [self.sample(ids)], threads)
            except (NotParallel, RunError):
                continue
            if np.abs(found[:, -steps:] - wanted).max() <= _SAME_LOGITS * np.ptp(wanted):
                return
        self.obstacle = self.obstacle or "its steps depend on each other beyond the cache"

    def driver(self) -> SourceDriver:
        return SourceDriver(self.source, self.float_seconds)


class SourceDriver(ExitStack):
    """Calls the source's signatures, with only one of them loaded at a time."""

    def __init__(self, source: Model, seconds: dict[str | None, float]) -> None:
        super().__init__()
        self.source = source
        self.seconds = seconds
        self.runners: dict[int, Runner] = {}
        self.callback(self.runners.clear)

    def __call__(self, ports: Ports, inputs: list[Array]) -> list[Array]:
        entry = ports.entry
        if entry.index not in self.runners:
            alone = rooted_at(self.source, entry.index)
            self.runners[entry.index] = self.enter_context(running(alone, 0))
        runner = self.runners[entry.index]
        for other in self.runners.values():
            if other is not runner:
                other.idle.clear()
        if entry.key not in self.seconds:
            run_source(runner, inputs)  # a first run brings the weights in, and is slow
        outputs = run_source(runner, inputs)
        self.seconds[entry.key] = min(self.seconds.get(entry.key, np.inf), runner.fastest)
        return outputs


def ends_of(model: Model) -> Language:
    """Of another form of a model that is known to be a language model."""
    ends = language_of(model)
    if ends is None:
        raise InputError(
            "bad_recipe",
            "Recipe field io: a model with a KV cache is driven with float ends. Leave it out.",
            "io",
        )
    return ends
