"""The report as one HTML file, drawn by the same modules as the dashboard's result page."""

from __future__ import annotations

import base64
import functools
import hashlib
import html

import msgspec

from quant.api.report import Report
from service.dashboard.assets import LOCKED_DOWN, bundle, read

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
    style = "".join(read(f"css/{name}.css") for name in ("base", "widgets", "result"))
    script = read("vendor/chart.umd.min.js") + bundle("js/standalone.js")
    policy = f"{LOCKED_DOWN}; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:"
    return style, script, policy


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
