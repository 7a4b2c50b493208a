"""Errors that are fit to show to a user."""

from __future__ import annotations


class FewbitsError(Exception):
    """A failure with a stable code, and a message that names the cause and the remedy."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(code, message, field)
        self.code = code
        self.message = message
        self.field = field  # the recipe field at fault, as a dotted path

    def __str__(self) -> str:
        return self.message


class InputError(FewbitsError):
    """The model, the data or the recipe is at fault, so trying again will not help."""
