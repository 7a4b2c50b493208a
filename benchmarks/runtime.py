"""Runs any tool's .tflite file on LiteRT with XNNPACK, apart from the engine's own check."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from quant.backends.litert.reader import read_file
from quant.ir.grid import Array

Ends = list[dict[str, Any]]  # the interpreter's details of inputs or of outputs


class Runner:
    """A file's first graph, with real values going in and out whatever its own types are."""

    def __init__(
        self, path: Path, threads: int = 1, like: Runner | None = None, xnnpack: bool = True
    ) -> None:
        """With `like`, the inputs and outputs take that file's order: tools may reorder them."""
        kernels = (
            OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        )
        self.interpreter = Interpreter(
            str(path), num_threads=threads, experimental_op_resolver_type=kernels
        )
        self.interpreter.allocate_tensors()
        self.inputs: Ends = self._ends("input", like.inputs if like else [])
        self.outputs: Ends = self._ends("output", like.outputs if like else [])

    def _ends(self, side: str, order: Ends) -> Ends:
        """`key` is the name in the signature, if there is one."""
        keys = {}
        for signature in list(self.interpreter.get_signature_list())[:1]:
            details = getattr(
                self.interpreter.get_signature_runner(signature), f"get_{side}_details"
            )
            keys = {end["index"]: key for key, end in details().items()}
            del details  # the interpreter does not run while a signature's runner is alive
        ends = getattr(self.interpreter, f"get_{side}_details")()
        ends = [end | {"key": keys.get(end["index"], end["name"])} for end in ends]
        for field in ("key", "name"):
            by_field = {end[field]: end for end in ends}
            if order and sorted(by_field) == sorted(end[field] for end in order):
                return [by_field[end[field]] for end in order]
        return ends

    def run(self, sample: Sequence[Array]) -> list[Array]:
        for end, values in zip(self.inputs, sample, strict=True):
            scale, zero_point = end["quantization"]
            if scale:
                limits = np.iinfo(end["dtype"])
                values = (np.rint(values / scale) + zero_point).clip(limits.min, limits.max)
            values = values.astype(end["dtype"], copy=False).reshape(end["shape"])
            self.interpreter.set_tensor(end["index"], values)
        self.interpreter.invoke()
        outputs = []
        for end in self.outputs:
            values = self.interpreter.get_tensor(end["index"]).astype(np.float32)
            scale, zero_point = end["quantization"]
            outputs.append((values - zero_point) * np.float32(scale) if scale else values)
        return outputs

    def run_all(self, samples: Iterable[Sequence[Array]]) -> list[Array]:
        """Each output over all the samples, joined along the batch axis."""
        results = [[np.atleast_1d(output) for output in self.run(sample)] for sample in samples]
        return [np.concatenate(outputs) for outputs in zip(*results, strict=True)]

    def latency_ms(self, sample: Sequence[Array], seconds: float = 0.5) -> float:
        """The median of at least five runs."""
        self.run(sample)
        times: list[float] = []
        deadline = time.perf_counter() + seconds
        while len(times) < 5 or time.perf_counter() < deadline:
            start = time.perf_counter()
            self.interpreter.invoke()
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))


def runs_without_xnnpack(path: Path, sample: Sequence[Array], like: Runner) -> bool:
    try:
        Runner(path, like=like, xnnpack=False).run(sample)
    except RuntimeError:
        return False
    return True


def float_ops(path: Path) -> list[str]:
    """The ops of any graph that read or write float32, other than to convert it."""
    return [
        op.label
        for op in read_file(path).ops()
        if op.kind not in ("QUANTIZE", "DEQUANTIZE")
        and any(tensor.is_float for tensor in (*op.operands, *op.outputs))
    ]


def sqnr_db(reference: Array, result: Array) -> float:
    """10 log10(sum f² / sum (f - q)²), and 200 at most."""
    signal = float(np.square(reference, dtype=np.float64).sum())
    noise = float(np.square(reference - result, dtype=np.float64).sum())
    return 200.0 if noise == 0 else min(200.0, float(10 * np.log10(max(signal, 1e-30) / noise)))
