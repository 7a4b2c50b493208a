"""Removes jobs and uploads that are older than FEWBITS_RETENTION_DAYS."""

from __future__ import annotations

import contextlib

from sqlalchemy import delete, select

from quant.api.errors import FewbitsError
from service import uploads
from service.logs import log
from service.stack import Stack
from service.storage.tables import JobRow, Now, UploadRow

SECONDS_PER_DAY = 24 * 3600
ROWS_PER_ROUND = 500  # so that the worker's other chores get their turn


def remove_expired(stack: Stack) -> None:
    """A job's age counts from its end, and an upload's from its last use."""
    if not (days := stack.settings.retention_days):
        return
    cutoff = Now() - days * SECONDS_PER_DAY
    ended = select(JobRow.id).where(JobRow.finished_at < cutoff, JobRow.webhook_due_at.is_(None))
    is_unused = UploadRow.used_at < cutoff
    unused = select(UploadRow.project_id, UploadRow.kind, UploadRow.id).where(is_unused)
    with stack.database.read() as session:
        job_ids = session.scalars(ended.limit(ROWS_PER_ROUND)).all()
        found = session.execute(unused.limit(ROWS_PER_ROUND)).all()
    for job_id in job_ids:
        with stack.write() as session:
            session.execute(delete(JobRow).filter_by(id=job_id))
        log.info("job.expired", job_id=job_id)
    for project, kind, upload_id in found:
        with contextlib.suppress(FewbitsError):  # a job needs it, or it has just been used
            uploads.remove(stack, project, kind, upload_id, is_unused)
            log.info("upload.expired", upload_id=upload_id)
