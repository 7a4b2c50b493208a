"""The dashboard's files, for the service and for the report as one file."""

from __future__ import annotations

import functools
import re
from pathlib import Path

STATIC = Path(__file__).resolve().parent / "static"
LOCKED_DOWN = (
    "default-src 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)

# The only forms of import and export that the modules may use.
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "(.+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:async function|function|const) (\w+))", re.MULTILINE)


@functools.cache
def bundle(entry: str) -> str:
    """Join ES modules into one script, each in its own scope, after those that it imports."""
    modules: dict[Path, str] = {}

    def include(path: Path) -> str:
        if path not in modules:
            source = _IMPORT.sub(
                lambda match: f"const {match[1]} = {include((path.parent / match[2]).resolve())};",
                read(path),
            )
            exports = ", ".join(_EXPORT.findall(source))
            modules[path] = f"(() => {{\n{_EXPORT.sub('', source)}return {{ {exports} }};\n}})()"
        return f"module{list(modules).index(path)}"

    include(STATIC / entry)
    body = "".join(f"const module{i} = {module};\n" for i, module in enumerate(modules.values()))
    return f'(() => {{\n"use strict";\n{body}}})();\n'


def read(path: str | Path) -> str:
    return (STATIC / path).read_text(encoding="utf-8")
