"""Judges a file with a KV cache by the logits that its own prefill and decode give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from quant.backends.litert.runtime import Item, Result, Runner, default_kernels
from quant.data.ports import Ports
from quant.data.workload import Subset
from quant.evaluate.metrics.base import Part
from quant.evaluate.metrics.classes import Tokens
from quant.evaluate.reading.task import Task
from quant.evaluate.reference import Pair, Reference
from quant.ir.graph import Entry, Model, Source, Subgraph, Tensor
from quant.ir.grid import Array
from quant.language.decoder import decode_row, decoded_count
from quant.language.model import LanguageModel, ends_of


class Decoder(Runner):
    """Runs a file on a row of ids. On the CPU, one interpreter serves all its signatures."""

    def __init__(self, path: Path, model: Model, slots: int, on: type[Runner]) -> None:
        super().__init__(path, model, 0, default_kernels(model))
        self.ends = ends_of(model)
        self.slots = slots
        self.elsewhere = {
            e.index: on(path, model, e.index, self.kernels)
            for e in model.entries()
            if on is not Runner
        }

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with self.session() as session:

            def call(ports: Ports, values: list[Array]) -> list[Array]:
                index = ports.entry.index
                return (self.elsewhere.get(index) or session.at(index)).run(values)

            count = decoded_count(inputs[0].size)
            return [decode_row(self.ends, self.slots, call, inputs[0], count)]

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], threads: int
    ) -> Iterator[Result]:
        return super().map(work, items, 1 if self.elsewhere else threads)

    def seconds(self, key: str | None) -> dict[str | None, float]:
        """Of each signature that has run, and first of the one that decodes."""
        entries = [ports.entry for ports in (self.ends.scoring, *self.ends.prefills)]
        found = {e.key: [s.at(e.index).fastest for s in self.idle] for e in entries}
        return {
            name: min(times) for name, times in found.items() if min(times, default=np.inf) < np.inf
        }


class CachedReference(Reference):
    """Its samples are rows of ids, under the key of the signature that decodes."""

    def __init__(self, language: LanguageModel, threads: int) -> None:
        view = None if language.obstacle else language.view(language.source)
        super().__init__(view or language.source, threads)
        self.language = language
        self.tasks[language.key] = _task(0)

    def counterparts(
        self, path: Path, quantized: Model, on: type[Runner] = Runner
    ) -> Iterator[tuple[Entry, Entry, Runner]]:
        decoder = Decoder(path, quantized, self.language.slots, on)
        yield self._entry(self.language.ends.scoring), self._entry(decoder.ends.scoring), decoder

    def expected(self, entry: Entry, samples: Subset, states: Mapping[int, int]) -> Iterator[Pair]:
        language, count = self.language, decoded_count(self.language.length)
        if language.obstacle:
            with language.driver() as call:
                for ids, *_ in map(samples.__getitem__, range(len(samples))):
                    yield [ids], [decode_row(language.ends, language.slots, call, ids, count)]
        else:
            for inputs, (logits,) in super().expected(self.model.entries()[0], samples, {}):
                yield inputs, [logits[:, -count:]]
        self.fastest = dict(language.float_seconds)

    def _entry(self, ports: Ports) -> Entry:
        entry, place = ports.entry, ports.logits or 0
        ids = Tensor("tokens", (1, self.language.length), "int32")
        ends = Subgraph([ids], [entry.subgraph.outputs[place]], [])
        return Entry(entry.key, 0, ends, [ids.name], [entry.output_names[place]])


def signature_tasks(model: Model) -> dict[str | None, Task]:
    """Only logits count, so the caches that a signature gives steer nothing."""
    decode = ends_of(model).scoring
    return {e.key: Task([]) for e in model.entries()} | {
        decode.entry.key: _task(decode.logits or 0)
    }


def _task(place: int) -> Task:
    return Task([Tokens(part=Part(place), assumed="it decodes with a KV cache", ids=0)])


def reference_for(source: Source, driven: LanguageModel | None, threads: int) -> Reference:
    """`driven` is the source as a model with a cache, if its samples are rows of ids."""
    if driven:
        return CachedReference(driven, threads)
    return Reference(source.model, threads, source.original)
