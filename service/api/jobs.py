"""/v1/jobs: submit, follow, cancel and delete."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from sqlalchemy import ColumnElement, func, select
from starlette.background import BackgroundTask

from quant.api.errors import FewbitsError
from quant.api.recipe import MAX_RECIPE_BYTES
from quant.api.report import Verdict
from service import jobs
from service.api import http
from service.api.callers import Project, TheCaller
from service.api.http import Cursor, PageSize, TheStack, json_response
from service.api.openapi import operation
from service.api.waiting import Wait, Waiting
from service.logs import log
from service.names import fold
from service.rows import read_page
from service.schemas import Job, JobChange, JobRequest, Page, Status
from service.storage.tables import JobRow

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="Sending the same key and body again gives the same job."),
]
VERDICT_FILTER = "Only jobs with this verdict. `degraded` gives all whose `degraded` is true."
NAME_FILTER = "Part of the job's name or of its model's."
LATEST_FILTER = "Of the jobs that fit the other filters, only each model's newest."
MAX_CHANGE_BYTES = 4096
SUBMISSION_PROBLEMS = (
    "not_found",
    "idempotency_conflict",
    "too_large",
    "bad_recipe",
    "bad_webhook",
    "queue_full",
    "disk_full",
)


@router.post(
    "", **operation("Submit a job", Job, *SUBMISSION_PROBLEMS, status=202, body=JobRequest)
)
async def submit_job(
    request: Request, stack: TheStack, caller: TheCaller, idempotency_key: IdempotencyKey = None
) -> Response:
    """An accepted job is in the database, and ends exactly once."""
    body = await http.read_json(request, JobRequest, MAX_RECIPE_BYTES)
    await run_in_threadpool(caller.confirm)
    row = await run_in_threadpool(jobs.submit, stack, caller.project, body, idempotency_key or None)
    log.info("job.submitted", job_id=row.id, project=caller.project)
    return json_response(jobs.present(row), 202, location=f"{router.prefix}/{row.id}")


@router.get("", **operation("List jobs", Page[Job]))
def list_jobs(
    stack: TheStack,
    project: Project,
    status: Annotated[Status | None, Query(description="Only jobs with this status.")] = None,
    model_id: Annotated[str | None, Query(description="Only the jobs of this model.")] = None,
    verdict: Annotated[Verdict | None, Query(description=VERDICT_FILTER)] = None,
    rerun_of: Annotated[str | None, Query(description="Only the reruns of this job.")] = None,
    q: Annotated[str | None, Query(max_length=200, description=NAME_FILTER)] = None,
    latest_per_model: Annotated[bool, Query(description=LATEST_FILTER)] = False,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> Response:
    equal = {JobRow.status: status, JobRow.model_id: model_id, JobRow.rerun_of: rerun_of}
    conditions: list[ColumnElement[bool]] = [
        column == value for column, value in equal.items() if value
    ]
    if verdict:
        conditions.append(
            JobRow.degraded.is_(True) if verdict == "degraded" else JobRow.verdict == verdict
        )
    if q:
        conditions.append(JobRow.search_text.contains(fold(q), autoescape=True))
    if latest_per_model:
        newest = select(func.max(JobRow.id)).where(JobRow.project_id == project, *conditions)
        conditions = [JobRow.id.in_(newest.group_by(JobRow.model_id).correlate(None))]
    with stack.database.read() as session:
        page = read_page(session, JobRow, project, conditions, cursor, limit, jobs.present)
    return json_response(page)


@router.get("/{id}", **operation("Get a job", Job, "not_found"))
async def get_job(
    id: str, request: Request, caller: TheCaller, room: Waiting, wait: Wait = 0
) -> Response:
    """With `wait`, the answer comes the moment that the job ends."""
    row = await room.wait(
        request, caller, lambda session: jobs.find(session, caller.project, id), wait
    )
    return json_response(jobs.present(row))


@router.get("/{id}/events", **operation("Follow a job", "text/event-stream", "not_found"))
async def follow_job(id: str, caller: TheCaller, room: Waiting) -> Response:
    """Server-sent events whose data is the job: at once, at each change, and last when it ends."""
    rows = room.follow(caller, lambda session: jobs.find(session, caller.project, id))
    first = jobs.present(await anext(rows))  # before the answer begins, so that it can be a 404

    def event(job: Job) -> bytes:
        return format_sse_event(data_str=msgspec.json.encode(job).decode())

    async def events() -> AsyncIterator[bytes]:
        yield event(sent := first)
        with contextlib.suppress(FewbitsError):  # a client that connects again learns why
            async for row in rows:
                job = jobs.present(row)
                yield KEEPALIVE_COMMENT if job == sent else event(job)
                sent = job

    async def close() -> None:
        await rows.aclose()

    # A stream whose client leaves is dropped where it stands, which would keep its seat.
    leave = BackgroundTask(close)
    return EventSourceResponse(events(), headers={"X-Accel-Buffering": "no"}, background=leave)


@router.get("/{id}/log", **operation("Get a job's log", "text/plain", "not_found"))
def get_log(id: str, stack: TheStack, project: Project) -> Response:
    """Its attempts and stages, and what the engine's libraries printed: the last 64 KiB."""
    with stack.database.read() as session:
        return Response(jobs.find(session, project, id).log, media_type="text/plain")


@router.patch(
    "/{id}", **operation("Rename a job", Job, "not_found", "too_large", "disk_full", body=JobChange)
)
async def rename_job(id: str, request: Request, stack: TheStack, project: Project) -> Response:
    change = await http.read_json(request, JobChange, MAX_CHANGE_BYTES)
    row = await run_in_threadpool(jobs.rename, stack, project, id, change.name)
    return json_response(jobs.present(row))


@router.post("/{id}/cancel", **operation("Cancel a job", Job, "not_found", "disk_full"))
def cancel_job(id: str, stack: TheStack, project: Project) -> Response:
    """A job that has already ended comes back unchanged."""
    return json_response(jobs.present(jobs.cancel(stack, project, id)))


@router.delete(
    "/{id}", **operation("Delete a job", None, "not_found", "job_active", "disk_full", status=204)
)
def delete_job(id: str, stack: TheStack, project: Project) -> Response:
    """Its result goes with it. Its uploads stay."""
    jobs.remove(stack, project, id)
    return Response(status_code=204)
