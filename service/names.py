"""Names that users give to files and jobs."""

from __future__ import annotations

import unicodedata

MAX_NAME_BYTES = 200


def safe_name(sent: bytes) -> str:
    """The last part of a file's name, printable, and short enough for any file system."""
    last = sent.replace(b"\\", b"/").rpartition(b"/")[2][-MAX_NAME_BYTES:]
    name = "".join(filter(str.isprintable, last.decode(errors="ignore"))).strip()
    return name if name.strip(".") else "upload"


def fold(*names: str | None) -> str:
    """Names as a search compares them: with no case, and with one spelling for each letter.

    SQLite folds ASCII alone, and PostgreSQL what its locale knows. macOS writes ü as two marks.
    """
    text = "\n".join(filter(None, names))
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
