"""Runs the API on uvicorn."""

from __future__ import annotations

import socket
from collections.abc import Callable

import uvicorn

from quant.api.errors import FewbitsError, InputError
from service.api.app import create_app
from service.api.connections import limited_to, room_for_connections
from service.api.guard import is_loopback
from service.keys import keys_required
from service.stack import Stack

SHUTDOWN_SECONDS = 5  # for uploads and downloads under way


def listen(stack: Stack, host: str, port: int) -> socket.socket:
    """Bind the port. A service with no keys may have only loopback."""
    try:
        found = socket.getaddrinfo(host or None, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
        family, *_, address = min(found)  # IPv4 first
        with stack.database.read() as session:
            if not (is_loopback(str(address[0])) or keys_required(session)):
                cause = f"This service has no keys, so on {host} anyone could use it."
                raise InputError("keys_needed", f"{cause} Run `fewbits keys create` first.")
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        message = f"Cannot listen on {host}:{port}: {error.strerror}. Try another --host or --port."
        raise FewbitsError("cannot_listen", message) from None


class Server(uvicorn.Server):
    def __init__(self, stack: Stack, on_ready: Callable[[], object], job_slots: int = 0) -> None:
        room = room_for_connections(job_slots)
        self._app = create_app(stack, room)
        config = uvicorn.Config(
            self._app,
            http=limited_to(room),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_keep_alive=75,  # longer than common proxies and clients keep a connection
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        super().__init__(config)
        self._stack, self._on_ready = stack, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._stack.changes.listen()
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.state.waiting_room.close()
        await super().shutdown(sockets)
