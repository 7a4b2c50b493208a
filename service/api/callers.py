"""Who is calling: the key, its project, and its share of requests."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated

import limits
from fastapi import Depends, Header, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from quant.api.errors import FewbitsError
from service import keys
from service.storage.database import Database

PROJECT_HEADER = "Fewbits-Project"
_STATED = "The project that the caller means to act for. Another project's key is refused."

_bearer = HTTPBearer(auto_error=False, description="A key from `fewbits keys create`.")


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


@dataclass(frozen=True)
class Caller:
    project: str
    key_id: str | None  # None while the service has no keys
    database: Database

    def confirm(self) -> None:
        """For a request that lasts: the key may have been revoked since it began."""
        with self.database.read() as session:
            if not keys.still_valid(session, {self.key_id}):
                raise bad_key()

    def while_valid(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.confirm()
            yield chunk


def identify(request: Request, key: str | None) -> Caller | None:
    """Whom a key stands for, if anyone. This also counts the request against its caller."""
    database = request.app.state.stack.database
    with database.read() as session:
        row = keys.find_key(session, key) if key else None
        is_open = row is None and not keys.keys_required(session)
    address = request.client.host if request.client else ""
    request.app.state.rate_limit.count(row.id if row else address)
    if row:
        return Caller(row.project_id, row.id, database)
    return Caller(keys.DEFAULT_PROJECT, None, database) if is_open else None


def bad_key() -> FewbitsError:
    remedy = "Send a valid one as `Authorization: Bearer KEY`; `fewbits keys create` makes them."
    return FewbitsError("bad_key", f"The key is missing, unknown or revoked. {remedy}")


async def _offered_key(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer)]
) -> str | None:
    return bearer.credentials if bearer else request.cookies.get(request.app.state.cookie_name)


OfferedKey = Annotated[str | None, Depends(_offered_key)]


def _caller(
    request: Request,
    key: OfferedKey,
    in_header: Annotated[str | None, Header(alias=PROJECT_HEADER, description=_STATED)] = None,
    in_query: Annotated[str | None, Query(alias="project", description=_STATED)] = None,
) -> Caller:
    if (caller := identify(request, key)) is None:
        raise bad_key()
    # A browser's tabs share one cookie, so a sign-in in one changes the key of all.
    if any(stated and stated != caller.project for stated in (in_header, in_query)):
        message = f"You are signed in to the project {caller.project}, and not the one asked for."
        raise FewbitsError("wrong_project", f"{message} Nothing was done.")
    return caller


TheCaller = Annotated[Caller, Depends(_caller)]


async def _project(caller: TheCaller) -> str:
    return caller.project


Project = Annotated[str, Depends(_project)]
