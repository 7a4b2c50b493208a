"""Structured logs on standard error: JSON lines, or readable ones on a terminal."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

import structlog
from structlog.typing import Processor

from service.problems import explain

log: structlog.stdlib.BoundLogger = structlog.get_logger("fewbits")


def configure_logs(level: str) -> None:
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.stdlib.add_log_level,
        structlog.processors.TimeStamper("iso"),
    ]
    renderer: Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler()
    steps: list[Processor] = [
        formatter.remove_processors_meta,
        structlog.processors.format_exc_info,
        renderer,
    ]
    handler.setFormatter(formatter(foreign_pre_chain=shared, processors=steps))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("fewbits").setLevel(level.upper())
    structlog.configure(
        processors=[structlog.stdlib.filter_by_level, *shared, formatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
        cache_logger_on_first_use=True,
    )


@contextlib.contextmanager
def surviving(activity: str) -> Iterator[None]:
    """For a worker's chores. Whatever went wrong, leases and the next sweep put it right."""
    try:
        yield
    except Exception as error:
        code = explain(error).code
        log.error(f"{activity}.failed", code=code, exc_info=code == "internal_error")
