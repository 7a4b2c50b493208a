"""Tells a job's webhook of its end: at least once, signed as Standard Webhooks define."""

from __future__ import annotations

from datetime import UTC, datetime

import httpx2
import msgspec
from sqlalchemy import select, update
from standardwebhooks import Webhook

from quant.api.errors import InputError
from service import jobs, trust
from service.logs import log
from service.stack import Stack
from service.storage.tables import JobRow, Now, ProjectRow
from service.webhook_hosts import check_webhook_url

TIMEOUT_SECONDS = 10
RETRY_SECONDS = (1, 5, 30, 300, 1800, 7200, 18_000, 36_000)


def deliver_due(stack: Stack) -> None:
    due = select(JobRow).where(JobRow.webhook_due_at <= Now()).limit(1)
    while True:
        with stack.database.read() as session:
            if session.scalar(due) is None:
                return
        with stack.write() as session:
            if (row := session.scalar(due.with_for_update(skip_locked=True))) is None:
                return
            # Other workers leave it alone for now, and try again if this one dies.
            row.webhook_due_at = Now() + 6 * TIMEOUT_SECONDS
            row.webhook_attempts += 1
            secret = session.get_one(ProjectRow, row.project_id).webhook_secret
        outcome: dict[str, object] = {"webhook_due_at": None, "webhook_status": "failed"}
        if _send(stack, row, secret):
            outcome["webhook_status"] = "delivered"
        elif row.webhook_attempts <= len(RETRY_SECONDS):
            outcome = {"webhook_due_at": Now() + RETRY_SECONDS[row.webhook_attempts - 1]}
        with stack.write() as session:
            session.execute(update(JobRow).filter_by(id=row.id).values(outcome))


def _send(stack: Stack, row: JobRow, secret: str) -> bool:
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
        with httpx2.stream(
            "POST",
            url,
            content=body,
            headers=headers,
            timeout=TIMEOUT_SECONDS,
            verify=trust.https_context(stack.settings.ca_file),
        ) as response:
            log.info("webhook.sent", job_id=job.id, status=response.status_code)
            return response.is_success
    except (httpx2.HTTPError, InputError) as error:
        cause = trust.ADVICE if trust.is_distrust(error) else type(error).__name__
        log.warning("webhook.failed", job_id=job.id, cause=cause)
        return False
