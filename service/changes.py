"""Tells the API that a job or an upload has changed, so that waiting requests answer at once."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from quant.api.errors import FewbitsError
from service import trust
from service.settings import Settings

CHANNEL = "fewbits.changes"


class Changes:
    """Notices go through Redis if that is the broker. One can be lost, so listeners also look."""

    def __init__(self, settings: Settings) -> None:
        self.listeners: list[Callable[[str], object]] = []
        self._redis: redis.Redis | None = None
        if not settings.has_embedded_broker:
            url, tls = trust.redis_connection(settings.broker_url, settings.ca_file)
            self._redis = redis.Redis.from_url(
                url,
                socket_timeout=1,
                socket_connect_timeout=1,
                health_check_interval=30,
                retry=Retry(NoBackoff(), 1),
                **tls,
            )

    def check_broker(self) -> None:
        """Refuse a broker that is not trusted. One that is away may yet come."""
        try:
            if self._redis is not None:
                self._redis.ping()
        except redis.RedisError as error:
            if trust.is_distrust(error):
                message = f"FEWBITS_BROKER_URL is not trusted ({error}) {trust.ADVICE}"
                raise FewbitsError("untrusted_server", message) from None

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

    def _deliver(self, work_id: str) -> None:
        for listener in self.listeners:
            listener(work_id)

    def _relay(self, client: redis.Redis) -> None:
        while True:
            with contextlib.suppress(redis.RedisError, OSError), client.pubsub() as notices:
                notices.subscribe(CHANNEL)
                while True:
                    if notice := notices.get_message(ignore_subscribe_messages=True, timeout=5):
                        self._deliver(notice["data"].decode(errors="replace"))
            time.sleep(0.5)
