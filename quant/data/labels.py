"""Class labels, from an array or from the folders that images are sorted into."""

from __future__ import annotations

from math import prod

import numpy as np

from quant.data.arrays import StoredArray
from quant.data.dataset import Part
from quant.data.images import ImageFile
from quant.data.matching import Match, shown
from quant.data.samples import note
from quant.data.scratch import Scratch
from quant.ir.graph import Entry
from quant.ir.grid import Array


def labels_of(match: Match, entry: Entry, count: int, scratch: Scratch) -> Array | None:
    """A class index for each of `count` samples. `match.notes` says why any were not used."""
    widths = [tensor.shape[-1] for tensor in entry.subgraph.outputs if tensor.shape]
    if not match.labels:
        return _from_folders(match, match.feeds[0], widths, count)
    width = sum(prod(array.shape) for array in match.labels) / count
    labels = np.concatenate([_classes(array, width, widths, scratch) for array in match.labels])
    classes = max([2, *widths])
    if len(labels) == count and np.all((labels == np.floor(labels)) & (np.abs(labels) < classes)):
        return labels.astype(np.int64)
    message = (
        f"{shown(match.labels[0])} is not a class from 0 to {classes - 1} for each of the "
        f"{count} samples, so accuracy is not reported."
    )
    match.notes.append(note("labels_unused", message, "Give class indices, or one-hot rows."))
    return None


def _classes(array: StoredArray, width: float, widths: list[int], scratch: Scratch) -> Array:
    """`width` is the count of values for each sample. NaN stands for what is no class index."""
    size, is_rows = prod(array.shape), width in widths and array.shape[-1:] == (width,)
    if array.dtype.kind not in "biuf" or not (width == 1 or is_rows):
        return np.array([np.nan])
    array.prepare(scratch)
    if width == 1:
        return array.read(0, (size,)).astype(np.float64)
    rows = (array.read(row, array.shape[-1:]) for row in range(size // array.shape[-1]))
    return np.array([row.argmax() if _is_one_hot(row) else np.nan for row in rows])


def _is_one_hot(row: Array) -> bool:
    return np.count_nonzero(row) == 1 and bool(row.max() == 1)


def _from_folders(match: Match, parts: list[Part], widths: list[int], count: int) -> Array | None:
    """Folders called 0, 1, ... are classes. Others are if there is one per class, as in Keras."""
    folders = [part.name.split("/")[-2:-1] for part in parts if isinstance(part, ImageFile)]
    if len(folders) != count or not all(folders):
        return None
    names = sorted({folder[0] for folder in folders})
    classes = max([2, *widths])
    if len(names) < 2:
        return None
    if all(name.isdecimal() and int(name) < classes for name in names):
        index = {name: int(name) for name in names}
    elif len(names) in widths or (len(names) == 2 and widths == [1]):
        index = {name: place for place, name in enumerate(names)}
    else:
        return None
    message = (
        f"Folders were taken as classes: {names[0]!r} is {index[names[0]]} and {names[-1]!r} is "
        f"{index[names[-1]]}. Only the reported accuracy depends on this."
    )
    match.notes.append(note("labels_from_folders", message, "To change it, add a labels.npy."))
    return np.array([index[folder[0]] for folder in folders], np.int64)
