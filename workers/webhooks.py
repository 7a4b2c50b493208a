"""Tells a job's webhook of its end: at least once, signed as Standard Webhooks define."""

from __future__ import annotations

import asyncio
import queue
import threading
from datetime import UTC, datetime

import httpx2
import msgspec
from sqlalchemy import select, update
from standardwebhooks import Webhook

from quant.api.errors import InputError
from service import jobs, trust
from service.logs import log, surviving
from service.stack import Stack
from service.storage.tables import JobRow, Now, ProjectRow
from service.webhook_hosts import check_webhook_url

COURIERS = 16
TIMEOUT_SECONDS = 10
RETRY_SECONDS = (1, 5, 30, 300, 1800, 7200, 18_000, 36_000)


class Couriers:
    """Threads that deliver. A project has one at most, and goes to the back after each call."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._line: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._served: set[str] = set()  # in the line, or with a courier
        for _ in range(COURIERS):
            threading.Thread(target=self._serve, daemon=True).start()

    def sweep(self) -> None:
        due = select(JobRow.project_id).where(JobRow.webhook_due_at <= Now()).distinct()
        with self._stack.database.read() as session:
            projects = set(session.scalars(due))
        for project in projects - self._served:
            self._served.add(project)
            self._line.put(project)

    def _serve(self) -> None:
        while True:
            project, sent = self._line.get(), False
            with surviving("webhook"):
                sent = deliver_next(self._stack, project)
            if sent:
                self._line.put(project)
            else:
                self._served.remove(project)


def deliver_next(stack: Stack, project: str) -> bool:
    """Make the project's call that has been due longest, and say whether there was one."""
    due = select(JobRow).where(JobRow.webhook_due_at <= Now(), JobRow.project_id == project)
    first = due.order_by(JobRow.webhook_due_at).limit(1).with_for_update(skip_locked=True)
    with stack.write() as session:
        if (row := session.scalar(first)) is None:
            return False
        # Other workers leave it alone for now, and try again if this one dies.
        row.webhook_due_at = Now() + 6 * TIMEOUT_SECONDS
        row.webhook_attempts += 1
        secret = session.get_one(ProjectRow, row.project_id).webhook_secret
    outcome: dict[str, object] = {"webhook_due_at": None, "webhook_status": "failed"}
    if asyncio.run(_send(stack, row, secret)):
        outcome["webhook_status"] = "delivered"
    elif row.webhook_attempts <= len(RETRY_SECONDS):
        outcome = {"webhook_due_at": Now() + RETRY_SECONDS[row.webhook_attempts - 1]}
    with stack.write() as session:
        session.execute(update(JobRow).filter_by(id=row.id).values(outcome))
    return True


async def _send(stack: Stack, row: JobRow, secret: str) -> bool:
    job, now, url = jobs.present(row), datetime.now(UTC), row.webhook_url or ""
    event = {"type": f"job.{job.status}", "timestamp": job.finished_at, "data": job}
    body = msgspec.json.encode(event).decode()
    headers = {
        "content-type": "application/json",
        "webhook-id": job.id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(secret).sign(job.id, now, body),
    }
    try:
        check_webhook_url(url, stack.settings.webhook_hosts)  # the list may have changed
        # No redirect is followed and no body is read: the receiver gets no say in what we fetch.
        # httpx2's own timeout is for each read, so a receiver could drip its answer for ever.
        async with (
            asyncio.timeout(TIMEOUT_SECONDS),
            httpx2.AsyncClient(
                verify=trust.https_context(stack.settings.ca_file), timeout=None
            ) as client,
            client.stream("POST", url, content=body, headers=headers) as response,
        ):
            log.info("webhook.sent", job_id=job.id, status=response.status_code)
            return response.is_success
    except (httpx2.HTTPError, TimeoutError, InputError) as error:
        cause = trust.ADVICE if trust.is_distrust(error) else type(error).__name__
        log.warning("webhook.failed", job_id=job.id, cause=cause)
        return False
