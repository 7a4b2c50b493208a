"""Opens a dataset as samples for each of a model's entries."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from quant.api.errors import InputError
from quant.api.recipe import Preprocess, Recipe
from quant.data.columns import Column, column_of
from quant.data.conversion import Feed
from quant.data.dataset import Dataset, listing, open_dataset
from quant.data.inputs import Input, inputs_of
from quant.data.labels import labels_of
from quant.data.layouts import in_either_layout
from quant.data.matching import Match, match_parts, named
from quant.data.metadata import stated_preprocess
from quant.data.roles import Role, blaming
from quant.data.samples import Samples, note
from quant.ir.graph import Entry, Model
from quant.ir.grid import Array


def open_samples(
    path: Path,
    model: Model,
    recipe: Recipe,
    role: Role = "data",
    like: Mapping[int, Samples] | None = None,
) -> dict[int, Samples]:
    """Samples by `Entry.index`. An entry with no data is absent, but at least one has some.

    A CSV's columns are put in the order that their names have in the samples `like`.
    """
    entries = [entry for entry in model.entries() if entry.subgraph.inputs]
    entries = [e for e in entries if e.key and e.key == recipe.signature] or entries
    if not entries:
        raise InputError("bad_data", "The model has no inputs, so it takes no data. Give none.")
    readers = {}
    for entry in entries:
        header = like[entry.index].header if like and entry.index in like else ()
        readers[entry] = partial(
            _laid_out, model, entry, inputs_of(model, entry), recipe, role, header
        )
    with blaming(role):
        return _share_out(open_dataset(path), readers)


def _share_out(
    dataset: Dataset, readers: Mapping[Entry, Callable[[Dataset, bool], Samples]]
) -> dict[int, Samples]:
    entries = list(readers)
    own = {entry: _own_data(dataset, entry) for entry in entries}
    if len(entries) == 1:
        return {entries[0].index: readers[entries[0]](own[entries[0]] or dataset, True)}

    found = {entry.index: readers[entry](data, True) for entry, data in own.items() if data}
    shared = _unclaimed(dataset, [data for data in own.values() if data])
    refusals: dict[Entry, InputError] = {}
    # Data that names no signature goes to each one whose inputs it names, or else that it fits.
    for by_shape in (False, True):
        if by_shape and found:
            break
        for entry in (entry for entry in entries if entry.index not in found):
            try:
                found[entry.index] = readers[entry](shared, by_shape)
            except InputError as error:
                if error.code not in ("missing_input", "shape_mismatch"):
                    raise
                refusals[entry] = error
    if not found:
        causes = [f"Signature {entry.key!r}: {error}" for entry, error in refusals.items()]
        raise InputError(
            refusals[entries[0]].code,
            f"The data fits none of the model's signatures. {' '.join(causes[:4])} "
            "To give each its own data, use keys of the form 'signature/input'.",
        )
    return dict(sorted(found.items()))


def _own_data(dataset: Dataset, entry: Entry) -> Dataset | None:
    """What is named after an entry's signature. A name that an input has too is the input's."""
    if not entry.key:
        return None
    parts = named(dataset.parts, (entry.key,))
    if entry.key in entry.input_names:
        parts = [part for part in parts if f"{entry.key}/" in part.name]
    tables = {name: path for name, path in dataset.tables.items() if entry.key in name.split("/")}
    return Dataset(dataset.scratch, parts, tables) if parts or tables else None


def _unclaimed(dataset: Dataset, claims: list[Dataset]) -> Dataset:
    parts = {part for claim in claims for part in claim.parts}
    tables = {name for claim in claims for name in claim.tables}
    return Dataset(
        dataset.scratch,
        [part for part in dataset.parts if part not in parts],
        {name: path for name, path in dataset.tables.items() if name not in tables},
    )


def _laid_out(
    model: Model, entry: Entry, inputs: list[Input], recipe: Recipe, *source: Any
) -> Samples:
    def open_for(wanted: list[Input]) -> Samples:
        return _samples(model, entry, wanted, recipe, *source)

    return open_for(inputs) if recipe.layout == "source" else in_either_layout(open_for, inputs)


def _samples(
    model: Model,
    entry: Entry,
    inputs: list[Input],
    recipe: Recipe,
    role: Role,
    header: Sequence[str],
    dataset: Dataset,
    by_shape: bool,
) -> Samples:
    if dataset.tables and not dataset.parts:
        from quant.data.table_matching import match_tables

        match = match_tables(dataset, inputs, header)
    else:
        match = match_parts(dataset.parts, inputs, by_shape)
    columns = [
        column_of(parts, wanted, recipe.preprocess or Preprocess(), dataset.scratch)
        for parts, wanted in zip(match.feeds, inputs, strict=True)
    ]
    pairs = list(zip(columns, inputs, strict=True))
    any_raw = any(_is_raw(*pair) for pair in pairs)
    feeds = []
    for place, (column, wanted) in enumerate(pairs):
        preprocess = None
        if _is_raw(column, wanted):
            stated = stated_preprocess(model, entry, place) if column.is_pixels else None
            preprocess = recipe.preprocess or _fall_back(stated, column, wanted, match)
        elif wanted.is_float and not (any_raw or wanted.usage.table or wanted.is_mask):
            preprocess = recipe.preprocess
        feeds.append(Feed(column, wanted, preprocess))
    count = _common_count(feeds, match)
    for column in columns:
        column.prepare()
    labels = labels_of(match, entry, count, dataset.scratch)

    def read(index: int) -> list[Array]:
        with blaming(role):
            return [feed.read(index) for feed in feeds]

    return Samples(count, read, labels, match.notes, match.header)


def _is_raw(column: Column, wanted: Input) -> bool:
    """Whether the values may need scaling. Ids that a float input casts back never do."""
    return bool(column.raw) and wanted.is_float and not wanted.usage.table


def _fall_back(
    stated: Preprocess | None, column: Column, wanted: Input, match: Match
) -> Preprocess:
    if stated is None:
        raise InputError(
            "needs_preprocess",
            f"Input {wanted} takes floats, and the data is {column.raw}. Say how they are scaled "
            'with the recipe\'s "preprocess", which gives (x * scale - mean) / std: {} for as they '
            'are, {"std": 255} for pixels as 0..1, or {"mean": 127.5, "std": 127.5} for -1..1.',
            "preprocess",
        )
    message = (
        f"Pixels for input {wanted.name!r} were scaled as the model's metadata says: "
        f"mean {stated.mean}, std {stated.std}."
    )
    match.notes.append(note("preprocess_from_metadata", message, "Set preprocess to change it."))
    return stated


def _common_count(feeds: list[Feed], match: Match) -> int:
    for feed in feeds:
        rows, batch = feed.column.count, feed.column.rows_per_sample
        cause = f"Input {feed.wanted} takes rows in batches of {batch}, and the data has {rows}."
        if rows < batch:
            raise InputError("shape_mismatch", f"{cause} Give at least one whole batch.")
        if rows % batch:
            message = f"{cause} The last {rows % batch} were not used."
            match.notes.append(note("partial_batch", message, "Give whole batches to use all."))
    if len({len(feed) for feed in feeds}) > 1:
        counts = listing([f"{len(feed)} for {feed.wanted.name!r}" for feed in feeds], 20)
        raise InputError(
            "bad_data",
            f"Every input needs the same number of samples, and the data has {counts}. "
            "Axis 0 of each array counts them.",
        )
    return len(feeds[0])
