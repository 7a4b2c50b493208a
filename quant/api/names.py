"""Short labels for the long names that converters give to layers and tensors."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

LONGEST = 48  # a name of this length is shown as it is

# litert-torch writes each module as `package.module.Class_attribute`.
_TORCH_CLASS = re.compile(r"^(?:\w+\.)+_*[A-Z][A-Za-z0-9]*_(?=\w)")
_TORCH_PACKAGE = re.compile(r"^(?:\w+\.)+(?=_*[A-Z])")


def short_names(names: Iterable[str]) -> dict[str, str]:
    """For each long name, the part that tells it from the others. No two share a label."""
    names = list(dict.fromkeys(names))
    paths = {name: _path(name) for name in names if len(name) > LONGEST}
    levels = zip(*(path[:-1] for path in paths.values()), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1 < len(parts), levels)))
    labels = {name: "/".join(path[shared:]) for name, path in paths.items()}
    seen = Counter(name for name in names if name not in labels)
    for name, label in labels.items():
        seen[label] += 1
        labels[name] = label if seen[label] == 1 else f"{label} #{seen[label]}"
    return labels


def _path(name: str) -> list[str]:
    """Converters join the names of fused ops with ";", and may end in a number that counts."""
    first, *rest = name.split(";")
    count = f";{rest[-1]}" if rest and rest[-1].isdigit() else ""
    parts = (first + count).split("/")
    return [_TORCH_PACKAGE.sub("", _TORCH_CLASS.sub("", part)) for part in parts]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
