"""Decides which arrays or images of a dataset feed which input."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

from quant.api.errors import InputError
from quant.api.report import Finding
from quant.data.arrays import StoredArray
from quant.data.dataset import LABEL_NAMES, Part, listing, unnumbered
from quant.data.images import ImageFile
from quant.data.inputs import Input

Named = TypeVar("Named", bound=Part)


@dataclass
class Match:
    """For each input of an entry, the parts that hold its samples, in order."""

    feeds: list[list[Part]]
    labels: list[StoredArray] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    header: list[str] = field(default_factory=list)


def named(parts: list[Named], keys: tuple[str, ...]) -> list[Named]:
    """The parts that the first of `keys` to occur names: as their key, file or folder."""
    for key in keys:
        if found := [part for part in parts if part.name == key]:
            return found
        if found := [part for part in parts if f"/{key}/" in f"/{part.name}/"]:
            return found
    return []


def match_parts(parts: list[Part], inputs: list[Input], by_shape: bool = True) -> Match:
    """With `by_shape`, a lone input that nothing is named after takes whatever fits it."""
    feeds = [named(parts, wanted.keys) for wanted in inputs]
    taken = {part for feed in feeds for part in feed}
    arrays: list[Part] = [p for p in parts if isinstance(p, StoredArray) and p not in taken]
    labels = named(arrays, LABEL_NAMES) or _after_the_inputs(arrays, len(inputs))
    if len(inputs) == 1 and by_shape:
        rest = set(parts).difference(labels)
        images = [part for part in parts if isinstance(part, ImageFile)]
        # A folder of images may have a class with the input's name.
        if 2 * len(images) > len(rest) and all(isinstance(p, ImageFile) for p in feeds[0]):
            feeds = [list(images)]
        elif not feeds[0]:
            # The only array is the data, even if it is called `y`.
            feeds = [_fitting([part for part in parts if part in rest] or parts, inputs[0])]
            labels = labels if rest else []
    if missing := [wanted for wanted, feed in zip(inputs, feeds, strict=True) if not feed]:
        raise InputError(
            "missing_input",
            f"The data has nothing for input {listing([str(wanted) for wanted in missing])}. "
            f"It holds {contents(parts)}. Name each array, file or folder after its input: "
            f"{listing([repr(wanted.name) for wanted in inputs], 20)}.",
        )
    return Match(feeds, [part for part in labels if isinstance(part, StoredArray)])


def _after_the_inputs(spare: list[Part], inputs: int) -> list[Part]:
    """The labels of (inputs, labels) pairs, whose inputs are one dict or an array each."""
    return named(spare, (f"#{inputs}", "#1"))


def contents(parts: list[Part]) -> str:
    return listing([shown(part) for part in parts]) or "nothing"


def shown(part: Part) -> str:
    if isinstance(part, ImageFile):
        return repr(part.name + part.suffix)
    return f"{part.name!r} ({part.dtype.name}{list(part.shape)})"


def _fitting(parts: list[Part], wanted: Input) -> list[Part]:
    arrays = [part for part in parts if isinstance(part, StoredArray) and part.is_numeric]
    if len(arrays) < 2:
        return [*arrays] or parts[:1]  # reading it will say what is wrong with it
    stacks = [a for a in arrays if a.shape and wanted.fit(a.shape[1:]) is not None]
    stacks = stacks or [a for a in arrays if a.is_iterated and wanted.fit(a.shape[2:]) is not None]
    singles = [a for a in arrays if wanted.fit(a.shape) is not None]
    if 2 * len(singles) > len(arrays) and set(stacks) <= set(singles):
        return [*arrays]
    # Numbered files are batches of one dataset. Two keys of a .npz may be two splits instead.
    series, count = Counter(unnumbered(array.name) for array in stacks or arrays).most_common(1)[0]
    numbered = [array for array in arrays if unnumbered(array.name) == series]
    is_keyed = any(array.member and "/" not in array.name for array in numbered)
    if len(numbered) > 1 and count >= len(stacks) and (not is_keyed or count > 2):
        return [*numbered]
    if len(stacks) == 1:
        return [*stacks]
    if stacks:
        raise InputError(
            "bad_data",
            f"Several arrays fit input {wanted}: {contents([*stacks])}. "
            f"Keep one, or name it {wanted.name!r}.",
        )
    raise shape_error(wanted, sorted(arrays, key=lambda array: -len(array.shape)))


def shape_error(wanted: Input, arrays: list[StoredArray]) -> InputError:
    """The remedy is for the first array."""
    shape = arrays[0].shape
    sides = wanted.shape[1:] if wanted.shape[:1] in ((1,), (-1,)) else wanted.shape
    expected = ", ".join(["samples", *("any" if side < 0 else str(side) for side in sides)])
    remedy = "Reshape the data, or check that it is this model's."
    if shape[:1] == (0,):
        remedy = "It has no samples: save some."
    elif wanted.fit(shape) is not None:
        remedy = "That is one sample: stack several along a new axis 0."
    elif len(shape) > 2 and wanted.fit((*shape[1:-3], *shape[-2:], shape[-3])) is not None:
        remedy = "Its channels come first: move them last with np.moveaxis(x, -3, -1)."
    elif len(shape) > 2 and wanted.fit((*shape[1:-3], shape[-1], *shape[-3:-1])) is not None:
        remedy = "Its channels come last: move them first with np.moveaxis(x, -1, -3)."
    elif len(shape) > 2 and wanted.fit(shape[2:]) is not None:
        remedy = "It is in batches: join them with np.concatenate."
    return InputError(
        "shape_mismatch",
        f"Input {wanted} needs an array of shape [{expected}], and the data has "
        f"{contents([*arrays])}. {remedy}",
    )
