"""Celery's messages. They only wake workers; the queue itself is in the database.

A wake-up call goes to every worker, so that none waits behind a busy worker's long job, and
none is left for Redis to deliver again after its visibility timeout.
"""

from __future__ import annotations

import threading
from typing import Any

import kombu.exceptions
from celery import Celery
from kombu import Exchange
from kombu.common import Broadcast
from kombu.transport import memory

from service import trust
from service.logs import log
from service.settings import Settings

QUEUE = "fewbits"
EXCHANGE = Exchange(QUEUE, type="fanout")
RUN_JOBS = "fewbits.run_jobs"
INSPECT_UPLOADS = "fewbits.inspect_uploads"

_arrived = threading.Event()


class _SignallingChannel(memory.Channel):
    def _put_fanout(self, *args: Any, **kwargs: Any) -> None:
        super()._put_fanout(*args, **kwargs)
        _arrived.set()


class EmbeddedTransport(memory.Transport):
    """kombu's memory:// transport, but it waits for a message where kombu sleeps and polls."""

    Channel = _SignallingChannel
    polling_interval = None

    def drain_events(self, connection: Any, timeout: float | None = None, **_: Any) -> None:
        _arrived.clear()
        try:
            super().drain_events(connection, timeout=0)
        except TimeoutError:
            _arrived.wait(timeout)
            super().drain_events(connection, timeout=0)


def create_celery(settings: Settings) -> Celery:
    # kombu warns of a URL with no host.
    address = "memory://localhost" if settings.has_embedded_broker else settings.broker_url
    url, tls = trust.redis_connection(address, settings.ca_file)
    app = Celery("fewbits", broker=url, set_as_current=False)
    app.conf.update(
        # These outrank a CELERY_BROKER_URL that is meant for another program.
        broker_read_url=url,
        broker_write_url=url,
        broker_use_ssl=tls or False,
        task_queues=[Broadcast(QUEUE, exchange=EXCHANGE)],
        task_default_queue=QUEUE,
        task_ignore_result=True,
        # Once and at once, for a pooled connection that a restart of the broker has closed.
        task_publish_retry_policy={"max_retries": 1, "interval_start": 0, "interval_step": 0},
        worker_prefetch_multiplier=0,  # no limit: a full worker drops the call at once
        worker_enable_remote_control=False,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options={"max_retries": 0, "socket_connect_timeout": 1},
    )
    if settings.has_embedded_broker:
        app.conf.broker_transport = f"{__name__}:{EmbeddedTransport.__name__}"
    else:
        app.conf.broker_transport_options |= {
            "socket_timeout": 2,
            "socket_keepalive": True,
            # With patterns, the routing key joins the channel's name on the sender's side only.
            "fanout_patterns": False,
        }
    return app


def wake_workers(app: Celery, task: str) -> None:
    try:
        # Celery declares nothing for a broadcast, and kombu takes an unknown exchange as direct.
        app.send_task(task, ignore_result=True, declare=[EXCHANGE])
    except kombu.exceptions.OperationalError as error:
        # The work is safe in the database, where the workers' sweep will find it.
        log.warning("broker.unreachable", cause=str(error))
