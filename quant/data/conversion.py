"""Brings stored values to an input's type, and refuses those that it cannot hold."""

from __future__ import annotations

from typing import Any

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Preprocess
from quant.data.columns import Column
from quant.data.inputs import Input
from quant.ir.graph import Shape
from quant.ir.grid import Array, along

_STEPS = (("scale", np.multiply, 1.0), ("mean", np.subtract, 0.0), ("std", np.divide, 1.0))


class Feed:
    """One input's samples."""

    def __init__(self, column: Column, wanted: Input, preprocess: Preprocess | None) -> None:
        self.column, self.wanted = column, wanted
        self.steps: list[tuple[np.ufunc, Array]] = []
        for name, operation, neutral in _STEPS:
            numbers = np.ravel(getattr(preprocess, name, neutral))
            if numbers.size != 1:
                numbers = along(numbers, self._channel_axis(name, numbers.size), len(wanted.shape))
            if np.any(numbers != neutral):
                self.steps.append((operation, numbers if numbers.size > 1 else numbers.reshape(())))
        self._tiled: tuple[object, list[Array]] = None, []

    def __len__(self) -> int:
        return self.column.count // self.column.rows_per_sample

    def read(self, index: int) -> Array:
        batch = self.column.rows_per_sample
        rows = [self._row(row) for row in range(index * batch, (index + 1) * batch)]
        if any(row.shape != rows[0].shape for row in rows):
            raise self._refusal(
                index * batch, "rows of one size in a batch", "others", "Resize them."
            )
        return rows[0] if batch == 1 else np.concatenate(rows)

    def _channel_axis(self, name: str, channels: int) -> int:
        shape = self.wanted.shape
        for axis in (-1, -3, -2):
            if len(shape) >= -axis and shape[axis] == channels:
                return axis
        raise InputError(
            "bad_recipe",
            f"Recipe field preprocess.{name}: it has {channels} values, and input {self.wanted} "
            "has no channel axis of that size. Give one value, or one per channel.",
            f"preprocess.{name}",
        )

    def _row(self, row: int) -> Array:
        stored = self.column.read(row)
        with np.errstate(all="ignore"):
            values = self._preprocessed(stored).astype(self.wanted.dtype, copy=False)
            if self.wanted.dtype.kind in "fc":
                if not (sound := np.isfinite(values)).all():
                    expected = f"finite numbers that {self.wanted.dtype} can hold"
                    raise self._refusal(row, expected, _first(stored, sound), "Remove or fill it.")
            elif stored.dtype != values.dtype and not (sound := np.asarray(values == stored)).all():
                expected = f"whole numbers that {self.wanted.dtype} can hold"
                remedy = "Check that the array is meant for this input."
                raise self._refusal(row, expected, _first(stored, sound), remedy)
        rows = self.wanted.usage.strict_table
        if rows and not (sound := (values > -1) & (values < rows)).all():
            expected = f"ids from 0 to {rows - 1}, the rows of the table that it indexes"
            remedy = "Use the model's own tokenizer, and check that no two inputs are swapped."
            raise self._refusal(row, expected, _first(values, sound), remedy, "ids_beyond_table")
        return values

    def _preprocessed(self, stored: Array) -> Array:
        if not self.steps:
            return stored
        values = stored.astype(np.result_type(stored.dtype, np.float32), copy=False)
        for (operation, _), numbers in zip(
            self.steps, self._operands(values.shape, values.dtype), strict=True
        ):
            operation(values, numbers, out=values)
        return values

    def _operands(self, shape: Shape, dtype: np.dtype[Any]) -> list[Array]:
        """Repeated along a whole line of pixels, as NumPy is slow over an axis of three."""
        key, operands = self._tiled
        if key != (shape, dtype):
            operands = [
                (numbers * np.ones(shape[-2:]) if numbers.ndim else numbers).astype(dtype)
                for _, numbers in self.steps
            ]
            self._tiled = (shape, dtype), operands
        return operands

    def _refusal(
        self, row: int, expected: str, found: str, remedy: str, code: str = "bad_values"
    ) -> InputError:
        return InputError(
            code,
            f"Input {self.wanted} needs {expected}, and {self.column.origin(row)} has {found}. "
            f"{remedy}",
        )


def _first(values: Array, sound: Array) -> str:
    """The first value that is not sound, and where it is."""
    place = np.unravel_index(np.argmin(sound), values.shape)
    return f"{str(values[place]).replace('nan', 'NaN')} at {[int(index) for index in place]}"
