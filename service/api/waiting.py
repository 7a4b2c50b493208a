"""Requests that wait for a job or an upload: `?wait=` and event streams.

One thread reads the database for all of them, so a thousand cost about as many queries as one.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Query, Request
from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select
from sqlalchemy.orm import Session
from starlette.requests import ClientDisconnect

from quant.api.errors import FewbitsError
from service import keys
from service.api.callers import Caller, bad_key
from service.problems import explain
from service.schemas import ACTIVE
from service.stack import Stack
from service.storage.tables import WorkRow

MAX_WAIT_SECONDS = 300
RECHECK_SECONDS = 2  # in case the notice of a change was lost, or a key was revoked

Row = TypeVar("Row", bound=WorkRow)
Wait = Annotated[
    float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Hold this many seconds for it to end.")
]


class _Waiter:
    def __init__(self, caller: Caller, row: WorkRow) -> None:
        self.caller, self.table, self.work_id = caller, type(row), row.id
        self.news: Any = row  # or the error that ends the wait
        self.woken = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self.woken.set)


class WaitingRoom:
    def __init__(self, stack: Stack, seats: int) -> None:
        self._stack, self._seats = stack, seats
        self._state = threading.Condition()
        self._waiters: dict[str, set[_Waiter]] = {}  # by project
        self._changed: set[str | _Waiter] = set()  # ids of work, and newcomers
        self._is_reading = self._is_closed = False
        stack.changes.listeners.append(self._notice)

    async def follow(
        self, caller: Caller, find: Callable[[Session], Row], seconds: float = math.inf
    ) -> AsyncGenerator[Row]:
        """The row now and after each look, until it ends, the time is up or the service stops."""

        def read() -> Row:
            with self._stack.database.read() as session:
                return find(session)

        deadline = time.monotonic() + seconds
        row = await run_in_threadpool(read)
        if row.status not in ACTIVE or not seconds:
            yield row
            return
        with self._seat(_Waiter(caller, row)) as waiter:
            while True:
                yield row
                left = deadline - time.monotonic()
                if row.status not in ACTIVE or left <= 0 or self._is_closed:
                    return
                # Python 3.11's wait_for loses a cancellation that comes with the waking.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(left, MAX_WAIT_SECONDS)):
                        await waiter.woken.wait()
                waiter.woken.clear()
                if isinstance(row := waiter.news, FewbitsError):
                    raise row

    async def wait(
        self, request: Request, caller: Caller, find: Callable[[Session], Row], seconds: float
    ) -> Row:
        """The row once it has ended or the time is up. The wait ends if the client leaves."""

        async def last() -> Row:
            async for row in self.follow(caller, find, seconds):
                latest = row
            return latest

        async def cancel_on_leaving() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            waiting.cancel()

        waiting, watching = asyncio.create_task(last()), asyncio.create_task(cancel_on_leaving())
        try:
            await asyncio.wait([waiting])
        finally:
            waiting.cancel()
            watching.cancel()
        if waiting.cancelled():
            raise ClientDisconnect
        return waiting.result()

    def close(self) -> None:
        """Let every waiting request answer now."""
        self._is_closed = True
        for waiter in self._everyone():
            waiter.wake()

    @contextlib.contextmanager
    def _seat(self, waiter: _Waiter) -> Iterator[_Waiter]:
        with self._state:
            free = self._seats - sum(map(len, self._waiters.values()))
            own = self._waiters.setdefault(waiter.caller.project, set())
            # A project takes no more seats than it leaves free, so one cannot shut the rest out.
            if len(own) >= free:
                message = "Too many event streams and waiting calls are open. Close some, or poll."
                raise FewbitsError("busy", message)
            own.add(waiter)
            if not self._is_reading:
                threading.Thread(target=self._read_for_all, daemon=True).start()
                self._is_reading = True
            self._notice(waiter)  # its row may have changed since it was read
        try:
            yield waiter
        finally:
            with self._state:
                own.remove(waiter)

    def _everyone(self) -> list[_Waiter]:
        with self._state:
            return [waiter for own in self._waiters.values() for waiter in own]

    def _notice(self, subject: str | _Waiter) -> None:
        with self._state:
            if self._is_reading:
                self._changed.add(subject)
                self._state.notify()

    def _read_for_all(self) -> None:
        recheck_at = time.monotonic() + RECHECK_SECONDS
        while True:
            with self._state:
                self._state.wait_for(lambda: self._changed, recheck_at - time.monotonic())
                changed, self._changed = self._changed, set()
                if not (due := self._everyone()):
                    self._is_reading = False
                    return
            if time.monotonic() < recheck_at:
                due = [waiter for waiter in due if waiter.work_id in changed or waiter in changed]
            else:
                recheck_at = time.monotonic() + RECHECK_SECONDS
            try:
                news = self._read(due) if due else []
            except Exception as error:
                news = [explain(error) for _ in due]
            for waiter, item in zip(due, news, strict=True):
                waiter.news = item
                waiter.wake()

    def _read(self, waiters: list[_Waiter]) -> list[WorkRow | FewbitsError]:
        rows: dict[str, WorkRow] = {}
        with self._stack.database.read() as session:
            for table in {waiter.table for waiter in waiters}:
                ids = {waiter.work_id for waiter in waiters if waiter.table is table}
                found = session.scalars(select(table).where(table.id.in_(ids)))
                rows |= {row.id: row for row in found}
            # The keys come second: what was read after a revocation must not be passed on.
            valid = keys.still_valid(session, {waiter.caller.key_id for waiter in waiters})
        return [
            rows.get(waiter.work_id) or FewbitsError("not_found", "It has been deleted.")
            if waiter.caller.key_id in valid
            else bad_key()
            for waiter in waiters
        ]


async def _waiting_room(request: Request) -> WaitingRoom:
    room: WaitingRoom = request.app.state.waiting_room
    return room


Waiting = Annotated[WaitingRoom, Depends(_waiting_room)]
