"""What a succeeded job gives: the model, the report and the statistics."""

from pathlib import PurePosixPath
from typing import Annotated, Literal
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import HTMLResponse, StreamingResponse

from quant.api.errors import FewbitsError
from quant.api.report import Report, TensorStatistics
from service import jobs, results
from service.api.callers import Project, TheCaller
from service.api.http import TheStack, json_response
from service.api.openapi import operation
from service.dashboard import Origin, render_report
from service.schemas import ACTIVE, StatisticsPage
from service.spreadsheet import statistics_csv
from service.storage.tables import JobRow

router = APIRouter(prefix="/v1/jobs/{id}", tags=["results"])

PROBLEMS = ("not_found", "no_result")
BINARY = "application/octet-stream"


def _succeeded(id: str, stack: TheStack, project: Project) -> JobRow:
    with stack.database.read() as session:
        job = jobs.find(session, project, id)
    if job.status in ACTIVE:
        raise FewbitsError("no_result", f"The job is still {job.status}. Wait for it to end.")
    if job.status != "succeeded":
        cause = job.error["message"] if job.error else "It was cancelled."
        raise FewbitsError("no_result", f"The job has no result. {cause}")
    return job


Succeeded = Annotated[JobRow, Depends(_succeeded)]


def _plain_model(job: Succeeded) -> JobRow:
    if job.format != "tflite":
        message = f"The result is a .{job.format} bundle, which has no C array. Download the file."
        raise FewbitsError("no_result", message)
    return job


PlainModel = Annotated[JobRow, Depends(_plain_model)]
Pictures = Annotated[bool, Query(description="Add the pictures, which show samples of the data.")]


def _saved_as(job: JobRow, suffix: str, shown: str = "attachment") -> dict[str, str]:
    name = quote(f"{PurePosixPath(job.model_name).stem}_quantized{suffix}")
    plain = name.replace("%", "")  # for clients that do not know the encoded form
    return {"Content-Disposition": f"{shown}; filename=\"{plain}\"; filename*=UTF-8''{name}"}


@router.get("/model", **operation("Download the quantized file", BINARY, *PROBLEMS))
def download_model(job: Succeeded, stack: TheStack, caller: TheCaller) -> Response:
    """The ETag is the file's SHA-256."""
    headers = {"Content-Length": str(job.bytes), "ETag": f'"{job.sha256}"'}
    chunks = caller.while_valid(results.read_artifact(stack.database, job.id, "model"))
    return StreamingResponse(chunks, 200, headers | _saved_as(job, f".{job.format}"), BINARY)


@router.get("/model.cc", **operation("Download the model as a C array", "text/x-c", *PROBLEMS))
def download_c_source(job: PlainModel, stack: TheStack, caller: TheCaller) -> Response:
    from quant.backends import c_array

    chunks = caller.while_valid(results.read_artifact(stack.database, job.id, "model"))
    source = c_array.source(chunks, job.model_name)
    return StreamingResponse(source, 200, _saved_as(job, ".cc"), "text/x-c")


@router.get("/model.h", **operation("Download the C array's header", "text/x-c", *PROBLEMS))
def download_c_header(job: PlainModel, stack: TheStack) -> Response:
    """It declares the array, and gives the scales and the ops that firmware needs."""
    from quant.backends import c_array

    header = c_array.header(results.read_artifact(stack.database, job.id, "model"), job.model_name)
    return Response(header, 200, _saved_as(job, ".h"), "text/x-c")


@router.get("/report", **operation("Get the report", Report, *PROBLEMS))
def get_report(
    job: Succeeded,
    stack: TheStack,
    tensors: Annotated[bool, Query(description="`false` leaves `tensors` empty.")] = True,
    pictures: Pictures = False,
) -> Response:
    report = results.read_report(stack.database, job.id, tensors, pictures)
    return Response(report, 200, _saved_as(job, ".json", "inline"), "application/json")


@router.get("/report.html", **operation("Get the report as one HTML file", "text/html", *PROBLEMS))
def get_html_report(job: Succeeded, stack: TheStack, pictures: Pictures = False) -> Response:
    stored = results.read_report(stack.database, job.id, with_pictures=pictures)
    report = msgspec.json.decode(stored, type=Report)
    made_at = jobs.present(job).finished_at
    assert made_at and job.sha256
    origin = Origin(job_id=job.id, made_at=made_at, sha256=job.sha256)
    page = render_report(report, job.name or job.model_name, origin)
    return HTMLResponse(page, 200, _saved_as(job, ".html", "inline"))


@router.get("/statistics", **operation("List the tensors' statistics", StatisticsPage, *PROBLEMS))
def list_statistics(
    job: Succeeded,
    stack: TheStack,
    q: Annotated[str | None, Query(max_length=1000, description="Part of a name.")] = None,
    kind: Annotated[Literal["activation", "weight"] | None, Query()] = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="The most items on a page.")] = 100,
    cursor: Annotated[int, Query(ge=0, le=1 << 31, description="The `next` of a page.")] = 0,
) -> Response:
    with stack.database.read() as session:
        found = results.find_statistics(session, job.id, q, kind)
        rest = [position for position in found if position >= cursor]
        items = results.read_statistics(session, job.id, rest[:limit])
    more = str(rest[limit]) if len(rest) > limit else None
    return json_response({"items": items, "next": more, "total": len(found)})


@router.get("/statistics.csv", **operation("Download the statistics as CSV", "text/csv", *PROBLEMS))
def download_statistics(job: Succeeded, stack: TheStack) -> Response:
    """A name that a spreadsheet would run as a formula has an apostrophe before it."""
    with stack.database.read() as session:
        documents = results.read_statistics(session, job.id)
    tensors = (msgspec.json.decode(document, type=TensorStatistics) for document in documents)
    return Response(statistics_csv(tensors), 200, _saved_as(job, ".csv"), "text/csv")
