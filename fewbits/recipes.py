"""One recipe from a file, a dict, and the flags or keywords that override them."""

from __future__ import annotations

import json
import math
import numbers
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict

import msgspec

from quant.api.errors import InputError
from quant.api.recipe import (
    MAX_RECIPE_BYTES,
    Effort,
    IoType,
    Kind,
    Recipe,
    Runtime,
    Scheme,
    TargetName,
    parse_recipe,
)

RecipeLike: TypeAlias = Recipe | Mapping[str, Any] | str | os.PathLike[str] | None


class RecipeKeywords(TypedDict, total=False):
    """The recipe's fields, as keyword arguments."""

    scheme: Scheme
    effort: Effort
    target: TargetName
    runtime: Runtime
    io: IoType | Mapping[str, IoType]
    weights: Mapping[str, Any]
    activations: Mapping[str, Any]
    overrides: Sequence[Mapping[str, Any]]
    goal: Mapping[str, float]
    judge: Mapping[str, Kind]
    split_outputs: bool
    preprocess: Mapping[str, Any]
    input_shapes: Mapping[str, Sequence[int]]
    input_grids: Mapping[str, Mapping[str, float]]
    layout: Literal["source", "channels-last"]
    signature: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    strict_grids: bool


def recipe_fields(base: RecipeLike, changes: Mapping[str, Any]) -> dict[str, Any]:
    """The checked fields of `base` with `changes` on top. A change of None is no change."""
    if isinstance(base, str | os.PathLike):
        base = _read(base)
    try:
        # Through JSON, so that NumPy's numbers and arrays mean what lists of floats would.
        both = [base or {}, changes]
        text = json.dumps(both, default=_builtin, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError("bad_recipe", f"The recipe must hold JSON values only: {error}.") from None
    fields: dict[str, Any] = _merge(*json.loads(text, parse_float=_simplest))
    parse_recipe(fields)
    return fields


def checked_threads(threads: object) -> int | None:
    if threads is None:
        return None
    if not isinstance(threads, numbers.Integral) or int(threads) < 1:
        problem = f"Threads must be a whole number, at least 1, and not {threads!r}."
        raise InputError("bad_threads", f"{problem} Leave it out to use every core.")
    return int(threads)


def _builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else msgspec.to_builtins(value)


def _simplest(text: str) -> float:
    """8.0 bits and 1e6 bytes are whole numbers too."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 1 << 53 else number


def _merge(base: Any, changes: dict[str, Any]) -> Any:
    if not isinstance(base, dict):
        return base  # Validation says what is wrong with it.
    merged = dict(base)
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            merged[name] = _merge(base[name], value)
        elif value is not None:
            merged[name] = value
    return merged


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            content = file.read(MAX_RECIPE_BYTES + 1)
        if len(content) > MAX_RECIPE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_RECIPE_BYTES:,} bytes")
        fields = json.loads(
            content, object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite
        )
    except OSError as error:
        problem = f"{error.strerror}. Give the path of a JSON file"
    except UnicodeDecodeError:
        problem = "it is not Unicode text. Save it as UTF-8"
    except json.JSONDecodeError as error:
        problem = (
            f"line {error.lineno}, column {error.colno} is not JSON ({error.msg}). JSON has "
            "straight double quotes and decimal points, and no comments or trailing commas"
        )
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError as error:
        problem = str(error)
    else:
        if isinstance(fields, dict):
            return fields
        problem = 'it must hold one object, such as {"scheme": "w8a8"}'
    raise InputError("bad_recipe", f"Cannot use the recipe {path}: {problem}.")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the field '{name}' is given {count} times. Keep one")
    return dict(pairs)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number. Give one, or leave the field out")
    return number
