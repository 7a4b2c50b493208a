"""Tells waiting requests that a job or an upload has changed, so that none has to poll."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from service.settings import Settings

CHANNEL = "fewbits.changes"


class Changes:
    """Notices go through Redis if that is the broker. One can be lost, so waiters time out."""

    def __init__(self, settings: Settings) -> None:
        self.closing = threading.Event()
        self._waiters: dict[Callable[[], object], str] = {}
        self._redis: redis.Redis | None = None
        if not settings.has_embedded_broker:
            self._redis = redis.Redis.from_url(
                settings.broker_url,
                socket_timeout=1,
                socket_connect_timeout=1,
                health_check_interval=30,
                retry=Retry(NoBackoff(), 1),
            )

    def publish(self, work_id: str) -> None:
        if self._redis is None:
            self._deliver(work_id)
        else:
            with contextlib.suppress(redis.RedisError):
                self._redis.publish(CHANNEL, work_id)

    def listen(self) -> None:
        """Start to take other processes' notices."""
        if self._redis is not None:
            threading.Thread(target=self._relay, args=(self._redis,), daemon=True).start()

    @contextlib.contextmanager
    def watch(self, work_id: str) -> Iterator[asyncio.Event]:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def notify() -> None:
            loop.call_soon_threadsafe(changed.set)

        self._waiters[notify] = work_id
        try:
            yield changed
        finally:
            del self._waiters[notify]

    def close(self) -> None:
        """Let every waiting request answer now."""
        self.closing.set()
        for notify in self._waiters.copy():
            notify()

    def _deliver(self, work_id: str) -> None:
        for notify, wanted in self._waiters.copy().items():
            if wanted == work_id:
                notify()

    def _relay(self, client: redis.Redis) -> None:
        while not self.closing.is_set():
            with contextlib.suppress(redis.RedisError), client.pubsub() as notices:
                notices.subscribe(CHANNEL)
                while not self.closing.is_set():
                    if notice := notices.get_message(ignore_subscribe_messages=True, timeout=5):
                        self._deliver(notice["data"].decode(errors="replace"))
            self.closing.wait(0.5)
