"""Numbers as spreadsheets write them, with a decimal point or a decimal comma."""

from __future__ import annotations

import re
from typing import Literal

Mark = Literal[".", ","]

_WORDS = {"true": 1.0, "false": 0.0}
# The minus sign, the no-break spaces and the apostrophe that locales put in numbers.
_PLAIN = str.maketrans("\u2212\u00a0\u202f\u2009\u2019", "-   '")


def _pattern(mark: str, groupers: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}([{groupers}])\d{{3}}(?:\1\d{{3}})*|\d+"
    return re.compile(rf"[-+]?(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ", '"), ",": _pattern(",", ". '")}


def number(cell: str, mark: Mark) -> float | None:
    """A cell's value, where `mark` is the decimal mark and the other one groups thousands."""
    cell = cell if cell.isascii() else cell.translate(_PLAIN)
    if not (found := _PATTERNS[mark].fullmatch(cell)):
        return _WORDS.get(cell.lower())
    return float(cell.replace(found[1] or " ", "").replace(",", "."))


def is_number(cell: str) -> bool:
    return cell.isdecimal() or number(cell, ".") is not None or number(cell, ",") is not None


def marks_that_fit(cell: str) -> list[Mark]:
    """Both fit 1.234, and only one fits 0.5. A cell with neither in it says nothing."""
    marks: list[Mark] = [".", ","] if "." in cell or "," in cell else []
    return [mark for mark in marks if number(cell, mark) is not None]
