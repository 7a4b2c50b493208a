"""Decides which columns of a CSV feed which input, and which holds the labels."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from quant.api.errors import InputError
from quant.data.arrays import BLOCK_BYTES, StoredArray
from quant.data.dataset import Dataset, listing, natural_order
from quant.data.images import ImageLayout
from quant.data.inputs import Input
from quant.data.matching import Match
from quant.data.samples import note
from quant.data.scratch import Scratch
from quant.data.table import Table, read_table
from quant.ir.graph import Shape

# Columns that are left out if, and only if, the input has no room for them.
_BOOKKEEPING = re.compile(r"|#|unnamed: \d+|id|index|row|date|time|timestamp|datetime")
_OUTCOMES = ("class", "target")


def match_tables(dataset: Dataset, inputs: list[Input], header: Sequence[str]) -> Match:
    """`header` names the columns that fed a lone input in the calibration data."""
    if len(dataset.tables) > 1:
        raise InputError(
            "bad_data",
            f"The data has several CSV files: {listing([repr(name) for name in dataset.tables])}. "
            "Join them into one with a row per sample, or name each after a signature.",
        )
    ((name, path),) = dataset.tables.items()
    table = read_table(name, path, dataset.scratch)
    names = [name.casefold() for name in table.names]
    feeds = [_named_columns(names, wanted, inputs) for wanted in inputs]
    if len(inputs) == 1:
        label, feeds[0] = _lone_input_columns(names, feeds[0], inputs[0])
        feeds[0] = _as_in_header(header, names, feeds[0])
    else:
        taken = {column for feed in feeds for column in feed}
        label = _label_column({n: c for c, n in enumerate(names) if c not in taken}, ("y",))

    match = Match([], header=[names[column] for column in feeds[0]])
    for wanted, columns in zip(inputs, feeds, strict=True):
        if not columns or (shape := wanted.unflattened(len(columns))) is None:
            raise _width_error(table, wanted, columns, label, len(inputs) > 1)
        # Text has no type, but whole numbers for an image are pixels, which need `preprocess`.
        is_image = len(shape) == 4 and ImageLayout.of(shape) and min(shape[1:3]) > 2
        is_raw = is_image and all(table.is_whole[column] for column in columns)
        dtype = "int64" if is_raw else "float64"
        match.feeds.append([_extract(table, columns, shape, dtype, dataset.scratch)])
    if label is not None:
        match.labels.append(_extract(table, [label], (), "float64", dataset.scratch))
    used = {label, *(column for feed in feeds for column in feed)}
    unused = [f"column {name!r}" for column, name in enumerate(table.names) if column not in used]
    if unused := table.text_columns + unused:
        message = f"The CSV's {listing(unused)} fed no input."
        match.notes.append(note("columns_unused", message, "Check that none of them should."))
    return match


def _named_columns(names: list[str], wanted: Input, inputs: list[Input]) -> list[int]:
    """Those called `input`, or `input_0`, `input[0]` and so on, in their numbers' order."""
    others = {key.casefold() for other in inputs if other is not wanted for key in other.keys}
    pattern = re.compile(
        rf"({'|'.join(re.escape(key.casefold()) for key in wanted.keys)})\W?_?\d*\W?"
    )
    found = [c for c, name in enumerate(names) if pattern.fullmatch(name) and name not in others]
    return sorted(found, key=lambda column: natural_order(names[column]))


def _as_in_header(header: Sequence[str], names: list[str], columns: list[int]) -> list[int]:
    """Other names in the same places are taken for another spelling."""
    places, counts = {name: place for place, name in enumerate(names)}, Counter(names)
    if header and len(set(header)) == len(header) and all(counts[name] == 1 for name in header):
        return [places[name] for name in header]
    pairs = zip(header, (names[column] for column in columns), strict=False)
    known = set(header) - {""}
    if any(found != expected and found in known for expected, found in pairs):
        odd = next((name for name in header if counts[name] != 1), header[0])
        raise InputError(
            "bad_data",
            f"The CSV has {counts[odd] or 'no'} columns of numbers called {odd!r}, and its other "
            "columns are not where the calibration data has them. Give both files the same "
            "column names, each once.",
        )
    return columns


def _label_column(columns: dict[str, int], more: tuple[str, ...]) -> int | None:
    return next((columns[name] for name in ("labels", "label", *more) if name in columns), None)


def _lone_input_columns(
    names: list[str], named: list[int], wanted: Input
) -> tuple[int | None, list[int]]:
    """The label's column, and the input's."""
    by_name = {name: column for column, name in enumerate(names)}
    # Beside x or z, y is an axis of a sensor.
    y_is_axis = "z" in by_name or ("x" in by_name and wanted.unflattened(1) is None)
    label = _label_column(by_name, () if y_is_axis or "y" in wanted.keys else ("y",))
    if named and wanted.unflattened(len(named)):
        return label, named
    columns = [column for column in range(len(names)) if column != label]
    if not any(names):
        return label, columns
    outcome = _label_column(by_name, _OUTCOMES) if label is None else label
    lean = [column for column in columns if not _BOOKKEEPING.fullmatch(names[column])]
    choices = [(label, columns), (label, lean)]
    choices += [(outcome, [column for column in kept if column != outcome]) for _, kept in choices]
    if not names[0]:  # the index that pandas writes is never a feature
        choices = [(found, [column for column in kept if column]) for found, kept in choices]
    return next((choice for choice in choices if wanted.unflattened(len(choice[1]))), choices[0])


def _width_error(
    table: Table, wanted: Input, columns: list[int], label: int | None, several: bool
) -> InputError:
    size = int(np.prod([side for side in wanted.shape[len(wanted.shape) > 1 :] if side > 0]))
    found = f"{len(columns)} columns of numbers" + (" named after it" if several else "")
    if label is not None:
        found += f", besides the labels in {table.names[label]!r}"
    if table.text_columns:
        found += f", and text or gaps in {listing(table.text_columns)}"
    if several:
        remedy = f"In a header row, call its columns {wanted.name}_0, {wanted.name}_1 and so on."
    elif len(columns) > size:
        remedy = "Remove the extra columns, or add a header row that calls the labels 'label'."
        remedy += " Decimal commas need semicolons between cells." * (len(columns) == 2 * size)
    else:
        remedy = "Put a whole sample on each row."
    return InputError(
        "shape_mismatch" if columns or not several else "missing_input",
        f"Input {wanted} needs {size} numbers a row, and the CSV has {found}. {remedy}",
    )


def _extract(
    table: Table, columns: list[int], shape: Shape, dtype: str, scratch: Scratch
) -> StoredArray:
    count, width = table.values.shape
    step = max(1, BLOCK_BYTES // 8 // (8 * width))

    def blocks() -> Iterator[bytes]:
        for start in range(0, count, step):
            block = np.empty((min(step, count - start), width))
            table.values.read_into(block, start * width)
            yield block[:, columns].astype(dtype).tobytes()

    name = table.values.name if shape else table.names[columns[0]] or "labels"
    return StoredArray(name, np.dtype(dtype), (count, *shape), *scratch.append(blocks()))
