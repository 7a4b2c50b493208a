"""Tells a data file's format from its content. Cheap enough for an upload, and needs no NumPy."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Literal

from quant.api.errors import InputError
from quant.system import archives

Format = Literal["npy", "zip", "tar", "image", "csv"]

ACCEPTED = "Give a .npy, .npz or CSV file, or a folder, zip or tar of images or .npy files."
NPY_MARK = b"\x93NUMPY"
# The comment on a member of a .npz whose axis 0 counts the items of a Python iterable.
ITERATED_MARK = b"items of an iterable"
IMAGE_MARKS = re.compile(rb"\xff\xd8\xff|\x89PNG|BM.{4}\0{4}|RIFF.{4}WEBP", re.DOTALL)
_WORDS_OF_A_TEXT = 32
_MISTAKEN = {
    rb"\x80[\x02-\x05]": "is a pickle, which is never loaded because it can run code",
    rb".{4}TFL3": "is a .tflite model",
    rb"\x89HDF": "is an HDF5 file",
    rb"PAR1": "is a Parquet file",
    rb"\xd0\xcf\x11\xe0": "is a spreadsheet's own file",
}


def head(path: Path, size: int = 16) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def text_encoding(path: Path) -> str:
    """UTF-8, or what a byte-order mark says."""
    return json.detect_encoding(head(path))


def is_mostly_words(path: Path) -> bool:
    text = head(path, 4096).decode(text_encoding(path), errors="replace")
    return sum(map(str.isalpha, text)) > 2 * sum(map(str.isdigit, text))


def identify(path: Path) -> Format:
    """Raises InputError for a file that is plainly not data. A .npz is a zip."""
    if kind := archives.kind(path):
        members = archives.zip_members(path) if kind == "zip" else {}
        if "xl/workbook.xml" in members or "content.xml" in members:
            raise InputError("bad_data", "The data is a spreadsheet's own file. Save it as CSV.")
        if any(name.endswith("/data.pkl") for name in members):
            remedy = "Save the tensors with np.savez, or pass them to fewbits.quantize."
            raise InputError("bad_data", f"The data is PyTorch's pickle, never loaded. {remedy}")
        return kind
    start = head(path, 4096)
    if start.startswith(NPY_MARK):
        return "npy"
    if IMAGE_MARKS.match(start):
        return "image"
    known = (cause for mark, cause in _MISTAKEN.items() if re.match(mark, start, re.DOTALL))
    problem = next(known, None) if start else "is empty"
    text = start.decode(text_encoding(path), errors="replace")
    is_whole = len(start) < 4096 and len(text.split()) < _WORDS_OF_A_TEXT
    if re.search("[\0-\x08]", text) or (is_whole and not re.search(r"\d|(?i:true|false)", text)):
        problem = problem or "is in no known format, or holds no numbers"
    if problem:
        raise InputError("bad_data", f"The data file {problem}. {ACCEPTED}")
    return "csv"
