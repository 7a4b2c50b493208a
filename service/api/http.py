"""What the endpoints share: the caller, bounded bodies, JSON answers and waiting."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

import limits
import msgspec
from fastapi import Depends, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.security import APIKeyCookie, HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError, InputError
from service import keys
from service.schemas import ACTIVE
from service.stack import Stack
from service.storage.tables import WorkRow

COOKIE = "fewbits_key"
MAX_WAIT_SECONDS = 300
RECHECK_SECONDS = 2  # in case the notice of a change was lost

Body = TypeVar("Body")
Row = TypeVar("Row", bound=WorkRow)

Wait = Annotated[
    float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Hold this many seconds for it to end.")
]
Cursor = Annotated[str | None, Query(description="The `next` of the page before.")]
PageSize = Annotated[int, Query(ge=1, le=200, description="The most items on a page.")]

_bearer = HTTPBearer(auto_error=False, description="A key from `fewbits keys create`.")
_cookie = APIKeyCookie(name=COOKIE, auto_error=False, description="Set by POST /v1/session.")


class RateLimit:
    """Counts each caller's requests to this process."""

    def __init__(self, rate: str) -> None:
        self._rate = limits.parse(rate)
        self._counter = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())

    def count(self, caller: str) -> None:
        if not self._counter.hit(self._rate, caller):
            reset = self._counter.get_window_stats(self._rate, caller).reset_time
            raise RateLimited(self._rate, int(reset - time.time()) + 1)


class RateLimited(FewbitsError):
    def __init__(self, rate: limits.RateLimitItem, seconds: int) -> None:
        message = f"This service takes {rate} from a caller. Try again in {seconds} s."
        super().__init__("rate_limited", message)
        self.seconds = seconds


async def _stack(request: Request) -> Stack:
    stack: Stack = request.app.state.stack
    return stack


def project_of(request: Request, key: str | None) -> str | None:
    """The project that a key opens, if any. This also counts the request against its caller."""
    with request.app.state.stack.database.read() as session:
        row = keys.find_key(session, key) if key else None
        is_open = row is None and not keys.keys_required(session)
    address = request.client.host if request.client else ""
    request.app.state.rate_limit.count(row.id if row else address)
    if row:
        return row.project_id
    return keys.DEFAULT_PROJECT if is_open else None


def bad_key() -> FewbitsError:
    remedy = "Send a valid one as `Authorization: Bearer KEY`; `fewbits keys create` makes them."
    return FewbitsError("bad_key", f"The key is missing, unknown or revoked. {remedy}")


async def _offered_key(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)],
    cookie: Annotated[str | None, Depends(_cookie)],
) -> str | None:
    return bearer.credentials if bearer else cookie


OfferedKey = Annotated[str | None, Depends(_offered_key)]


def _project(request: Request, key: OfferedKey) -> str:
    if (project := project_of(request, key)) is None:
        raise bad_key()
    return project


TheStack = Annotated[Stack, Depends(_stack)]
Project = Annotated[str, Depends(_project)]


async def stream_body(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Endpoints read bodies themselves: FastAPI would read all of one before the key's check."""
    too_large = FewbitsError("too_large", f"The request's body is over the {limit}-byte limit.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    received = 0
    async for chunk in request.stream():
        if (received := received + len(chunk)) > limit:
            raise too_large
        yield chunk


async def read_json(request: Request, schema: type[Body], limit: int) -> Body:
    body = b"".join([chunk async for chunk in stream_body(request, limit)])
    try:
        return msgspec.json.decode(body, type=schema)
    except msgspec.ValidationError as error:
        field = str(error).partition(" - at `$.")[2].rstrip("`") or None
        raise InputError("invalid_request", f"The body is not valid: {error}.", field) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError("invalid_request", f"The body must be JSON: {error}.") from None


def json_response(document: Any, status: int = 200, **headers: str) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")


async def follow(
    stack: Stack, work_id: str, find: Callable[[Session], Row], seconds: float
) -> AsyncGenerator[Row]:
    """The row now and after each change, until it ends, the time is up or the service stops."""

    def read() -> Row:
        with stack.database.read() as session:
            return find(session)

    deadline = time.monotonic() + seconds
    with stack.changes.watch(work_id) as changed:
        while True:
            changed.clear()
            yield (row := await run_in_threadpool(read))
            left = deadline - time.monotonic()
            if row.status not in ACTIVE or left <= 0 or stack.changes.closing.is_set():
                return
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), min(left, RECHECK_SECONDS))


async def wait_for(
    stack: Stack, work_id: str, find: Callable[[Session], Row], seconds: float
) -> Row:
    return [row async for row in follow(stack, work_id, find, seconds)][-1]
