"""The preprocessing that a model's TFLite metadata asks for.

Field numbers are from metadata_schema.fbs in tflite-support, which LiteRT ships no reader for.
"""

from __future__ import annotations

import struct
from math import isfinite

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
    try:
        subgraph = _items(content, _follow(content, 0), _SUBGRAPHS)[entry.index]
        tensor = _items(content, _follow(content, subgraph), _INPUTS)[place]
        for item in _items(content, _follow(content, tensor), _PROCESS_UNITS):
            unit = _follow(content, item)
            if (kind := _field(content, unit, _OPTIONS_TYPE)) and content[kind] == _NORMALIZATION:
                options = _follow(content, _field(content, unit, _OPTIONS))
                mean, std = _floats(content, options, _MEAN), _floats(content, options, _STD)
                if mean and std and all(std) and all(map(isfinite, mean + std)):
                    return Preprocess(mean=mean, std=std)
    except (struct.error, IndexError):
        pass
    return None


def _follow(content: bytes, position: int) -> int:
    return position + int(struct.unpack_from("<I", content, position)[0])


def _field(content: bytes, table: int, number: int) -> int:
    """The position of a table's field, or 0 if it is absent."""
    layout = table - struct.unpack_from("<i", content, table)[0]
    if 4 + 2 * number >= struct.unpack_from("<H", content, layout)[0]:
        return 0
    offset = int(struct.unpack_from("<H", content, layout + 4 + 2 * number)[0])
    return offset and table + offset


def _items(content: bytes, table: int, number: int) -> range:
    """The positions of the four-byte items in a vector field."""
    if not (field := _field(content, table, number)):
        return range(0)
    vector = _follow(content, field)
    count = min(struct.unpack_from("<I", content, vector)[0], _MAX_ITEMS)
    return range(vector + 4, vector + 4 + 4 * count, 4)


def _floats(content: bytes, table: int, number: int) -> tuple[float, ...]:
    return tuple(struct.unpack_from("<f", content, at)[0] for at in _items(content, table, number))
