"""Serves the dashboard's files under a strict content security policy."""

from __future__ import annotations

import mimetypes

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

from service.dashboard.assets import LOCKED_DOWN, STATIC, bundle

HEADERS = {
    "Content-Security-Policy": (
        f"{LOCKED_DOWN}; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # Ask each time, so an upgrade never mixes old and new files.
}

# With nosniff, browsers refuse a script of another type, and the system's own table may name one.
mimetypes.add_type("text/javascript", ".js")

router = APIRouter(include_in_schema=False)
_files = StaticFiles(directory=STATIC)


@router.get("/")
async def index(request: Request) -> Response:
    return await static_file("index.html", request)


@router.get("/static/dashboard.js")
def script() -> Response:
    """All modules at once: one by one, they would cost a round trip per level of imports."""
    return Response(bundle("js/app.js"), media_type="text/javascript", headers=HEADERS)


@router.get("/static/{path:path}")
async def static_file(path: str, request: Request) -> Response:
    response = await _files.get_response(path, request.scope)
    response.headers.update(HEADERS)
    return response
