"""Says which of a job's two datasets an error is about. It needs no NumPy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from quant.api.errors import InputError

Role = Literal["data", "eval_data"]
IN_EVALUATION_DATA = "In the evaluation data: "


@contextmanager
def blaming(role: Role) -> Iterator[None]:
    """The role becomes the error's field, unless a recipe field is the remedy."""
    try:
        yield
    except InputError as error:
        place = IN_EVALUATION_DATA if role == "eval_data" else ""
        raise InputError(error.code, place + error.message, error.field or role) from None
