"""The preprocessing that a model's TFLite metadata asks for.

Field numbers are from metadata_schema.fbs in tflite-support, which LiteRT ships no reader for.
"""

from __future__ import annotations

import struct
from contextlib import suppress
from math import isfinite

from flatbuffers.number_types import Float32Flags, Uint8Flags
from flatbuffers.table import Table

from quant.api.recipe import Preprocess
from quant.ir.graph import Entry, Model

_SUBGRAPHS, _INPUTS, _PROCESS_UNITS = 3, 2, 4
_OPTIONS_TYPE, _OPTIONS, _NORMALIZATION = 0, 1, 1
_MEAN, _STD = 0, 1
_MAX_ITEMS = 4096


def stated_preprocess(model: Model, entry: Entry, place: int) -> Preprocess | None:
    """How raw values become an entry's input number `place`. Damaged metadata says nothing."""
    content = model.metadata.get("TFLITE_METADATA", b"")
    if content[4:8] != b"M001":
        return None
    # The library raises a TypeError for an offset that is out of range.
    with suppress(struct.error, IndexError, TypeError, ValueError):
        root = Table(content, Table(content, 0).Indirect(0))
        subgraph = _tables(root, _SUBGRAPHS)[entry.index]
        for unit in _tables(_tables(subgraph, _INPUTS)[place], _PROCESS_UNITS):
            if unit.GetSlot(_slot(_OPTIONS_TYPE), 0, Uint8Flags) == _NORMALIZATION:
                options = Table(content, unit.Indirect(unit.Pos + unit.Offset(_slot(_OPTIONS))))
                mean, std = _floats(options, _MEAN), _floats(options, _STD)
                if mean and std and all(std) and all(map(isfinite, mean + std)):
                    return Preprocess(mean=mean, std=std)
    return None


def _slot(field: int) -> int:
    """A vtable starts with two sizes, and then has two bytes for each field."""
    return 4 + 2 * field


def _tables(table: Table, field: int) -> list[Table]:
    if not (offset := table.Offset(_slot(field))):
        return []
    start, count = table.Vector(offset), min(table.VectorLen(offset), _MAX_ITEMS)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(count)]


def _floats(table: Table, field: int) -> tuple[float, ...]:
    if not (offset := table.Offset(_slot(field))):
        return ()
    return tuple(table.GetVectorAsNumpy(Float32Flags, offset)[:_MAX_ITEMS].tolist())
