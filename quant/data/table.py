"""Reads a CSV file's numbers, a row per sample, into a scratch file."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from quant.api.errors import InputError
from quant.data.arrays import StoredArray
from quant.data.formats import text_encoding
from quant.data.numerals import Mark, is_number, marks_that_fit, number
from quant.data.scratch import Scratch

MAX_LINE_CHARACTERS = 4_000_000
DELIMITERS = ";\t,| "
# The layout is told from the start of the file: this many rows, or fewer if they are long.
HEAD_ROWS, FEWEST_HEAD_ROWS, HEAD_CELLS = 60, 12, 5000
_NOT_PLAIN = re.compile(r"[^-+.0-9eE]")
_SUMMARY = re.compile(r"(?i)(grand |sub)?totals?:?|sum|average|mean")

Row = tuple[int, list[str]]  # a line number, and its cells up to the last that holds anything


@dataclass
class Table:
    """`values` has the columns that hold numbers. Names are empty where there is no header."""

    values: StoredArray
    names: list[str]
    text_columns: list[str]
    is_whole: list[bool]


@dataclass
class _Layout:
    delimiter: str
    width: int
    numeric: list[int]
    filled: set[int]  # the columns that are not empty throughout the first rows
    header: list[str] = field(default_factory=list)
    first_line: int = 0

    def name(self, column: int) -> str:
        return self.header[column] if column < len(self.header) else ""

    def title(self, column: int) -> str:
        return f"column {self.name(column)[:60]!r}" if self.name(column) else f"column {column + 1}"


def read_table(name: str, path: Path, scratch: Scratch) -> Table:
    layout = _layout(path)
    mark = _decimal_mark(path, layout)
    count, is_whole = 0, np.ones(len(layout.numeric), bool)

    def blocks() -> Iterator[bytes]:
        nonlocal count
        rows = _data_rows(path, layout)
        while block := list(islice(rows, 1 + HEAD_CELLS // layout.width)):
            values = np.array([_numbers(row, layout, mark) for row in block], np.float64)
            count += len(block)
            is_whole[:] &= ((values == np.floor(values)) & (np.abs(values) < 1 << 53)).all(0)
            yield values.tobytes()

    stored, offset = scratch.append(blocks())
    others = sorted(set(range(layout.width)).difference(layout.numeric))
    return Table(
        StoredArray(name, np.dtype(np.float64), (count, len(layout.numeric)), stored, offset),
        [layout.name(column) for column in layout.numeric],
        [layout.title(column) for column in others if column in layout.filled],
        is_whole.tolist(),
    )


def _error(line: int, problem: str) -> InputError:
    return InputError("bad_data", f"Line {line} of the CSV {problem}")


def _lines(path: Path) -> Iterator[str]:
    # Only names and titles can be in another code page, and no number depends on them.
    with path.open(encoding=text_encoding(path), errors="replace", newline="") as file:
        for count, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), 1):
            if len(line) == MAX_LINE_CHARACTERS:
                limit = f"{MAX_LINE_CHARACTERS:,} characters"
                raise _error(count, f"is over {limit}, the limit. Save the data as .npy.")
            yield line.removesuffix("\x1a")


def _rows(path: Path, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise _error(reader.line_num, f"cannot be read ({error}). Check its quotes.") from None


def _data_rows(path: Path, layout: _Layout) -> Iterator[Row]:
    """A header that comes again, as in files that were joined, is passed over."""
    for line, cells in _rows(path, layout.delimiter):
        if line >= layout.first_line and cells != layout.header and not _is_comment(cells):
            yield line, cells


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's #N/A and #DIV/0! are no comments."""
    return cells[0] == "#" or cells[0].startswith("# ")


def _is_data(cells: list[str]) -> bool:
    return any(map(is_number, cells)) and not _is_comment(cells)


def _head(path: Path, delimiter: str) -> list[Row]:
    head: list[Row] = []
    cells = 0
    for row in islice(_rows(path, delimiter), HEAD_ROWS):
        head.append(row)
        cells += len(row[1])
        if cells > HEAD_CELLS and len(head) >= FEWEST_HEAD_ROWS:
            break
    return head


def _best_split(path: Path) -> tuple[str, list[Row]]:
    """The delimiter that gives the most rows of numbers, and then the most cells."""
    start = "".join(islice(_lines(path), FEWEST_HEAD_ROWS * 2))
    splits, failure = {}, None
    for delimiter in [mark for mark in DELIMITERS if mark in start] or ",":
        try:
            splits[delimiter] = _head(path, delimiter)
        except InputError as error:
            failure = failure or error

    def merit(delimiter: str) -> tuple[bool, float, int]:
        rows = [cells for _, cells in splits[delimiter] if _is_data(cells)]
        if not rows:
            return False, 0, 0
        cells = [cell for row in rows[-5:] for cell in row[:200] if cell]
        # A semicolon or a tab on most lines is no accident, whatever commas and spaces there are.
        is_sure = delimiter in ";\t" and 2 * sum(len(row) > 1 for row in rows) > len(
            splits[delimiter]
        )
        return is_sure, len(rows) * sum(map(is_number, cells)) / len(cells), len(cells)

    best = max(splits, key=merit, default=None)
    if best is None or not merit(best)[1]:
        raise failure or InputError(
            "bad_data",
            "The data is text with no rows of numbers at its start. Give a CSV with a row per "
            "sample, its cells parted by commas, semicolons or tabs.",
        )
    return best, splits[best]


def _layout(path: Path) -> _Layout:
    delimiter, head = _best_split(path)
    kinds = {line: tuple(map(is_number, cells)) for line, cells in head}
    # The usual row shows which columns hold numbers. Of equally usual ones, the fullest does.
    counts = Counter(kinds[line] for line, cells in head if _is_data(cells))
    usual = max(counts, key=lambda kind: (counts[kind], sum(kind)))
    numeric = [column for column, is_numeric in enumerate(usual) if is_numeric]
    filled = {c for _, cells in head if _is_data(cells) for c, cell in enumerate(cells) if cell}
    layout = _Layout(delimiter, len(usual), numeric, filled)

    headers = []
    for line, cells in head:
        if kinds[line] == usual:
            break
        if len(cells) > numeric[-1] and not any(kinds[line][column] for column in numeric):
            # np.savetxt starts a header with "# ", which a space would part from the first name.
            names = cells[1:] if delimiter == " " and cells[0] == "#" else cells
            headers.append([re.sub(r"^#\s+", "", name) for name in names])
            layout.first_line = line + 1
    if headers:  # a title may be as wide as the header, and a line of units may follow it
        layout.header = max(headers, key=lambda names: len(set(filter(str.isidentifier, names))))
    for line, cells in head:
        if line >= layout.first_line:
            if _is_data(cells):
                break
            layout.first_line = line + 1
    if not headers:
        _find_numbered_header(layout, [row for row in head if row[0] >= layout.first_line])
    layout.width = max(layout.width, len(layout.header))
    return layout


def _find_numbered_header(layout: _Layout, head: list[Row]) -> None:
    """pandas calls unnamed columns 0, 1, 2, ..., and users add `label` or an index to those."""
    (line, cells), rest = head[0], head[1:]
    numerals = [cell for cell in cells if is_number(cell)]
    first = int(numerals[0] == "1")
    if not rest or len(numerals) < 2 or numerals != [str(first + n) for n in range(len(numerals))]:
        return
    columns = [column for column in layout.numeric if column < len(cells)]
    has_words = not all(is_number(cells[column]) for column in columns)
    tops_fractions = any(
        all(column < len(row) and marks_that_fit(row[column]) for _, row in rest)
        for column in columns
    )
    if has_words or (first == 0 and tops_fractions):
        layout.header, layout.first_line = cells, line + 1
    elif len(numerals) > (7 if first else 2):  # a shorter run is well within chance
        raise _error(
            line,
            f"counts up from {first}, so it may be a header or a sample. Remove it, or start the "
            "file with a row of column names.",
        )


def _decimal_mark(path: Path, layout: _Layout) -> Mark:
    """The first number that only one mark can explain decides for the file."""
    doubt = None
    for line, cells in _data_rows(path, layout):
        if not re.search("[.,]", "".join(cells)):
            continue
        for column in (column for column in layout.numeric if column < len(cells)):
            if len(marks := marks_that_fit(cells[column])) == 1:
                return marks[0]
            if marks and (layout.delimiter == ";" or "," in cells[column]):
                doubt = doubt or (line, column, cells[column])
    if doubt:
        line, column, cell = doubt
        raise _error(
            line,
            f"has {cell!r} in {layout.title(column)}, and no number in the file shows whether "
            "that marks decimals or thousands. Save it with commas between cells, a decimal point "
            "and no thousands separators.",
        )
    return "."


def _numbers(row: Row, layout: _Layout, mark: Mark) -> list[float]:
    line, cells = row
    if not layout.numeric[-1] < len(cells) <= layout.width:
        raise _error(
            line,
            f"has {len(cells)} filled cells, where the other rows have {layout.width}. Every row "
            "must be a whole sample: fill or remove it. Decimal commas need semicolons between "
            "cells.",
        )
    picked = cells
    if len(cells) > len(layout.numeric):
        picked = [cells[column] for column in layout.numeric]
        if layout.numeric[0] and _SUMMARY.fullmatch(cells[0]):
            raise _error(line, f"starts with {cells[0]!r}, so it seems to be no sample. Remove it.")
    if mark == "." and not _NOT_PLAIN.search("".join(picked)):
        with suppress(ValueError):
            return list(map(float, picked))
    values = []
    for column, cell in zip(layout.numeric, picked, strict=True):
        if (value := number(cell, mark)) is None:
            style = f" with the decimal mark {mark!r}, as before it" if is_number(cell) else ""
            raise _error(
                line,
                f"has {repr(cell[:60]) if cell else 'nothing'} in {layout.title(column)}, "
                f"where a plain, finite number"
                f"{style} is needed. Correct the cell, or remove the row.",
            )
        values.append(value)
    return values
