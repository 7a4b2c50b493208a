"""Keeps connections from using up the file descriptors that jobs and the database need."""

from __future__ import annotations

import asyncio
import contextlib
import resource

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from quant.api.errors import FewbitsError
from service.api.guard import problem_response

WANTED_DESCRIPTORS = 10_240  # macOS's OPEN_MAX; shells start with 256 or 1,024
DESCRIPTORS_PER_CONNECTION = 3  # an upload has a socket, a file and its folder's lock
DESCRIPTORS_PER_JOB = 16
OWN_DESCRIPTORS = 160  # the database, the broker, launchers, inspections and webhooks
MIN_CONNECTIONS = 16
REFUSAL_SECONDS = 1  # for a connection that is one too many to send its request and read why


def room_for_connections(job_slots: int) -> int:
    """Raise the process's limit on descriptors as far as is needed, and share it out."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < WANTED_DESCRIPTORS:
        wanted = hard if 0 <= hard < WANTED_DESCRIPTORS else WANTED_DESCRIPTORS
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    spare = (soft if soft >= 0 else WANTED_DESCRIPTORS) - OWN_DESCRIPTORS
    spare -= job_slots * DESCRIPTORS_PER_JOB
    return max(MIN_CONNECTIONS, spare // (DESCRIPTORS_PER_CONNECTION + 1))  # 1 to refuse another


def limited_to(room: int) -> type[HttpToolsProtocol]:
    """uvicorn's own limit answers in plain text, and never closes a connection that is silent."""
    refusal = FewbitsError("busy", "The service has too many connections. Try again shortly.")

    class Connection(HttpToolsProtocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._deadline = self.loop.call_later(self.timeout_keep_alive, self._close_if_silent)
            if len(self.connections) > 2 * room:
                transport.abort()
            elif len(self.connections) > room:
                self.app = problem_response(refusal)
                self.loop.call_later(REFUSAL_SECONDS, transport.close)

        def connection_lost(self, exc: Exception | None) -> None:
            self._deadline.cancel()
            super().connection_lost(exc)

        def _close_if_silent(self) -> None:
            if not self.cycle:
                self.transport.close()

    return Connection
