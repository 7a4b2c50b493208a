"""/v1/models and /v1/datasets, which differ only in their names and documents."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from service import uploads
from service.api.callers import Project, TheCaller
from service.api.http import Cursor, PageSize, TheStack, json_response, stated_length
from service.api.multipart import receive_file
from service.api.openapi import UPLOAD_BODY, operation
from service.api.waiting import Wait, Waiting
from service.logs import log
from service.names import fold
from service.rows import read_page
from service.schemas import Dataset, Model, Page
from service.storage.tables import UploadRow


def _routes(kind: uploads.Kind, schema: Any, page: Any, refusal: str) -> APIRouter:
    router = APIRouter(prefix=f"/v1/{kind}s", tags=[f"{kind}s"])
    problems = ("bad_upload", "too_large", refusal, "storage_unavailable", "disk_full")

    @router.post(
        "",
        name=f"upload_{kind}",
        **operation(f"Upload a {kind}", schema, *problems, status=201, body=UPLOAD_BODY),
    )
    async def upload(request: Request, stack: TheStack, caller: TheCaller) -> Response:
        """The format is told from the content. Bytes that the project has already give that id."""
        limit = stack.settings.max_upload_bytes
        await run_in_threadpool(stack.require_room, stated_length(request, limit))
        with stack.scratch.folder() as folder:
            file, sha256 = await receive_file(request, folder, limit)
            await run_in_threadpool(caller.confirm)
            row = await run_in_threadpool(uploads.store, stack, caller.project, kind, file, sha256)
        log.info("upload.stored", upload_id=row.id, project=caller.project, bytes=row.bytes)
        return json_response(uploads.present(row), 201, location=f"{router.prefix}/{row.id}")

    @router.get("", name=f"list_{kind}s", **operation(f"List {kind}s", page))
    def list_all(
        stack: TheStack,
        project: Project,
        sha256: Annotated[str | None, Query(description="Only the file with this hash.")] = None,
        q: Annotated[str | None, Query(max_length=200, description="Part of a name.")] = None,
        limit: PageSize = 50,
        cursor: Cursor = None,
    ) -> Response:
        conditions = [UploadRow.kind == kind]
        if sha256:
            conditions.append(UploadRow.sha256 == sha256.lower())
        if q:
            conditions.append(UploadRow.search_text.contains(fold(q), autoescape=True))
        with stack.database.read() as session:
            return json_response(
                read_page(session, UploadRow, project, conditions, cursor, limit, uploads.present)
            )

    @router.get("/{id}", name=f"get_{kind}", **operation(f"Get a {kind}", schema, "not_found"))
    async def get(
        id: str, request: Request, caller: TheCaller, room: Waiting, wait: Wait = 0
    ) -> Response:
        """`wait` holds the answer until a worker has looked at the file."""
        row = await room.wait(
            request, caller, lambda session: uploads.find(session, caller.project, kind, id), wait
        )
        return json_response(uploads.present(row))

    @router.delete(
        "/{id}",
        name=f"delete_{kind}",
        **operation(f"Delete a {kind}", None, "not_found", "in_use", "disk_full", status=204),
    )
    def delete(id: str, stack: TheStack, project: Project) -> Response:
        """The results of finished jobs stay."""
        uploads.remove(stack, project, kind, id)
        return Response(status_code=204)

    return router


models = _routes("model", Model, Page[Model], "bad_model")
datasets = _routes("dataset", Dataset, Page[Dataset], "bad_data")
