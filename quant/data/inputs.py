"""A model's inputs, as data sees them: the names they answer to and the shapes they take."""

from __future__ import annotations

import re
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from quant.api.errors import InputError
from quant.data.usage import Usage, usage_of
from quant.ir.graph import Entry, Model, Shape
from quant.ir.inputs import fits, input_keys

MAX_SAMPLE_BYTES = 2 << 30
_FEEDABLE = re.compile(r"float(16|32|64)|u?int(8|16|32|64)|bool|complex(64|128)")


@dataclass(frozen=True, eq=False)
class Input:
    """`shape` has -1 where a size is open, and `keys` are its names, the best first."""

    name: str
    keys: tuple[str, ...]
    shape: Shape
    dtype: np.dtype[Any]
    usage: Usage

    def __str__(self) -> str:
        return f"{self.name!r} ({self.dtype}{list(self.shape)})"

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_mask(self) -> bool:
        return self.dtype.kind == "b" or ("mask" in self.name.lower() and not self.usage.table)

    @property
    def batch(self) -> int:
        """How many rows of data make a sample, where they come without the batch axis."""
        return max(self.shape[0], 1) if len(self.shape) > 1 else 1

    def fit(self, row: Shape) -> Shape | None:
        """The shape that a row of data takes in this input, or None if it does not fit.

        Axes of size 1 may be missing or extra, since they leave the order of values alone.
        """
        if 0 in row and 0 not in self.shape:
            return None
        for shape in (row, (1, *row)):
            if fits(self.shape, shape):
                return shape
        if self.batch > 1 and fits(self.shape[1:], row):
            return (1, *row)
        closed = (*(abs(side) for side in self.shape[:1]), *self.shape[1:])
        return closed if _squeezed(row) == _squeezed(closed) else None

    def rows_per_sample(self, row: Shape) -> int:
        return self.batch if row[:1] == (1,) else 1

    def unflattened(self, size: int) -> Shape | None:
        """The shape, with no more than one open size, that holds `size` values in a line."""
        if -1 not in self.shape and prod(self.shape) == size:
            return self.shape
        shape = (1, *self.shape[1:]) if len(self.shape) > 1 else self.shape
        known = prod(side for side in shape if side != -1)
        if shape.count(-1) == 1 and known:
            shape = tuple(size // known if side == -1 else side for side in shape)
        return shape if -1 not in shape and prod(shape) == size else None


def inputs_of(model: Model, entry: Entry) -> list[Input]:
    inputs = []
    for place, (name, tensor) in enumerate(
        zip(entry.input_names, entry.subgraph.inputs, strict=True)
    ):
        if not _FEEDABLE.fullmatch(tensor.dtype):
            raise InputError(
                "unsupported_model",
                f"Input {name!r} has the type {tensor.dtype}, and only numbers can be fed. "
                "Export the model from the point where its input is numbers.",
            )
        dtype = np.dtype(tensor.dtype)
        if tensor.size * dtype.itemsize > MAX_SAMPLE_BYTES:
            raise InputError(
                "too_large",
                f"Input {name!r} of shape {list(tensor.shape)} takes more than "
                f"{MAX_SAMPLE_BYTES:,} bytes, the limit. Export the model with a smaller input.",
            )
        keys = (*input_keys(name, tensor.name), f"#{place}")
        usage = usage_of(model, entry.subgraph, tensor)
        inputs.append(Input(name, keys, tensor.open_shape or tensor.shape, dtype, usage))
    return inputs


def _squeezed(shape: Shape) -> list[int]:
    return [side for side in shape if side != 1]
