"""Tensor statistics as CSV."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterable
from typing import Any

from quant.api.report import TensorStatistics

COLUMNS = (
    *("name", "kind", "shape", "min", "max", "type", "num_bits", "axis", "channels"),
    *("min_scale", "max_scale", "zero_point", "grid_min", "grid_max"),
    *("block_size", "equalized_min", "equalized_max", "subgraph"),
)
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # with their full-width forms


def statistics_csv(tensors: Iterable[TensorStatistics]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(map(_row, tensors))
    return text.getvalue()


def _row(tensor: TensorStatistics) -> dict[str, Any]:
    row: dict[str, Any] = {
        "name": _as_text(tensor.name),
        "kind": tensor.kind,
        "shape": str(tensor.shape),
        "min": tensor.min,
        "max": tensor.max,
        "type": tensor.type,
        "subgraph": tensor.subgraph,
    }
    if tensor.equalized:
        row["equalized_min"], row["equalized_max"] = tensor.equalized
    if grid := tensor.grid:
        zero_points = set(grid.zero_points)
        row |= {
            "type": grid.type,
            "num_bits": grid.num_bits,
            "axis": grid.axis,
            "block_size": grid.block_size,
            "channels": grid.scale_count or len(grid.scales),
            "min_scale": min(grid.scales, default=grid.min_scale),
            "max_scale": max(grid.scales, default=grid.max_scale),
            "zero_point": zero_points.pop() if len(zero_points) == 1 else None,
            "grid_min": grid.min,
            "grid_max": grid.max,
        }
    return row


def _as_text(name: str) -> str:
    """A spreadsheet takes a leading apostrophe to mean text, where it would see a formula."""
    name = "".join(letter if letter.isprintable() else " " for letter in name)
    return f"'{name}" if name.lstrip().startswith(FORMULA_STARTS) else name
