"""Packs the tables that a model has thousands of.

The generated classes pack a field at a time, which took a third of a small job.
"""

from __future__ import annotations

import struct
from typing import Any

import flatbuffers
import numpy as np

from quant.ir.grid import Array


class Builder(flatbuffers.Builder):  # type: ignore[misc]
    """Stores equal vectors once. Zero points alone would take 16 bytes per channel."""

    def __init__(self) -> None:
        super().__init__(1 << 16)
        self.vectors: dict[object, int] = {}
        self.layouts: dict[tuple[int, ...], int] = {}

    def CreateNumpyVector(self, values: Array) -> int:
        key = (values.dtype.char, values.tobytes())
        if key not in self.vectors:
            self.vectors[key] = super().CreateNumpyVector(values)
        return self.vectors[key]

    def integers(self, values: tuple[int, ...]) -> int:
        if values not in self.vectors:
            self.vectors[values] = self.words(len(values), *values)
        return self.vectors[values]

    def words(self, *values: int) -> int:
        size = 4 * len(values)
        self.Prep(4, size)
        self.head -= size
        struct.pack_into(f"<{len(values)}i", self.Bytes, self.head, *values)
        return int(self.Offset())

    def layout(self, slots: tuple[int, ...]) -> int:
        """The vtable for a word per slot, in this order."""
        if slots not in self.layouts:
            places = [0] * (max(slots) + 2 & ~1)
            for index, slot in enumerate(slots, 1):
                places[slot] = 4 * index
            header = 4 + 2 * len(places), 4 + 4 * len(slots)
            self.layouts[slots] = self.words(*np.array([*header, *places], "<u2").view("<i4"))
        return self.layouts[slots]


class Table(dict[int, Any]):
    """Fields by their slot in schema.fbs. A tuple is a vector of int32, and 0 or None is absent."""

    def Pack(self, builder: Builder) -> int:  # the name that the generated classes call
        numbers, targets = {}, {}
        for slot, value in self.items():
            if isinstance(value, int):
                if value:
                    numbers[slot] = value
            elif isinstance(value, tuple):
                targets[slot] = builder.integers(value)
            elif isinstance(value, str):
                targets[slot] = builder.CreateSharedString(value)
            elif isinstance(value, np.ndarray):
                targets[slot] = builder.CreateNumpyVector(value)
            elif value is not None:
                targets[slot] = value.Pack(builder)
        layout = builder.layout((*targets, *numbers))
        builder.Prep(4, 0)
        # Offsets count from the buffer's end, and a pointer from its own place.
        start = builder.Offset() + 4 + 4 * (len(targets) + len(numbers))
        pointers = (start - 4 * index - target for index, target in enumerate(targets.values(), 1))
        return builder.words(layout - start, *pointers, *numbers.values())
