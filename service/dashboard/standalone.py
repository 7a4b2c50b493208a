"""The report as one HTML file, drawn by the same modules as the dashboard's result page."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
import re
from pathlib import Path

import msgspec

from quant.report import Report

STATIC = Path(__file__).resolve().parent / "static"
LOCKED_DOWN = (
    "default-src 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)

# The only forms of import and export that the report's modules may use.
_IMPORT = re.compile(r'^import (\{[^}]*\}) from "(.+)";$', re.MULTILINE)
_EXPORT = re.compile(r"^export (?=(?:function|const) (\w+))", re.MULTILINE)

_PAGE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title} · fewbits report</title>
<link rel="icon" href="data:,">
<style>{style}</style>
</head>
<body>
<main>
<div class="page-head"><div><p class="eyebrow">fewbits report</p><h1>{title}</h1></div></div>
<noscript>This report needs JavaScript to draw itself.</noscript>
</main>
<footer>Made by fewbits. Charts by Chart.js.</footer>
<script type="application/json" id="report">{data}</script>
<script>{script}</script>
</body>
</html>
"""


def render_report(report: Report, title: str) -> str:
    """A page that needs no server and can load nothing from anywhere."""
    style, script, policy = _assets()
    # With no "<" in the data, no name can close the element that holds it.
    data = msgspec.json.encode(report).decode().replace("<", "\\u003c")
    title = html.escape(title.encode(errors="replace").decode())
    return _PAGE.format(policy=policy, title=title, style=style, data=data, script=script)


@functools.cache
def _assets() -> tuple[str, str, str]:
    style = "".join(_read(STATIC / "css" / f"{name}.css") for name in ("base", "widgets", "result"))
    script = _read(STATIC / "vendor/chart.umd.min.js") + _bundle(STATIC / "js/standalone.js")
    policy = f"{LOCKED_DOWN}; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:"
    return style, script, policy


def _bundle(entry: Path) -> str:
    """Join ES modules into one script, each in its own scope, after those that it imports."""
    modules: dict[Path, str] = {}

    def include(path: Path) -> str:
        if path not in modules:
            source = _IMPORT.sub(
                lambda match: f"const {match[1]} = {include((path.parent / match[2]).resolve())};",
                _read(path),
            )
            exports = ", ".join(_EXPORT.findall(source))
            modules[path] = f"(() => {{\n{_EXPORT.sub('', source)}return {{ {exports} }};\n}})()"
        return f"module{list(modules).index(path)}"

    include(entry)
    body = "".join(f"const module{i} = {module};\n" for i, module in enumerate(modules.values()))
    return f'(() => {{\n"use strict";\n{body}}})();\n'


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
