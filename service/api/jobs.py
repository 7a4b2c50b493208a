"""/v1/jobs: submit, follow, cancel and delete."""

import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

import msgspec
from fastapi import APIRouter, Header, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from starlette.background import BackgroundTask

from quant.api.errors import FewbitsError
from quant.api.recipe import MAX_RECIPE_BYTES
from service import jobs
from service.api import http
from service.api.callers import Project, TheCaller
from service.api.http import Cursor, PageSize, TheStack, json_response
from service.api.openapi import operation
from service.api.waiting import Wait, Waiting
from service.logs import log
from service.rows import read_page
from service.schemas import Job, JobRequest, Page, Status
from service.storage.tables import JobRow

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

IdempotencyKey = Annotated[
    str | None,
    Header(max_length=255, description="Sending the same key and body again gives the same job."),
]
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
    q: Annotated[str | None, Query(max_length=200, description="Part of a model's name.")] = None,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> Response:
    conditions = []
    if status:
        conditions.append(JobRow.status == status)
    if model_id:
        conditions.append(JobRow.model_id == model_id)
    if q:
        conditions.append(JobRow.model_name.icontains(q, autoescape=True))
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
