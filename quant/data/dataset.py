"""Tells a dataset's format from its content, and lists what it holds."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from quant.api.errors import InputError
from quant.api.report import ArraySummary, DataSummary
from quant.data.arrays import StoredArray, open_npy, open_npz
from quant.data.formats import ACCEPTED, IMAGE_MARKS, NPY_MARK, head, identify, is_mostly_words
from quant.data.images import IMAGE_SUFFIXES, ImageFile
from quant.data.scratch import Scratch
from quant.system import archives

LABEL_NAMES = ("labels", "label", "y")
MAX_LISTED = 200
_OF_TOKENIZERS = ("merges.txt", "vocab.txt")

Part = StoredArray | ImageFile


@dataclass(eq=False)
class Dataset:
    """Parts and tables are named by their key, or by their path less its extension."""

    scratch: Scratch = field(default_factory=Scratch)
    parts: list[Part] = field(default_factory=list)
    tables: dict[str, Path] = field(default_factory=dict)
    format: str = "npy"
    texts: list[Path] = field(default_factory=list)  # for a language model
    tokenizer: Path | None = None


def open_dataset(path: Path, takes_text: bool = False) -> Dataset:
    """Parts come in the natural order of their names, whatever order they were packed in."""
    if not path.is_file() and not path.is_dir():
        raise InputError("bad_data", f"The data {path.name!r} is no file or folder. {ACCEPTED}")
    # A lone file's name is not used, since an upload does not keep it.
    dataset, kind = Dataset(), "folder" if path.is_dir() else identify(path)
    if kind == "npy":
        dataset.parts.append(open_npy("data", path))
    elif kind == "image":
        dataset.parts.append(ImageFile("image", "", path))
    elif kind == "csv":
        dataset.tables["data"] = path
        dataset.texts = [path] if is_mostly_words(path) else []
    elif kind == "folder":
        _add_folder(dataset, path)
    elif kind == "zip" and _add_npz(dataset, path, ""):
        dataset.format = "npz"
    else:
        archives.unpack(path, dataset.scratch.folder / "files")
        _add_folder(dataset, dataset.scratch.folder / "files")
    if not (dataset.parts or dataset.tables or (takes_text and dataset.texts)):
        raise InputError("bad_data", f"The data holds no array, image or CSV. {ACCEPTED}")
    if any(isinstance(part, ImageFile) for part in dataset.parts):
        dataset.format = "images"
    elif not dataset.parts:
        dataset.format = "csv"
    dataset.parts.sort(key=lambda part: natural_order(part.name))
    dataset.texts.sort(key=lambda text: natural_order(str(text)))
    return dataset


def natural_order(name: str) -> tuple[str, str]:
    """A key that puts 2 before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def unnumbered(name: str) -> str:
    """What the names of a numbered series have in common."""
    return re.sub(r"[0-9]+", "*", name)


def listing(names: list[str], limit: int = 8) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def describe(path: Path) -> DataSummary:
    dataset = open_dataset(path, takes_text=True)
    try:
        return _describe_arrays(dataset)
    except InputError:
        if dataset.parts or not dataset.texts:
            raise
    return DataSummary(format="text", samples=len(dataset.texts), arrays=[])


def _describe_arrays(dataset: Dataset) -> DataSummary:
    groups: defaultdict[str, list[Part]] = defaultdict(list)
    for part in dataset.parts:
        groups["images" if isinstance(part, ImageFile) else unnumbered(part.name)].append(part)
    arrays = [summary for name, parts in groups.items() for summary in _summaries(name, parts)]
    if dataset.format == "csv":
        from quant.data.table import read_table

        for name, file in dataset.tables.items():
            shape = read_table(name, file, dataset.scratch).values.shape
            arrays.append(ArraySummary(name=name, type="float64", shape=list(shape)))
    shapes = (array.shape for array in arrays)
    largest = max(shapes, key=lambda shape: (len(shape) > 1, shape[:1]), default=[])
    if not (samples := sum(largest[:1])):
        raise InputError("bad_data", "The data holds no samples. Axis 0 of an array counts them.")
    return DataSummary(format=dataset.format, samples=samples, arrays=arrays[:MAX_LISTED])


def _summaries(name: str, parts: list[Part]) -> list[ArraySummary]:
    arrays = [part for part in parts if isinstance(part, StoredArray)]
    if arrays and len(arrays) < 3:
        return [ArraySummary(name=a.name, type=a.dtype.name, shape=list(a.shape)) for a in arrays]
    shapes = {part.shape for part in parts}
    sides = [side[0] if len(set(side)) == 1 else -1 for side in zip(*shapes, strict=False)]
    dtype = arrays[0].dtype.name if arrays else "uint8"
    return [ArraySummary(name=name, type=dtype, shape=[len(parts), *sides])]


def _add_npz(dataset: Dataset, path: Path, prefix: str) -> bool:
    members = archives.zip_members(path)
    if is_npz := all(name.lower().endswith(".npy") for name in members):
        dataset.parts += open_npz(path, members, prefix)
    return is_npz


def _add_folder(dataset: Dataset, folder: Path) -> None:
    for relative in archives.files_below(folder):
        path = folder / relative
        suffix, start = path.suffix.lower(), head(path)
        name = relative[: len(relative) - len(suffix)]
        if start.startswith(NPY_MARK) or suffix == ".npy":
            dataset.parts.append(open_npy(name, path))
        elif IMAGE_MARKS.match(start) or suffix in IMAGE_SUFFIXES:
            dataset.parts.append(ImageFile(name, path.suffix, path))
        elif suffix == ".npz":
            _add_npz(dataset, path, f"{name}/")
        elif suffix in (".csv", ".tsv"):
            dataset.tables[name] = path
        elif suffix in (".txt", ".jsonl") and path.name not in _OF_TOKENIZERS:
            dataset.texts.append(path)
        elif path.name.lower().endswith("tokenizer.json"):
            dataset.tokenizer = path
