"""The report as one HTML file, drawn by the same modules as the dashboard's result page."""

from __future__ import annotations

import base64
import functools
import hashlib
import html
from datetime import UTC, datetime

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
<div class="page-head"><div>
<p class="eyebrow">fewbits report</p><h1>{title}</h1><p class="hint name">{origin}</p>
</div></div>
<noscript>This report needs JavaScript to draw itself.</noscript>
</main>
<footer>Made by fewbits. Charts by Chart.js.</footer>
<script type="application/json" id="report">{data}</script>
<script>{script}</script>
</body>
</html>
"""


class Origin(msgspec.Struct, kw_only=True):
    """What ties a report to its file, once both have left the service."""

    made_at: datetime
    sha256: str
    job_id: str | None = None

    def __str__(self) -> str:
        when = f"{self.made_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        return " · ".join(filter(None, (when, self.job_id, f"the file's SHA-256: {self.sha256}")))


def render_report(report: Report, title: str, origin: Origin | None = None) -> str:
    """A page that needs no server and can load nothing from anywhere."""
    style, script, policy = _assets()
    # With no "<" in the data, no name can close the element that holds it.
    data = msgspec.json.encode(report).decode().replace("<", "\\u003c")
    title = html.escape(title.encode(errors="replace").decode())
    about = html.escape(str(origin or ""))
    return _PAGE.format(
        policy=policy, title=title, origin=about, style=style, data=data, script=script
    )


@functools.cache
def _assets() -> tuple[str, str, str]:
    style = "".join(read(f"css/{name}.css") for name in ("base", "widgets", "result"))
    script = read("vendor/chart.umd.min.js") + bundle("js/standalone.js")
    policy = f"{LOCKED_DOWN}; script-src {_hash(script)}; style-src {_hash(style)}; img-src data:"
    return style, script, policy


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
