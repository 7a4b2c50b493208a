"""Runs models on LiteRT."""

from __future__ import annotations

import copy
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quant.api.errors import FewbitsError
from quant.backends.litert.in_place import with_safe_buffers
from quant.backends.litert.reader import subgraph_ends
from quant.backends.litert.spellings import for_xnnpack
from quant.backends.litert.writer import serialize, write
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ops.fake_quant import replay
from quant.ops.roles import has_role, is_streaming
from quant.system.pages import map_file, release_pages
from quant.system.parallel import ordered_map

Item = TypeVar("Item")
Result = TypeVar("Result")
Kernels = Literal["xnnpack", "builtin", "reference"]

# XNNPACK copies the weights for each interpreter. These bound what the copies may add up to.
MAX_PACKED_BYTES = 1 << 30
LARGE_MODEL_BYTES = 600 << 20

_WHOLE_MODEL = -1  # as a subgraph to allocate, which also applies XNNPACK
_RESOLVERS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}


class RunError(FewbitsError):
    """LiteRT refused to load or to run a model."""

    def __init__(self, cause: Exception) -> None:
        super().__init__("run_failed", " ".join(str(cause).split())[:500])


def default_kernels(model: Model) -> Kernels:
    """XNNPACK, unless its copy of the weights would double the memory of a large job."""
    floats = {t.weight: t.size for t in model.tensors() if t.is_constant and t.is_float}
    # XNNPACK also holds what a conversion makes of a constant.
    converted = (op for op in model.ops() if has_role(op, "conversion") and op.input(0).is_constant)
    weights = 4 * (sum(floats.values()) + sum(op.output.size for op in converted))
    return "xnnpack" if weights < LARGE_MODEL_BYTES else "builtin"


class Session:
    """One interpreter, on one thread, for one subgraph of a file."""

    def __init__(self, source: Path | bytes, kernels: Kernels = "xnnpack", subgraph: int = 0):
        where = (
            {"model_content": source} if isinstance(source, bytes) else {"model_path": str(source)}
        )
        try:
            self.interpreter = Interpreter(
                **where, num_threads=1, experimental_op_resolver_type=_RESOLVERS[kernels]
            )
            # The public methods gather every tensor's details, which costs more than a small run.
            self.native = self.interpreter._interpreter
            self.inputs = self.native.InputIndices().tolist()
            # An open size is declared as 1, which may be too small to allocate for.
            self.waiting = not subgraph and any(
                -1 in self.native.TensorSizeSignature(index, 0)[1:] for index in self.inputs
            )
            if not self.waiting:
                self.native.AllocateTensors(_WHOLE_MODEL)
        except (RuntimeError, ValueError) as error:
            raise RunError(error) from None
        self.outputs = self.native.OutputIndices().tolist()
        if subgraph:
            self.inputs, self.outputs = _ends(source, subgraph)
        self.source = source
        self.others: dict[int, Session] = {}
        self.subgraph = subgraph
        self.shapes: list[tuple[int, ...]] = []
        self.fastest = float("inf")

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            self._resize([values.shape for values in inputs])
            self.native.ResetVariableTensors()
            for index, values in zip(self.inputs, inputs, strict=True):
                self.native.SetTensor(index, values, self.subgraph)
            start = time.perf_counter()
            self.native.Invoke(self.subgraph)
            self.fastest = min(self.fastest, time.perf_counter() - start)
            return [self._read(index) for index in self.outputs]
        except (RuntimeError, ValueError) as error:
            raise RunError(error) from None

    def at(self, subgraph: int) -> Session:
        """Another subgraph of the file, on the same interpreter and so with no further memory."""
        if subgraph not in self.others:
            other = self.others[subgraph] = copy.copy(self)
            other.inputs, other.outputs = _ends(self.source, subgraph)
            other.subgraph, other.shapes, other.fastest = subgraph, [], float("inf")
            other.others = {}
        return self.others[subgraph]

    def _read(self, index: int) -> Array:
        try:
            return self.native.GetTensor(index, self.subgraph)  # type: ignore[no-any-return]
        except ValueError:  # LiteRT refuses to copy a tensor that has no values
            shape = self.native.TensorSize(index, self.subgraph)
            if shape.all():
                raise
            return np.zeros(shape, self.native.TensorType(index, self.subgraph))

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        if shapes != self.shapes:
            for index, shape in zip(self.inputs, shapes, strict=True):
                self.native.ResizeInputTensor(
                    index, np.array(shape, np.int32), False, self.subgraph
                )
            self.native.AllocateTensors(_WHOLE_MODEL if self.waiting else self.subgraph)
            self.waiting = False
            self.shapes = shapes

    def ops_off_xnnpack(self) -> dict[str, int]:
        """The first subgraph's ops that were left to the builtin kernels, counted by type."""
        native = self.native
        nodes = range(native.NumNodes())
        delegates = [node for node in nodes if native.NodeName(node) == "DELEGATE"]
        writers = {int(t): node for node in nodes for t in native.NodeOutputs(node)}
        # Walking back from the outputs meets a delegate in place of the ops that it took.
        seen, stack = set(delegates), [*self.outputs]
        stack += [int(tensor) for node in delegates for tensor in native.NodeInputs(node)]
        while stack:
            node = writers.get(stack.pop())
            if node is not None and node not in seen:
                seen.add(node)
                stack += native.NodeInputs(node).tolist()
        return dict(Counter(native.NodeName(node) for node in sorted(seen - set(delegates))))


def _ends(source: Path | bytes, subgraph: int) -> tuple[list[int], list[int]]:
    return subgraph_ends(source if isinstance(source, bytes) else map_file(source), subgraph)


class Runner:
    """Runs a file on many samples, with an interpreter for each thread."""

    def __init__(self, path: Path, model: Model, subgraph: int, kernels: Kernels) -> None:
        self.path = path
        self.kernels = kernels
        self.subgraph = subgraph
        self.streaming = is_streaming(model)
        self.idle: list[Session] = []

    def open(self) -> Session:
        return Session(self.path, self.kernels, self.subgraph)

    @contextmanager
    def session(self) -> Iterator[Session]:
        try:
            session = self.idle.pop()
        except IndexError:
            session = self.open()
        yield session
        self.idle.append(session)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        with self.session() as session:
            return session.run(inputs)

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], threads: int
    ) -> Iterator[Result]:
        """Apply a function that calls `run`, on as many threads as state and memory allow."""
        if self.streaming or self.kernels != "xnnpack":
            self.idle.clear()
            return map(work, items)
        affordable = max(1, MAX_PACKED_BYTES // self.path.stat().st_size)
        return ordered_map(work, items, min(threads, affordable))

    @property
    def fastest(self) -> float:
        return min((session.fastest for session in self.idle), default=0.0)

    def seconds(self, key: str | None) -> dict[str | None, float]:
        """The fastest run of each signature that a call of this one has involved."""
        return {key: self.fastest}


@contextmanager
def scratch_file(model: Model) -> Iterator[Path]:
    """The model as a file, which interpreters map and so share."""
    with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
        write(model, file)
        file.flush()
        release_pages(file.tell())
        yield Path(file.name)


def runnable(subgraph: Subgraph) -> Subgraph:
    replayed = replay(subgraph)
    replayed.ops = [new for op in replayed.ops for new in for_xnnpack(op)]
    replayed.ops = with_safe_buffers(replayed)
    return replayed


def runnable_model(model: Model) -> Model:
    return replace(model, subgraphs=[runnable(subgraph) for subgraph in model.subgraphs])


@contextmanager
def running(
    model: Model,
    index: int,
    outputs: list[Tensor] | None = None,
    after: Callable[[Op], list[Op]] | None = None,
) -> Iterator[Runner]:
    """Run a float subgraph with its trained grids, for its own outputs or for other tensors.

    `after` gives ops to run straight after an op, while its result is still in the cache.
    """
    subgraph = model.subgraphs[index]
    ops = [new for op in subgraph.ops for new in (op, *(after(op) if after else ()))]
    edited = Subgraph(subgraph.inputs, outputs or subgraph.outputs, ops)
    subgraphs = [edited if s is subgraph else s for s in model.subgraphs]
    if not any(op.callees for op in model.ops()):
        subgraphs, index = [edited], 0
    probe = Model([runnable(s) for s in subgraphs])
    with scratch_file(probe) as path:
        yield Runner(path, probe, index, default_kernels(model))


def fragment(
    inputs: list[Tensor], outputs: list[Tensor], ops: list[Op], kernels: Kernels = "builtin"
) -> Session:
    """Runs a few ops on their own."""
    return Session(serialize(Model([runnable(Subgraph(inputs, outputs, ops))])), kernels)


def to_stored(values: Array, tensor: Tensor) -> Array:
    if tensor.grid and values.dtype == np.float32:
        return tensor.grid.encode(values)
    return values


def to_real(values: Array, tensor: Tensor) -> Array:
    return tensor.grid.decode(values) if tensor.grid else values
