"""Wraps every request: checks where it comes from, logs it, and turns errors into problems."""

from __future__ import annotations

import ipaddress
import re
import secrets
import time
from http import HTTPStatus

import msgspec
import structlog
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from quant.api.errors import FewbitsError
from service.keys import keys_required
from service.logs import log
from service.problems import PROBLEMS, explain
from service.schemas import Problem
from service.stack import Stack

LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
DEFAULT_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}
RETRY_SECONDS = 2


def problem_response(error: FewbitsError) -> Response:
    status = HTTPStatus(PROBLEMS.get(error.code, PROBLEMS["internal_error"])[0])
    problem = Problem(
        title=status.phrase, status=status, code=error.code, detail=error.message, field=error.field
    )
    headers = {}
    if status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    if status in (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE):
        headers["Retry-After"] = str(getattr(error, "seconds", RETRY_SECONDS))
    if error.code in ("busy", "request_timeout"):
        headers["Connection"] = "close"
    return Response(msgspec.json.encode(problem), status, headers, "application/problem+json")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, stack: Stack) -> None:
        self._app = app
        self._stack = stack
        self._has_keys = False  # once true, it stays true

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request, request_id, began = Request(scope), secrets.token_hex(8), time.monotonic()
        status = None

        async def send_with_headers(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = int(message["status"])
                headers = MutableHeaders(scope=message)
                for name, value in (*DEFAULT_HEADERS.items(), ("X-Request-Id", request_id)):
                    headers.setdefault(name, value)
            await send(message)

        with structlog.contextvars.bound_contextvars(request_id=request_id):
            try:
                await self._check_source(request)
                await self._app(scope, receive, send_with_headers)
            except ClientDisconnect:
                pass
            except Exception as error:
                explained = explain(error)
                if explained is not error:
                    log.error("request.failed", code=explained.code, exc_info=error)
                # If the answer has begun, the server drops the connection, which the client sees.
                if status is None:
                    await problem_response(explained)(scope, receive, send_with_headers)
            is_routine = request.method == "GET" and (status or 0) < HTTPStatus.BAD_REQUEST
            (log.debug if is_routine else log.info)(
                "request",
                method=request.method,
                path=ascii(scope["path"])[1:-1],
                status=status,
                ms=round((time.monotonic() - began) * 1000, 1),
            )

    async def _check_source(self, request: Request) -> None:
        host = request.headers.get("host", "")
        # The Host check stops a web page whose name has been pointed at 127.0.0.1.
        is_local = request.client and is_loopback(request.client.host)
        if not (self._has_keys or (is_local and LOOPBACK_HOST.fullmatch(host))):
            self._has_keys = await run_in_threadpool(self._read_has_keys)
            if not self._has_keys:
                remedy = "Use localhost, or make a key with `fewbits keys create`."
                raise FewbitsError("bad_host", f"{PROBLEMS['bad_host'][1]} {remedy}")
        if origin := request.headers.get("origin", "").lower():
            is_own = origin.partition("://")[2] == host.lower()
            if not is_own and origin not in self._stack.settings.allowed_origins:
                remedy = "The operator can name it in FEWBITS_ALLOWED_ORIGINS."
                raise FewbitsError("bad_origin", f"{PROBLEMS['bad_origin'][1]} {remedy}")

    def _read_has_keys(self) -> bool:
        with self._stack.database.read() as session:
            return keys_required(session)
