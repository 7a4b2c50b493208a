"""The one form in which the engine sees data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from quant.api.report import Finding
from quant.ir.grid import Array


@dataclass(frozen=True, eq=False)
class Samples:
    """Made or read on demand, from any thread.

    A sample has a new, contiguous array per input of the entry's subgraph, in that input's type
    and with its batch axis. Reading one raises InputError if its values cannot be used.
    """

    count: int
    read: Callable[[int], list[Array]]
    labels: Array | None = None  # a class index per sample; a negative one means no label
    notes: list[Finding] = field(default_factory=list)  # choices made in reading the data
    header: Sequence[str] = ()  # the names of the CSV columns that feed a lone input

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> list[Array]:
        return self.read(range(self.count)[index])

    def __iter__(self) -> Iterator[list[Array]]:
        return map(self.read, range(self.count))


def note(code: str, message: str, remedy: str) -> Finding:
    return Finding(code=code, severity="info", message=message, remedy=remedy)
