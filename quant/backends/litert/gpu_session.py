"""Runs a file on LiteRT's GPU delegate."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.hardware_accelerator import HardwareAccelerator

from quant.backends.litert.reader import read_file
from quant.backends.litert.runtime import Item, Result, RunError, Runner, Session
from quant.ir.grid import Array


class GpuSession(Session):
    """It loads only if the delegate takes every op. A driver may crash, so isolate its use."""

    def __init__(self, path: Path, subgraph: int = 0) -> None:
        model = read_file(path)
        entry = next(entry for entry in model.entries() if entry.index == subgraph)
        try:
            self.compiled = CompiledModel.from_file(str(path), HardwareAccelerator.GPU)
            self.key = entry.key or self.compiled.get_signature_by_index(0)["key"]
            self.fed = {
                name: self.compiled.create_input_buffer_by_name(self.key, name)
                for name in entry.input_names
            }
            self.filled = {
                name: self.compiled.create_output_buffer_by_name(self.key, name)
                for name in entry.output_names
            }
        except RuntimeError as error:
            raise RunError(error) from None
        self.results = entry.subgraph.outputs
        self.fastest = float("inf")

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            for buffer, values in zip(self.fed.values(), inputs, strict=True):
                buffer.write(np.ascontiguousarray(values))
            self.compiled.run_by_name(self.key, self.fed, self.filled)
            pairs = zip(self.filled.values(), self.results, strict=True)
            return [b.read(t.size, np.dtype(t.dtype).type).reshape(t.shape) for b, t in pairs]
        except RuntimeError as error:
            raise RunError(error) from None

    def ops_off_xnnpack(self) -> dict[str, int]:
        return {}


class GpuRunner(Runner):
    def open(self) -> Session:
        return GpuSession(self.path, self.subgraph)

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], threads: int
    ) -> Iterator[Result]:
        return map(work, items)
