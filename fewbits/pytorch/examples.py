"""Finds which arguments of a module the data holds, and tensors of theirs to export it on."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quant.api.errors import InputError
from quant.data.arrays import StoredArray
from quant.data.dataset import LABEL_NAMES, open_dataset
from quant.data.matching import named
from quant.data.scratch import Scratch
from quant.ir.grid import Array

# Arguments that turn on a loss, as in transformers and torchvision.
_TRAINING_ONLY = (*LABEL_NAMES, "target", "targets", "start_positions", "end_positions")


class Argument(NamedTuple):
    name: str
    is_required: bool
    by_keyword: bool


class Example(NamedTuple):
    argument: Argument
    values: Array


def candidates(
    module: Any, data: Path | None, in_batches: bool, shapes: Mapping[str, Sequence[int]]
) -> Iterator[list[Example]]:
    """Each way to read the data's first sample as the module's arguments, the likeliest first."""
    dataset = open_dataset(data) if data else None
    stored = [part for part in dataset.parts if isinstance(part, StoredArray)] if dataset else []
    feeds = _feeds(_arguments(module, [*shapes, *(a.name for a in stored)]), stored, shapes)
    rows = {}
    for argument, arrays in feeds.items():
        if dataset and arrays and arrays[0].is_numeric and prod(arrays[0].shape):
            rows[argument] = _first_row(argument.name, arrays, dataset.scratch)
        elif argument.name not in shapes:
            raise _no_shape(argument.name)
    in_batches &= any(array.is_iterated for array in stored)
    readings = (_first_of_batch, _as_batch) if in_batches else (_as_batch, _first_of_batch)
    for reading in (*readings, np.asarray, _channels_first):  # a graph may have a fixed batch
        for whole, missing in ((None, np.float32), (np.float32, np.float32), (None, np.int64)):
            examples = []
            for argument in feeds:
                row = rows.get(argument, np.ones(1, missing))
                dtype = np.float32 if row.dtype.kind == "f" else whole or row.dtype
                values = reading(row).astype(dtype)
                shape = shapes.get(argument.name, values.shape)
                examples.append(Example(argument, np.resize(values, shape)))
            yield examples


def _as_batch(row: Array) -> Array:
    return row[None]


def _first_of_batch(row: Array) -> Array:
    return row[:1] if row.ndim > 1 else row[None]


def _channels_first(row: Array) -> Array:
    """For images that are laid out as `layout` makes the file take them."""
    return np.moveaxis(row.reshape(-1, *row.shape[-3:])[:1], -1, 1) if row.ndim > 2 else row


def _first_row(name: str, arrays: list[StoredArray], scratch: Scratch) -> Array:
    is_file_per_sample = len(arrays) > 1 and arrays[0].member is None
    first, *others = (array.shape[not is_file_per_sample :] for array in arrays)
    if odd := [shape for shape in others if shape[1:] != first[1:]]:  # a batch may be shorter
        raise InputError(
            "shape_mismatch",
            f"The data for {name!r} comes in several sizes, such as {list(first)} and "
            f"{list(odd[0])}, and the file will have one. Pad or resize it to that size, as a "
            'tokenizer does with padding="max_length".',
            "data",
        )
    arrays[0].prepare(scratch)
    return arrays[0].read(0, first)


def _arguments(module: Any, keys: list[str]) -> list[Argument]:
    """Those that may take a tensor. `keys` stand in for the names that * and ** leave open."""
    if schema := getattr(module.forward, "schema", None):  # TorchScript's
        return [Argument(a.name, not a.has_default_value(), False) for a in schema.arguments[1:]]
    found: list[Argument] = []
    roots = list(dict.fromkeys(key.removeprefix("#0/").partition("/")[0] for key in keys))
    for name, parameter in inspect.signature(module.forward).parameters.items():
        if parameter.kind == parameter.VAR_POSITIONAL and not found:
            count = max(sum(root.startswith("#") for root in roots), 1)
            found += [Argument(f"input_{place}", not place, False) for place in range(count)]
        elif parameter.kind == parameter.VAR_KEYWORD and not found:
            names = (root for root in roots if root.isidentifier() and root not in _TRAINING_ONLY)
            found += [Argument(root, False, True) for root in names]
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        elif parameter.default is parameter.empty:
            found.append(Argument(name, True, parameter.kind == parameter.KEYWORD_ONLY))
        elif parameter.default is None and name not in _TRAINING_ONLY:
            found.append(Argument(name, False, True))
    return found


def _feeds(
    arguments: list[Argument], stored: list[StoredArray], shapes: Mapping[str, Sequence[int]]
) -> dict[Argument, list[StoredArray]]:
    names = [argument.name for argument in arguments]
    if unknown := sorted(set(shapes).difference(names)):
        message = f"the module has no argument {unknown[0]!r}. Choose from: {', '.join(names)}."
        raise InputError("bad_recipe", f"Recipe field input_shapes: {message}", "input_shapes")
    by_name = {argument: named(stored, (argument.name,)) for argument in arguments}
    feeds = {}
    for place, (argument, arrays) in enumerate(by_name.items()):
        if not any(by_name.values()):
            arrays = named(stored, (f"#{place}",))
            # In (x, label), the label is not for an optional argument.
            if place and not argument.is_required and arrays and _is_label(arrays, stored):
                arrays = []
            if not place and not arrays:
                labels = named(stored, LABEL_NAMES)
                arrays = [array for array in stored if array not in labels]
        if arrays or argument.is_required or argument.name in shapes:
            feeds[argument] = arrays
    if not feeds:
        raise _no_shape(names[0] if names else "x")
    return feeds


def _is_label(arrays: list[StoredArray], stored: list[StoredArray]) -> bool:
    """Whether they come last, and have fewer axes than the first input and at most a batch's."""
    rank = sum(side > 1 for side in arrays[0].shape[1:])
    return arrays[-1] is stored[-1] and rank <= 1 and len(arrays[0].shape) < len(stored[0].shape)


def _no_shape(name: str) -> InputError:
    return InputError(
        "needs_input_shapes",
        f"A module does not tell the shape of its argument {name!r}, and the data has no array for "
        f'it. Add one, or give the shape, as in input_shapes={{"{name}": [1, 3, 224, 224]}}.',
        "input_shapes",
    )
