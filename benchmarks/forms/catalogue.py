"""Small files, made by whole jobs, that hold every op of a target in every form."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from quant.api.errors import FewbitsError, InputError
from quant.api.recipe import parse_recipe
from quant.api.requests import Quantize
from quant.backends.litert.reader import read_file
from quant.backends.litert.runtime import to_stored
from quant.backends.litert.writer import serialize
from quant.backends.registry import BACKENDS
from quant.ir.graph import Model
from quant.ir.grid import Array
from quant.ops.roles import weights_of
from quant.pipeline import quantize
from testkit import device_zoo, zoo

Recipe = dict[str, Any]
SAMPLES = 2
_LARGE = 20_000  # values of an input. Such cases are there for the limits of NPUs


@dataclass
class File:
    name: str
    path: Path
    model: Model
    samples: list[list[Array]]


def sources() -> Iterator[tuple[str, Model, dict[str, Array]]]:
    for name, build in (zoo.RULED | zoo.VARIANTS).items():
        model, data = zoo.case(build)
        yield name, model, data
    for name in device_zoo.CASES:
        model = device_zoo.build(name)
        if max(tensor.size for tensor in model.subgraphs[0].inputs) < _LARGE:
            yield f"{name}.", model, device_zoo.samples(model)


def recipes(model: Model, target: str, every_width: bool) -> Iterator[tuple[str, Recipe]]:
    weighted = any(map(weights_of, model.ops()))
    schemes = ["w8a8", "w8a16", "float16", *["dynamic", "weight-only"] * weighted]
    for scheme in filter(BACKENDS[target].runs_scheme, schemes):
        yield scheme, {"scheme": scheme}
        if scheme == "float16" or not weighted:
            continue
        widths = product((8, 4, 2), (True, False)) if every_width else [(8, True), (4, True)]
        for bits, per_axis in list(widths)[1:]:
            weights = {"num_bits": bits, "per_axis": per_axis}
            yield f"{scheme} {bits}{'*' * per_axis}", {"scheme": scheme, "weights": weights}
        if every_width and scheme in ("dynamic", "weight-only"):
            yield (
                f"{scheme} blocks",
                {"scheme": scheme, "weights": {"num_bits": 4, "block_size": 32}},
            )
        for io in ("int8", "uint8", "int16") if every_width and "a" in scheme[2:3] else ():
            yield f"{scheme} io {io}", {"scheme": scheme, "io": io}


def write_files(
    folder: Path, wanted: Callable[[str], bool], **fields: str | None
) -> tuple[list[File], list[str]]:
    """The files whose names are wanted, each once, and the names of refused jobs."""
    files, refused, seen = [], [], set()
    for case, model, data in sources():
        for label, recipe in recipes(model, fields["target"] or "", not case.endswith(".")):
            if not wanted(name := f"{case} as {label}"):
                continue
            name += f" for {runtime}" if (runtime := fields.get("runtime")) else ""
            path = folder / f"{name}.tflite"
            try:
                _convert(model, data, recipe | fields, path)
            except FewbitsError as error:
                refused.append(name if isinstance(error, InputError) else f"{name} ({error})")
                continue
            if (content := path.read_bytes()) in seen:
                path.unlink()
                continue
            seen.add(content)
            files.append(with_samples(name, path, data))
    return files, refused


def _convert(model: Model, data: dict[str, Array], recipe: Recipe, output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source, samples = Path(scratch, "model.tflite"), Path(scratch, "data.npz")
        source.write_bytes(serialize(model))
        np.savez(samples, allow_pickle=False, **data)
        request = Quantize(
            model=str(source),
            data=str(samples),
            output=str(output),
            recipe=parse_recipe(recipe | {"effort": "fast"}),
            threads=1,
        )
        quantize(request, lambda stage, fraction: None)


def with_samples(name: str, path: Path, data: dict[str, Array]) -> File:
    """The inputs are also saved beside the file."""
    model = read_file(path)
    entry = model.entries()[0]
    columns = [
        np.stack([to_stored(values, tensor) for values in data[key][:SAMPLES]])
        .astype(tensor.dtype)
        .reshape(SAMPLES, *tensor.shape)
        for key, tensor in zip(entry.input_names, entry.subgraph.inputs, strict=True)
    ]
    np.savez(path.with_suffix(".npz"), *columns)
    return File(name, path, model, [list(row) for row in zip(*columns, strict=True)])
