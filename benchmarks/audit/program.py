"""A .tflite file as an application calls it, whatever types its ends have."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

Array = np.ndarray[Any, Any]
Run = Callable[..., list[Array]]  # from a model's inputs to its outputs, each in the source's order
End = dict[str, Any]  # the interpreter's details of an input or an output


class Program:
    """Takes and gives real values. With `like`, the ends are those of that file, in its order."""

    def __init__(self, model: bytes, like: Program | None = None) -> None:
        self._interpreter = Interpreter(model_content=model, num_threads=1)
        self._allocated = False
        self.inputs, self.outputs = self._ends("input"), self._ends("output")
        self._parts = [[end] for end in self.outputs]
        if like:
            self.inputs = [_parts_of(end, self.inputs)[0] for end in like.inputs]
            self._parts = [_parts_of(end, self.outputs) for end in like.outputs]
        self._whole = like.outputs if like else self.outputs

    def _ends(self, side: str) -> list[End]:
        keys = {}
        for signature in list(self._interpreter.get_signature_list())[:1]:
            runner = self._interpreter.get_signature_runner(signature)
            keys = {
                end["index"]: key for key, end in getattr(runner, f"get_{side}_details")().items()
            }
            del runner  # the interpreter does not run while this is alive
        ends = getattr(self._interpreter, f"get_{side}_details")()
        return [end | {"key": keys.get(end["index"], end["name"])} for end in ends]

    def __call__(self, *sample: Array, fed_back: Sequence[tuple[int, int]] = ()) -> list[Array]:
        """`fed_back` pairs an input with an output whose bytes it gets, as on a device."""
        grids = {place: self._parts[output][0] for place, output in fed_back}
        if not self._allocated:
            for end, values in zip(self.inputs, sample, strict=True):
                if values.size != np.prod(end["shape"]):
                    end["shape"] = (1, *values.shape)
                    self._interpreter.resize_tensor_input(end["index"], end["shape"])
            self._interpreter.allocate_tensors()
            self._allocated = True
        for place, (end, values) in enumerate(zip(self.inputs, sample, strict=True)):
            grid = grids.get(place, end)
            codes = _encoded(values, grid if grid["dtype"] == end["dtype"] else end)
            self._interpreter.set_tensor(end["index"], codes.reshape(end["shape"]))
        self._interpreter.invoke()
        return [self._joined(*pair) for pair in zip(self._parts, self._whole, strict=True)]

    def invoke(self) -> None:
        """Run again on the last inputs."""
        self._interpreter.invoke()

    def _joined(self, parts: list[End], whole: End) -> Array:
        values = [_decoded(self._interpreter.get_tensor(end["index"]), end) for end in parts]
        if len(values) == 1:
            return values[0]
        return np.concatenate(values, int(np.argmax(whole["shape"] != values[0].shape)))


def _parts_of(whole: End, ends: list[End]) -> list[End]:
    """The end of the same name, or those that `split_outputs` made of it."""
    same = [end for end in ends if end["key"] == whole["key"] or end["name"] == whole["name"]]
    return same or [end for end in ends if end["key"].startswith(whole["key"])]


def _encoded(values: Array, end: End) -> Array:
    scale, zero_point = end["quantization"]
    if scale:
        limits = np.iinfo(end["dtype"])
        values = (np.rint(values.astype(np.float32) / scale) + zero_point).clip(
            limits.min, limits.max
        )
    return values.astype(end["dtype"], copy=False)


def _decoded(codes: Array, end: End) -> Array:
    scale, zero_point = end["quantization"]
    return (codes.astype(np.float32) - zero_point) * np.float32(scale) if scale else codes
