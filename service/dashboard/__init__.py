"""The dashboard: static files that read the public API, and the report as one HTML file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from service.dashboard.standalone import Origin, render_report

if TYPE_CHECKING:
    from service.dashboard.routes import router

__all__ = ["Origin", "render_report", "router"]


def __getattr__(name: str) -> Any:
    # The command renders reports too, and should not wait for FastAPI to load.
    if name != "router":
        raise AttributeError(name)
    from service.dashboard.routes import router

    return router
