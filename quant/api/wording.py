"""msgspec's complaints about a value, in words for someone who filled in a form."""

from __future__ import annotations

import re

_TYPES = {
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "bool": "true or false",
    "array": "a list",
    "object": "an object",
}
_LIMITS = {
    " of length": " with a length",
    " >=": " of at least",
    " <=": " of at most",
    " >": " above",
    " <": " below",
}


def in_plain_words(complaint: str) -> str:
    """Such as "give a whole number", for "Expected `int | null`, got `float`"."""
    if missing := re.fullmatch(r"Object missing required field (.*)", complaint):
        return f"it needs the field {missing[1]}"
    if not (expected := re.match(r"Expected `([^`]*)`([^,]*)", complaint)):
        return complaint[0].lower() + complaint[1:]
    kinds = [_TYPES.get(kind, kind) for kind in expected[1].split(" | ") if kind != "null"]
    limit = re.sub("|".join(_LIMITS), lambda sign: _LIMITS[sign[0]], expected[2])
    return f"give {' or '.join(kinds)}{limit.removesuffix('.0')}"
