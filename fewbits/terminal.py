"""Writing to a terminal, where names from files and models must stay text."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from quant.api.requests import Progress

BAR_FORMAT = "{desc:<10} {percentage:3.0f}% {bar} {elapsed}"
BAR_WIDTH = 60


def plain(text: str) -> str:
    """Spell out control and direction characters, which could move the cursor or forge a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(*lines: str, file: TextIO | None = None) -> None:
    """Print lines as plain text, whatever the stream's encoding can hold."""
    file = file or sys.stdout
    encoding = file.encoding or "utf-8"
    for line in lines:
        print(plain(line).encode(encoding, "backslashreplace").decode(encoding), file=file)


def warn(*lines: str) -> None:
    say(*lines, file=sys.stderr)


def columns(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Rows of cells as aligned lines."""
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


@contextmanager
def progress_bar(quiet: bool = False) -> Iterator[Progress]:
    """Progress on standard error: a bar on a terminal, a line per stage in a log."""
    bar: Any = None
    logged: set[str] = set()

    def draw(stage: str, fraction: float) -> None:
        nonlocal bar
        if bar is None:
            from tqdm import tqdm  # By now the engine is at work, so the import costs no time.

            # Left to ask for itself, tqdm draws nothing on a terminal that reports no size.
            size = shutil.get_terminal_size()
            width = min(size.columns - 1, BAR_WIDTH)
            bar = tqdm(total=1, bar_format=BAR_FORMAT, leave=False, ncols=width, nrows=size.lines)
        bar.n = fraction
        bar.set_description_str(plain(stage))

    def log(stage: str, fraction: float) -> None:
        if not quiet and stage not in logged:
            logged.add(stage)
            warn(f"{fraction:4.0%} {stage}")

    try:
        yield draw if sys.stderr.isatty() and not quiet else log
    finally:
        if bar is not None:
            bar.close()
