"""The model that a caller's `metric` is given."""

from __future__ import annotations

import contextlib
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from quant.api.errors import InputError
from quant.data.inputs import Input
from quant.data.usage import Usage
from quant.ir.grid import Array

Details = dict[str, Any]


class Runnable(Interpreter):  # type: ignore[misc]
    """A LiteRT interpreter that can also be called, with real values whatever its ends store.

    `model(x)` or `model(ids=ids, mask=mask)` takes one sample, or many along axis 0. It returns
    the output, or a dict of the outputs if there are several. `content` is the file's bytes.
    """

    def __init__(self, content: bytes) -> None:
        super().__init__(model_content=content)
        self.content = content
        self.allocate_tensors()
        runners = [self.get_signature_runner(key) for key in self.get_signature_list()]
        self._inputs = _named(self.get_input_details(), [r.get_input_details() for r in runners])
        self._outputs = _named(self.get_output_details(), [r.get_output_details() for r in runners])

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        given = dict(zip(self._inputs, inputs, strict=False)) | named
        if given.keys() != self._inputs.keys() or len(inputs) + len(named) != len(given):
            raise TypeError(f"The model takes the inputs {', '.join(self._inputs)}.")
        feeds = [_samples(name, port, given[name]) for name, port in self._inputs.items()]
        runs = [self._run(sample) for sample in zip(*feeds, strict=True)]
        joined = map(_joined, zip(*runs, strict=True))
        outputs = dict(zip(self._outputs, joined, strict=True))
        return outputs if len(outputs) != 1 else outputs.popitem()[1]

    def _run(self, sample: tuple[Array, ...]) -> list[Array]:
        ports = list(zip(self.get_input_details(), sample, strict=True))
        if any(tuple(port["shape"]) != values.shape for port, values in ports):
            for port, values in ports:
                self.resize_tensor_input(port["index"], values.shape)
            self.allocate_tensors()
        for port, values in ports:
            self.set_tensor(port["index"], _stored(values, port))
        self.invoke()
        return [_real(self.get_tensor(port["index"]), port) for port in self._outputs.values()]


def scorer(metric: Callable[[Runnable], float]) -> Callable[[Path], float]:
    """A metric may take long, so it is asked once for each content."""
    scores: dict[bytes, float] = {}

    def score(path: Path) -> float:
        content = path.read_bytes()
        if (key := hashlib.sha256(content).digest()) not in scores:
            scores[key] = _number(metric(Runnable(content)))
        return scores[key]

    return score


def _number(answer: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if math.isfinite(answer):
            return float(answer)
    problem = f"The metric returned {repr(answer)[:100]}."
    raise InputError("bad_metric", f"{problem} Return one finite number, higher for better.")


def _named(ports: list[Details], signatures: list[dict[str, Details]]) -> dict[str, Details]:
    """By their names in a signature, where they have any."""
    names = {
        (port["index"], port["name"]): name
        for signature in reversed(signatures)
        for name, port in signature.items()
    }
    return {str(names.get((port["index"], port["name"]), port["name"])): port for port in ports}


def _samples(name: str, port: Details, values: Any) -> list[Array]:
    array = np.asarray(values)
    wanted = Input(
        name, (), tuple(port["shape_signature"].tolist()), np.dtype(port["dtype"]), Usage()
    )
    if (shape := wanted.fit(array.shape)) is not None and wanted.rows_per_sample(shape) == 1:
        return [array.reshape(shape)]
    if array.ndim and (shape := wanted.fit(array.shape[1:])) is not None:
        batch = wanted.rows_per_sample(shape)
        if len(array) % batch == 0:
            return list(array.reshape(-1, batch * shape[0], *shape[1:]) if shape else array.ravel())
    raise ValueError(f"Input {wanted} takes no whole number of samples from {list(array.shape)}.")


def _joined(results: tuple[Array, ...]) -> Array:
    return results[0] if len(results) == 1 else np.concatenate(list(map(np.atleast_1d, results)))


def _stored(values: Array, port: Details) -> Array:
    scale, zero_point = port["quantization"]
    if scale:
        limits = np.iinfo(port["dtype"])
        values = np.clip(np.rint(values / scale) + zero_point, limits.min, limits.max)
    return np.asarray(values, port["dtype"])


def _real(values: Array, port: Details) -> Array:
    scale, zero_point = port["quantization"]
    return (values.astype(np.float32) - zero_point) * np.float32(scale) if scale else values
