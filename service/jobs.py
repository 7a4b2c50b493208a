"""What users do with jobs."""

from __future__ import annotations

import hashlib
from typing import Any, get_args

import msgspec
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError, InputError
from quant.api.recipe import parse_recipe
from quant.api.report import Verdict
from service import leases, uploads
from service.keys import lock_project
from service.names import fold, safe_name
from service.rows import as_document, not_found
from service.schemas import ACTIVE, Job, JobProgress, JobRequest, Status, Summary
from service.stack import Stack, announce
from service.storage.tables import JobRow, Now, UploadRow, new_id
from service.webhook_hosts import check_webhook_url

# A job's uploads, by the prefix of their fields.
ROLES: dict[str, uploads.Kind] = {"model": "model", "dataset": "dataset", "eval_dataset": "dataset"}
DIGESTED_AS_NULL = ("dataset_id", "eval_dataset_id", "recipe", "webhook_url")


def present(row: JobRow) -> Job:
    webhook = row.webhook_url and {
        "url": row.webhook_url,
        "status": row.webhook_status,
        "attempts": row.webhook_attempts,
    }
    return as_document(row, Job, progress=JobProgress(row.stage, row.fraction), webhook=webhook)


def find(session: Session, project: str, job_id: str, *, lock: bool = False) -> JobRow:
    query = select(JobRow).filter_by(project_id=project, id=job_id)
    if (row := session.scalar(query.with_for_update() if lock else query)) is None:
        raise not_found("job")
    return row


def submit(stack: Stack, project: str, request: JobRequest, idempotency_key: str | None) -> JobRow:
    _validate(stack, request)
    row = JobRow(
        id=new_id("job"),
        project_id=project,
        rerun_of=request.rerun_of,
        recipe=request.recipe or {},
        webhook_url=request.webhook_url,
        idempotency_key=idempotency_key,
        request_sha256=_digest(request),
    )
    with stack.write() as session:
        lock_project(session, project)
        if earlier := _same_submission(session, row):
            return earlier
        for role, kind in ROLES.items():
            if (upload_id := getattr(request, f"{role}_id")) is not None:
                upload = uploads.find(session, project, kind, upload_id, f"{role}_id")
                upload.used_at = Now()
                given = getattr(request, f"{role}_name")
                setattr(row, f"{role}_id", upload.id)
                setattr(row, f"{role}_name", safe_name(given.encode()) if given else upload.name)
                if role == "model":
                    row.model_sha256 = upload.sha256
        _set_name(row, request.name)
        queued = select(func.count()).where(JobRow.project_id == project, JobRow.status == "queued")
        if session.execute(queued).scalar_one() >= (limit := stack.settings.max_queued_jobs):
            message = f"This project has {limit} queued jobs, the limit. Wait, or cancel some."
            raise FewbitsError("queue_full", message)
        stack.database.require_room()
        session.add(row)
        announce(session, row)
    return row


def _digest(request: JobRequest) -> str:
    """Stored digests have a null for an absent field of DIGESTED_AS_NULL, and for no other."""
    fields = msgspec.structs.asdict(request).items()
    kept = {name: value for name, value in fields if value is not None or name in DIGESTED_AS_NULL}
    return hashlib.sha256(msgspec.json.encode(kept, order="sorted")).hexdigest()


def _set_name(row: JobRow, name: str | None) -> None:
    row.name = " ".join((name or "").replace("\0", " ").split()) or None
    row.search_text = fold(row.name, row.model_name)


def _validate(stack: Stack, request: JobRequest) -> None:
    try:
        parse_recipe(request.recipe or {})
    except InputError as error:
        field = f"recipe.{error.field}" if error.field else "recipe"
        raise InputError(error.code, error.message, field) from None
    if request.webhook_url is not None:
        check_webhook_url(request.webhook_url, stack.settings.webhook_hosts)


def _same_submission(session: Session, row: JobRow) -> JobRow | None:
    if row.idempotency_key is None:
        return None
    same_key = {"project_id": row.project_id, "idempotency_key": row.idempotency_key}
    earlier = session.scalar(select(JobRow).filter_by(**same_key))
    if earlier and earlier.request_sha256 != row.request_sha256:
        message = f"This Idempotency-Key made job {earlier.id} from another body. Use a new key."
        raise FewbitsError("idempotency_conflict", message)
    return earlier


def rename(stack: Stack, project: str, job_id: str, name: str | None) -> JobRow:
    with stack.write() as session:
        row = find(session, project, job_id, lock=True)
        _set_name(row, name)
        announce(session, row)
    return row


def cancel(stack: Stack, project: str, job_id: str) -> JobRow:
    """The job ends here. Its worker finds the lease gone at its next heartbeat, and stops."""
    with stack.write() as session:
        row = find(session, project, job_id, lock=True)
        if row.status in ACTIVE:
            leases.end(session, row, "cancelled")
    return row


def remove(stack: Stack, project: str, job_id: str) -> None:
    with stack.write() as session:
        row = find(session, project, job_id, lock=True)
        if row.status in ACTIVE:
            raise FewbitsError("job_active", f"The job is {row.status}. Cancel it first.")
        session.delete(row)
    stack.database.give_back_space()


def summarise(session: Session, project: str) -> Summary:
    def counts(column: Any, keys: tuple[Any, ...]) -> dict[Any, int]:
        query = select(column, func.count()).filter_by(project_id=project).group_by(column)
        found: dict[Any, int] = dict(session.execute(query).all())
        return {key: found.get(key, 0) for key in keys}

    run_seconds = JobRow.finished_at - JobRow.started_at
    totals = select(
        func.sum(JobRow.source_bytes),
        func.sum(JobRow.bytes),
        func.avg(JobRow.started_at - JobRow.created_at),
        func.avg(run_seconds),
        func.max(run_seconds),
    ).filter_by(project_id=project, status="succeeded")
    source, result, mean_queue, mean_run, max_run = session.execute(totals).one()
    uploaded = select(func.sum(UploadRow.bytes)).filter_by(project_id=project)
    kinds = counts(UploadRow.kind, get_args(uploads.Kind))
    return Summary(
        jobs=counts(JobRow.status, get_args(Status)),
        verdicts=counts(JobRow.verdict, get_args(Verdict)),
        degraded=counts(JobRow.degraded, (True,))[True],
        models=kinds["model"],
        datasets=kinds["dataset"],
        upload_bytes=int(session.scalar(uploaded) or 0),
        source_bytes=int(source or 0),
        result_bytes=int(result or 0),
        bytes_saved=int(source or 0) - int(result or 0),
        mean_queue_seconds=mean_queue,
        mean_run_seconds=mean_run,
        max_run_seconds=max_run,
    )
