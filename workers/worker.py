"""The Celery worker, and the sweep that makes up for lost messages and dead workers."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Generic, Self

import structlog

from service import leases, retention, uploads
from service.leases import Work
from service.logs import log, surviving
from service.stack import TASKS, Stack
from service.storage.tables import JobRow, UploadRow
from workers.attempt import Attempt
from workers.runner import Runner
from workers.webhooks import Couriers

# Uploads have slots of their own, so that a look at one never waits behind a long job.
INSPECTION_SLOTS = 2
SWEEP_SECONDS = 1
TIDY_SECONDS = 10
HAND_BACK_SECONDS = 8
CONNECT_SECONDS = 2  # then the worker starts without the broker, which Celery keeps trying


class Lane(Generic[Work]):
    """The slots for one kind of work."""

    def __init__(
        self, stack: Stack, table: type[Work], slots: int, perform: Callable[[Attempt[Work]], None]
    ) -> None:
        self.table = table
        self.running: set[Attempt[Work]] = set()
        self._stack, self._slots, self._perform = stack, slots, perform
        self._state = threading.Condition()
        self._stopping = False

    def drain(self) -> None:
        """Run queued work until none is left. With every slot busy, return at once."""
        with surviving("drain"):
            while attempt := self._claim():
                try:
                    context = leases.log_context(attempt.claimed)
                    with structlog.contextvars.bound_contextvars(**context):
                        attempt.run(self._perform)
                finally:
                    with self._state:
                        self.running.remove(attempt)
                        self._state.notify_all()

    def _claim(self) -> Attempt[Work] | None:
        with self._state:
            if self._stopping or len(self.running) >= self._slots:
                return None
            if not self._stack.has_room():  # the work waits in the queue, and loses no attempt
                return None
            if (claimed := leases.claim(self._stack, self.table)) is None:
                return None
            self.running.add(attempt := Attempt(self._stack, claimed))
            return attempt

    def sweep(self) -> None:
        """Free the work of dead workers, and start work whose wake-up call never came."""
        leases.expire(self._stack, self.table)
        free = self._slots - len(self.running)
        if free and leases.has_queued(self._stack, self.table):
            for _ in range(free):
                threading.Thread(target=self.drain, daemon=True).start()

    def stop(self) -> None:
        """Claim nothing more, and have running attempts hand their work back."""
        with self._state:
            self._stopping = True
            for attempt in self.running:
                attempt.cancel.set()
            self._state.wait_for(lambda: not self.running, HAND_BACK_SECONDS)


class Worker:
    """Runs `slots` jobs at a time in background threads, for the length of a `with` block."""

    def __init__(self, stack: Stack, slots: int) -> None:
        self._stack, self._slots = stack, slots
        self._runner = Runner(stack)
        self._jobs = Lane(stack, JobRow, slots, self._quantize)
        self._lanes: tuple[Lane[Any], ...] = (
            self._jobs,
            Lane(stack, UploadRow, INSPECTION_SLOTS, self._runner.inspect),
        )
        self._stopping = threading.Event()

    def _quantize(self, attempt: Attempt[JobRow]) -> None:
        # A job that is alone gets every core. Its result is the same at any thread count.
        threads = max(1, self._stack.settings.cores // len(self._jobs.running))
        self._runner.quantize(attempt, threads)

    def __enter__(self) -> Self:
        celery = self._stack.celery
        for lane in self._lanes:
            celery.task(name=TASKS[lane.table], shared=False)(lane.drain)
        celery.set_default()  # the pool's threads look tasks up in the default app
        connected = threading.Event()
        # Threads suffice, as the engine runs in a child. The spare one drops calls when full.
        controller = celery.WorkController(
            pool_cls="threads",
            concurrency=self._slots + INSPECTION_SLOTS + 1,
            ready_callback=lambda _: connected.set(),
            without_heartbeat=True,
            without_mingle=True,
            without_gossip=True,
        )
        threading.Thread(target=controller.start, name="celery", daemon=True).start()
        connected.wait(CONNECT_SECONDS)
        with surviving("sweep"):
            self._runner.cache.adopt()
        self._repeat(SWEEP_SECONDS, self._sweep)
        self._repeat(SWEEP_SECONDS, Couriers(self._stack).sweep)
        self._repeat(
            TIDY_SECONDS,
            self._stack.scratch.clear_abandoned,
            self._runner.cache.trim,
            lambda: retention.remove_expired(self._stack),
            lambda: uploads.collect_garbage(self._stack),
            self._stack.database.give_back_space,
        )
        log.info("worker.started", slots=self._slots, cores=self._stack.settings.cores)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        for lane in self._lanes:
            lane.stop()
        self._runner.launchers.close()
        log.info("worker.stopped")

    def _sweep(self) -> None:
        for lane in self._lanes:
            lane.sweep()
        (self._stack.settings.data_dir / "swept").touch()  # a sign of life, for health checks

    def _repeat(self, seconds: float, *chores: Callable[[], None]) -> None:
        def loop() -> None:
            while not self._stopping.is_set():
                for chore in chores:
                    with surviving("sweep"):
                        chore()
                self._stopping.wait(seconds)

        threading.Thread(target=loop, daemon=True).start()
