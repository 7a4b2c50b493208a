"""The recipe: what a user asks of a quantization."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from quant.api.errors import InputError
from quant.api.wording import in_plain_words

MAX_RECIPE_BYTES = 1 << 20
MAX_OVERRIDES = 5000
MAX_PATTERN_LENGTH = 4000
MAX_PATTERN_MEMORY = 1 << 18

Scheme = Literal["auto", "w8a8", "w8a16", "w4a8", "dynamic", "weight-only", "float16"]
LayerScheme = Literal["w8a8", "w8a16", "w4a8", "dynamic", "weight-only", "float16", "float32"]
INTEGER_SCHEMES = ("w8a8", "w8a16", "w4a8")
Effort = Literal["fast", "balanced", "max"]
# Releases of TensorFlow Lite, and then of LiteRT, from the oldest. Each means its last patch.
Runtime = Literal[
    "2.14",
    "2.16",
    "litert-1.2",
    "litert-1.4",
    "litert-2.1",
    "litert-2.2",
    "litert-2.3",
    "litert-2.4",
]
RUNTIMES: tuple[Runtime, ...] = get_args(Runtime)
DEFAULT_RUNTIME: Runtime = "litert-1.2"
TargetName = Literal["litert", "litert-gpu", "tflite-micro", "ethos-u55", "ethos-u85"]
IoType = Literal["auto", "float32", "int8", "uint8", "int16"]
Kind = Literal[
    "classes", "tokens", "scores", "detections", "mask", "embedding", "values", "state", "ignore"
]
Method = Literal[
    "auto", "min-max", "average-min-max", "percentile", "mse", "mse-max-frequency", "mse-symmetric"
]
_ZERO_POINTS = {"int8": (-128, 127), "uint8": (0, 255), "int16": (0, 0)}


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of the recipe."""


class Weights(Section, frozen=True):
    """The weights' grid. With no `num_bits`, the scheme decides."""

    num_bits: Annotated[int, Meta(ge=2, le=8)] | None = None
    narrow_range: bool = True
    per_axis: bool = True
    block_size: Annotated[int, Meta(ge=32, multiple_of=32)] | None = None


class Activations(Section, frozen=True):
    """The activations' grid and how ranges are chosen. With no `num_bits`, the scheme decides."""

    num_bits: Annotated[int, Meta(ge=2, le=16)] | None = None
    narrow_range: bool = False
    method: Method = "auto"


class Io(Section, frozen=True):
    """The types at the model's two ends."""

    input: IoType = "auto"
    output: IoType = "auto"


class InputGrid(Section, frozen=True):
    """What an integer input's codes stand for: scale * (code - zero_point)."""

    scale: Annotated[float, Meta(ge=1e-30, le=1e30)]
    zero_point: int = 0


class Override(Section, frozen=True, omit_defaults=True):
    """Another scheme for the ops of a type, or with an output whose whole name fits a pattern."""

    scheme: LayerScheme
    match: Annotated[str, Meta(max_length=MAX_PATTERN_LENGTH)] | None = None
    op: str | None = None
    num_bits: Annotated[int, Meta(ge=2, le=8)] | None = None  # of the weights
    gate_filter: bool = True  # lets a swish's channels be equalized, at the price of two more ops

    def fits(self, layer: tuple[str, str]) -> bool:
        name, kind = layer
        return self.op in (None, kind) and (self.match is None or _matcher(self.match)(name))


@lru_cache(1024)
def _matcher(pattern: str) -> Callable[[str], bool]:
    """Tests a name in time that is linear in its length, whatever the pattern."""
    import re2

    options = re2.Options()
    options.log_errors, options.dot_nl, options.max_mem = False, True, MAX_PATTERN_MEMORY
    try:
        compiled = re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    return lambda name: compiled.fullmatch(name) is not None


def name_pattern(name: str) -> str:
    """The pattern that fits this name; of a very long name, only the start and the end."""
    keep = MAX_PATTERN_LENGTH // 8
    parts = [name] if len(name) <= 2 * keep else [name[:keep], name[-keep:]]
    return ".*".join(re.sub(r"[][\\.+*?^$|(){}]", r"\\\g<0>", part) for part in parts)


class Goal(Section, frozen=True):
    """The smallest file that reaches a quality, or the best file under a size."""

    min_sqnr_db: Annotated[float, Meta(ge=0, le=200)] | None = None
    min_agreement: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_accuracy_drop: Annotated[float, Meta(ge=0)] | None = None
    max_bytes: Annotated[int, Meta(gt=0, lt=1 << 53)] | None = None


class Preprocess(Section, frozen=True):
    """Raw values become `(x * scale - mean) / std`. A list has one value per channel."""

    scale: float | tuple[float, ...] = 1.0
    mean: float | tuple[float, ...] = 0.0
    std: float | tuple[float, ...] = 1.0
    resize: Literal["stretch", "crop", "pad", "none"] = "stretch"
    channel_order: Literal["rgb", "bgr"] = "rgb"


class Recipe(Section, frozen=True):
    """What to make of a model. Every field is optional."""

    scheme: Scheme = "auto"
    effort: Effort = "balanced"
    target: TargetName = "litert"
    runtime: Runtime | None = None
    io: IoType | Io = "auto"
    weights: Weights = Weights()
    activations: Activations = Activations()
    overrides: Annotated[tuple[Override, ...], Meta(max_length=MAX_OVERRIDES)] = ()
    goal: Goal | None = None
    judge: dict[str, Kind] = {}
    split_outputs: bool = False
    preprocess: Preprocess | None = None
    input_shapes: dict[str, tuple[Annotated[int, Meta(gt=0, lt=1 << 31)], ...]] = {}
    input_grids: dict[str, InputGrid] = {}
    signature: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    strict_grids: bool = False
    layout: Literal["source", "channels-last"] = "source"

    @property
    def has_integer_ops(self) -> bool:
        schemes = {self.scheme, *(override.scheme for override in self.overrides)}
        return not schemes.isdisjoint(INTEGER_SCHEMES)

    @property
    def ends(self) -> Io:
        return self.io if isinstance(self.io, Io) else Io(input=self.io, output=self.io)

    def scheme_of(self, layer: tuple[str, str]) -> str:
        return next(
            (row.scheme for row in reversed(self.overrides) if row.fits(layer)), self.scheme
        )


def parse_recipe(fields: Mapping[str, Any]) -> Recipe:
    """Validate decoded JSON. The error names the field and suggests the nearest valid word."""
    try:
        recipe = msgspec.convert(fields, Recipe)
    except msgspec.ValidationError as error:
        raise _explain(str(error)) from None
    for field, problem in _contradictions(recipe):
        raise InputError("bad_recipe", f"Recipe field {field}: {problem}", field)
    return recipe


def changed(fields: Any, change: Any) -> Any:
    """A recipe's fields with a finding's `recipe_change`: objects merge, and lists append."""
    if isinstance(fields, dict) and isinstance(change, dict):
        return fields | {key: changed(fields.get(key), value) for key, value in change.items()}
    return fields + change if isinstance(fields, list) else change


def _contradictions(recipe: Recipe) -> Iterator[tuple[str, str]]:
    for index, override in enumerate(recipe.overrides):
        if override.match is None and override.op is None:
            yield f"overrides[{index}]", "give `match`, `op` or both."
        try:
            _matcher(override.match or "")
        except ValueError as error:
            yield (
                f"overrides[{index}].match",
                f"not a regular expression in RE2's syntax ({error}).",
            )
    for name, grid in recipe.input_grids.items():
        if (allowed := _ZERO_POINTS.get(recipe.ends.input)) is None:
            yield "input_grids", "only integers have a scale. Set io to int8, uint8 or int16."
        elif not allowed[0] <= grid.zero_point <= allowed[1]:
            limits = f"from {allowed[0]} to {allowed[1]} for {recipe.ends.input}"
            yield "input_grids", f"the zero point of {name!r} must be {limits}."
    if recipe.goal == Goal():
        yield "goal", "give min_sqnr_db, min_agreement, max_accuracy_drop or max_bytes."
    if recipe.preprocess:
        std = recipe.preprocess.std
        if 0 in (std if isinstance(std, tuple) else (std,)):
            yield "preprocess.std", "it divides the values, so it cannot be 0."
    if recipe.weights.block_size and recipe.scheme not in ("dynamic", "weight-only"):
        yield "weights.block_size", "blocks need the scheme dynamic or weight-only."


def _explain(message: str) -> InputError:
    problem, _, location = message.partition(" - at `$")
    path = location.strip(".`")
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        problem = f"no such field. {_suggest(unknown[1], _words_at(path))}"
        path = f"{path}.{unknown[1]}".lstrip(".")
    elif invalid := re.fullmatch(r"Invalid enum value '(.*)'", problem, re.DOTALL):
        problem = f"'{invalid[1]}' is not known. {_suggest(invalid[1], _words_at(path, True))}"
    else:
        problem = f"{in_plain_words(problem)}."
    subject = f"Recipe field {path}" if path else "Recipe"
    return InputError("bad_recipe", f"{subject}: {problem}", path or None)


def _suggest(word: str, known: list[str]) -> str:
    nearest = "".join(f"Did you mean '{w}'? " for w in difflib.get_close_matches(word, known, 1))
    return f"{nearest}Choose from: {', '.join(known)}."


def _words_at(path: str, values: bool = False) -> list[str]:
    """The field names, or the values, that the recipe takes at a dotted path."""
    kinds: list[Any] = [msgspec.inspect.type_info(Recipe)]
    for name in re.findall(r"[a-z_]+", path):
        fields = [field for kind in kinds for field in getattr(kind, "fields", ())]
        kind = next(field.type for field in fields if field.name == name)
        kind = getattr(kind, "item_type", getattr(kind, "value_type", kind))
        kinds = list(getattr(kind, "types", [kind]))
    if values:
        return [value for kind in kinds for value in getattr(kind, "values", ())]
    return [field.name for kind in kinds for field in getattr(kind, "fields", ())]
