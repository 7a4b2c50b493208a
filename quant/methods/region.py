"""Runs a graph a block at a time over many samples, so that memory follows one block."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from queue import Empty, SimpleQueue

import numpy as np

from quant.backends.litert.runtime import Session, runnable, scratch_file
from quant.backends.litert.writer import serialize
from quant.data.workload import Subset
from quant.ir.dtypes import OPAQUE_TYPES
from quant.ir.edit import rooted_at
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ops.roles import has_role, multiplications
from quant.system.parallel import ordered_map

# An array with an axis of samples in front, or a list where their shapes may differ.
Batch = Array | list[Array]

_REGION_VALUES = 8 << 20  # of weights, which XNNPACK copies for each interpreter
_BATCH_BYTES, _LIVE_TENSORS, _MOST_SAMPLES = 192 << 20, 3, 256
_THREAD_WORK = 1 << 31  # multiplications, below which another interpreter does not pay


def is_heavy(model: Model) -> bool:
    """Whether its weights would take more memory than a batch of its activations does."""
    sizes = {t.weight: t.size for t in model.tensors() if t.is_constant and t.is_float}
    return 4 * sum(sizes.values()) > _BATCH_BYTES


def can_stream(subgraph: Subgraph) -> bool:
    """Whether its ops can run a few at a time: it has no state, lists, loops or branches."""
    plain = not any(t.is_variable or t.dtype in OPAQUE_TYPES for t in subgraph.tensors())
    return plain and all(has_role(op, "composite") for op in subgraph.ops if op.callees)


@dataclass
class Region:
    """A run of ops, as a model of its own. `subgraphs` has those that the ops call."""

    graph: Subgraph
    subgraphs: Sequence[Subgraph]
    fastest: float = float("inf")

    def run(self, samples: Sequence[list[Array]], threads: int) -> Iterator[list[Array]]:
        model = Model([*self.subgraphs, runnable(self.graph)])
        model = rooted_at(model, len(self.subgraphs))
        size = sum(map(_weight_values, self.graph.ops))
        work = len(samples) * sum(map(multiplications, self.graph.ops))
        idle: SimpleQueue[Session] = SimpleQueue()
        with ExitStack() as stack:
            # A file is mapped, so that a lookup brings in only the rows that it reads.
            large = size > _REGION_VALUES
            source = stack.enter_context(scratch_file(model)) if large else serialize(model)

            def run(inputs: list[Array]) -> list[Array]:
                try:
                    session = idle.get_nowait()
                except Empty:
                    session = Session(source)
                results = session.run(inputs)
                self.fastest = min(self.fastest, session.fastest)
                idle.put(session)
                return results

            alone = size > 2 * _REGION_VALUES or work < _THREAD_WORK
            yield from ordered_map(run, samples, 1 if alone else threads)


class Stream:
    """`values` has the live tensors of every sample."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        samples: Sequence[Sequence[Array]],
        subgraphs: Sequence[Subgraph],
        threads: int,
    ) -> None:
        self.count = len(samples)
        self.subgraphs = subgraphs
        self.threads = threads
        self.seconds = 0.0  # that one sample has taken so far, at best
        self.values: dict[Tensor, Batch] = {}
        self._store(inputs, iter(samples))

    def advance(self, ops: Sequence[Op], live: Collection[Tensor]) -> None:
        """Run the ops, and keep only the `live` tensors."""
        last_use = {tensor: place for place, op in enumerate(ops) for tensor in op.operands}
        for start, end in _regions(ops):
            kept = {*live, *(tensor for tensor, place in last_use.items() if place >= end)}
            if results := [t for op in ops[start:end] for t in op.outputs if t in kept]:
                self._store(results, self._run(ops[start:end], results))
            self.values = {t: values for t, values in self.values.items() if t in kept}

    def finish(self, ops: Sequence[Op], outputs: list[Tensor]) -> Iterator[list[Array]]:
        """Each sample's outputs in turn, since all of them together may be too large to hold."""
        start = _regions(ops)[-1][0]
        self.advance(ops[:start], {*outputs, *(t for op in ops[start:] for t in op.operands)})
        last = [t for op in ops[start:] for t in op.outputs if t in outputs]
        for sample, found in enumerate(self._run(ops[start:], last)):
            fresh = dict(zip(last, found, strict=True))
            yield [fresh[t] if t in fresh else np.asarray(self.values[t][sample]) for t in outputs]

    def _run(self, ops: Sequence[Op], results: list[Tensor]) -> Iterator[list[Array]]:
        read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
        inputs = [tensor for tensor in read if tensor in self.values]
        samples = [[np.asarray(self.values[t][i]) for t in inputs] for i in range(self.count)]
        region = Region(Subgraph(inputs, results, list(ops)), self.subgraphs)
        yield from region.run(samples, self.threads)
        self.seconds += region.fastest

    def _store(self, tensors: Sequence[Tensor], samples: Iterator[Sequence[Array]]) -> None:
        for sample, found in enumerate(samples):
            for tensor, values in zip(tensors, found, strict=True):
                if sample == 0 and tensor.open_shape:
                    self.values[tensor] = [values] * self.count
                elif sample == 0:
                    self.values[tensor] = np.empty((self.count, *values.shape), values.dtype)
                self.values[tensor][sample] = values


def _weight_values(op: Op) -> int:
    return sum(tensor.size for tensor in op.operands if tensor.is_constant)


def _regions(ops: Sequence[Op]) -> list[tuple[int, int]]:
    """Where each starts and ends. A cut comes before a filter, where few tensors are live."""
    starts, held = [0], 0
    for place, op in enumerate(ops):
        size = _weight_values(op)
        if held and held + size > _REGION_VALUES and multiplications(op):
            starts.append(place)
            held = 0
        held += size
    return list(zip(starts, [*starts[1:], len(ops)], strict=True))


def run_by_regions(
    model: Model,
    index: int,
    samples: Subset | Sequence[Sequence[Array]],
    threads: int,
    timed: Callable[[float], None] = lambda seconds: None,
) -> Iterator[list[Array]]:
    """A subgraph's outputs for each sample. `timed` is told how long one whole run takes."""
    subgraph = model.subgraphs[index]
    inner = (t.size for t in subgraph.tensors() if not t.is_constant and t not in subgraph.outputs)
    count = max(_BATCH_BYTES // (_LIVE_TENSORS * 4 * max(inner, default=1) + 1), 1)
    count = min(count, _MOST_SAMPLES)
    for start in range(0, len(samples), count):
        batch = [samples[place] for place in range(start, min(start + count, len(samples)))]
        stream = Stream(subgraph.inputs, batch, model.subgraphs, threads)
        yield from stream.finish(subgraph.ops, subgraph.outputs)
        timed(stream.seconds)
