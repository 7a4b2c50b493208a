"""One try at claimed work: its heartbeat, its log, and the way it ends."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import tenacity
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from service import leases
from service.leases import LeaseLost, Work
from service.logs import log
from service.problems import disk_full, explain
from service.stack import Stack, announce
from service.storage.tables import JobRow

HEARTBEAT_SECONDS = 0.5  # also how soon a cancellation is seen
PATIENCE_SECONDS = 120  # for a database or a store that is away
MAX_LOG_CHARACTERS = 64 << 10

OUTAGES = ("database_unavailable", "storage_unavailable")
SHORTAGES = ("disk_full", "busy")
WORTH_RETRYING = ("killed", *OUTAGES, *SHORTAGES)
SHORTAGE_SECONDS = 2  # times the attempts so far, so that a brief shortage does not use them up

Result = TypeVar("Result")


class Attempt(Generic[Work]):
    def __init__(self, stack: Stack, claimed: Work) -> None:
        self.stack = stack
        self.claimed = claimed
        self.cancel = threading.Event()  # the lease is lost, or the worker is stopping
        self._began = time.monotonic()
        self._stage, self._fraction = "load", 0.0
        self._log = ""
        self._earlier_log: str | None = None

    def advance(self, stage: str, fraction: float) -> None:
        if stage != self._stage:
            self.note(f"Stage {stage}")
        self._stage, self._fraction = stage, fraction

    def note(self, line: str) -> None:
        self.append_to_log(f"[{time.monotonic() - self._began:8.3f} s] {line}\n")

    def append_to_log(self, text: str) -> None:
        self._log = (self._log + text)[-MAX_LOG_CHARACTERS:]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[tuple[Session, Work]]:
        """Renew the lease, and save the progress and the log, along with the block's writes."""
        with leases.holding(self.stack, self.claimed) as (session, row):
            if isinstance(row, JobRow):
                if (row.stage, row.fraction) != (self._stage, self._fraction):
                    row.stage, row.fraction = self._stage, self._fraction
                    announce(session, row)
                if self._earlier_log is None:
                    self._earlier_log = row.log
                row.log = (self._earlier_log + self._log)[-MAX_LOG_CHARACTERS:]
            yield session, row

    def patiently(self, step: Callable[[], Result]) -> Result:
        """Take the step again while the database or the store is away."""
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: explain(error).code in OUTAGES),
            stop=tenacity.stop_after_delay(PATIENCE_SECONDS)
            | tenacity.stop_when_event_set(self.cancel),
            wait=tenacity.wait_exponential(0.1, 2),
            reraise=True,
        )
        return retrying(step)

    def run(self, perform: Callable[[Attempt[Work]], None]) -> None:
        """`perform` does the work and publishes it. Every other ending is settled here."""
        log.info("attempt.started", attempt=self.claimed.attempts)
        self.note(f"Attempt {self.claimed.attempts} started")
        done = threading.Event()
        beat = contextvars.copy_context().run
        threading.Thread(target=beat, args=(self._beat, done), daemon=True).start()
        try:
            try:
                perform(self)
                log.info("attempt.succeeded", seconds=round(time.monotonic() - self._began, 3))
            except LeaseLost:
                raise
            except Exception as cause:
                error = explain(cause)
                if error.code == "no_space":  # its remedy is for the command's users
                    error = disk_full()
                trace = cause if error is not cause or error.code == "internal_error" else None
                log.warning("attempt.failed", code=error.code, exc_info=trace)
                self.note(f"Stopped, {error.code}: {error.message}")
                if error.code in SHORTAGES:
                    self.cancel.wait(SHORTAGE_SECONDS * self.claimed.attempts)
                self.patiently(lambda: self._settle(error))
        except LeaseLost:
            log.info("attempt.abandoned")
        finally:
            done.set()

    def _settle(self, error: FewbitsError) -> None:
        with self.transaction() as (session, row):
            if self.cancel.is_set():  # and the lease holds, so the worker is stopping
                leases.hand_back(session, row)
            elif error.code in WORTH_RETRYING:
                leases.retry(self.stack, session, row, error)
            else:
                leases.end(session, row, "failed", error)

    def _beat(self, done: threading.Event) -> None:
        while not done.wait(HEARTBEAT_SECONDS):
            try:
                with self.transaction():
                    pass
            except LeaseLost:
                self.cancel.set()
                return
            except Exception as error:
                log.warning("heartbeat.failed", code=explain(error).code)
