"""Uploaded models and datasets."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Literal

from sqlalchemy import ColumnElement, delete, or_, select
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError, InputError
from quant.data.formats import identify as identify_data
from quant.importers.formats import identify as identify_model
from service.keys import lock_project
from service.logs import log
from service.names import fold
from service.rows import as_document, not_found
from service.schemas import ACTIVE, Dataset, Model
from service.stack import Stack, announce
from service.storage.tables import GarbageRow, JobRow, Now, UploadRow, new_id

Kind = Literal["model", "dataset"]

# A blob that is still not an upload after this long belongs to an API process that died.
STORING_SECONDS = 6 * 3600
# The listing of a zip that is within the limits can still take 300 MB.
_LISTINGS = threading.Semaphore(2)


def present(row: UploadRow) -> Model | Dataset:
    seen = row.summary or {}
    if row.kind == "model":
        return as_document(row, Model, inputs=seen.get("inputs"), outputs=seen.get("outputs"))
    return as_document(row, Dataset, arrays=seen.get("arrays"))


def find(
    session: Session, project: str, kind: Kind, upload_id: str, field: str | None = None
) -> UploadRow:
    row = session.scalar(select(UploadRow).filter_by(project_id=project, kind=kind, id=upload_id))
    if row is None:
        raise not_found(kind, field)
    return row


def store(stack: Stack, project: str, kind: Kind, file: Path, sha256: str) -> UploadRow:
    """Keep the file, under its name, unless the project has these bytes already."""
    same_bytes = select(UploadRow).filter_by(project_id=project, kind=kind, sha256=sha256)
    with stack.write() as session:
        if existing := session.scalar(same_bytes.with_for_update()):
            _use_again(session, existing)
            return existing
    row = UploadRow(id=new_id(kind), project_id=project, kind=kind, name=file.name, sha256=sha256)
    row.format, row.bytes = _recognise(kind, file), file.stat().st_size
    row.search_text = fold(row.name)
    with stack.write() as session:
        session.add(GarbageRow(blob=row.blob, due_at=Now() + STORING_SECONDS))
    try:
        stack.blobs.put(row.blob, file)
    except Exception:
        _collect(stack, row.blob)
        raise
    with stack.write() as session:
        lock_project(session, project)
        if (existing := session.scalar(same_bytes)) is None:
            session.execute(delete(GarbageRow).filter_by(blob=row.blob))
            session.add(row)
            announce(session, row)
    if existing:
        _collect(stack, row.blob)
    return existing or row


def _use_again(session: Session, row: UploadRow) -> None:
    row.used_at = Now()
    if row.error and not row.error["bad_input"]:  # the last look failed through no fault of its own
        row.status, row.error, row.attempts = "queued", None, 0
        announce(session, row)


def _recognise(kind: Kind, file: Path) -> str:
    """Refuse what can be seen at a glance. Anything that parses the file is a worker's job."""
    try:
        with _LISTINGS:
            return identify_model(file) if kind == "model" else identify_data(file)
    except InputError as error:
        message = error.message.replace(str(file), file.name)
        raise InputError("bad_model" if kind == "model" else "bad_data", message, "file") from None


def remove(
    stack: Stack, project: str, kind: str, upload_id: str, *conditions: ColumnElement[bool]
) -> None:
    wanted = select(UploadRow).filter_by(project_id=project, kind=kind, id=upload_id)
    uses = (JobRow.model_id, JobRow.dataset_id, JobRow.eval_dataset_id)
    needs_it = select(JobRow.id).where(
        JobRow.project_id == project,
        JobRow.status.in_(ACTIVE),
        or_(*(column == upload_id for column in uses)),
    )
    with stack.write() as session:
        lock_project(session, project)
        if (row := session.scalar(wanted.where(*conditions).with_for_update())) is None:
            raise not_found(kind)
        if job_id := session.scalar(needs_it.limit(1)):
            message = f"Job {job_id} needs this {kind}. Wait for the job to end, or cancel it."
            raise FewbitsError("in_use", message)
        session.delete(row)
        session.add(GarbageRow(blob=row.blob, due_at=Now()))
    _collect(stack, row.blob)


def collect_garbage(stack: Stack) -> None:
    with stack.database.read() as session:
        due = session.scalars(select(GarbageRow.blob).where(GarbageRow.due_at <= Now())).all()
    for blob in due:
        _collect(stack, blob)


def _collect(stack: Stack, blob: str) -> None:
    try:
        stack.blobs.delete(blob)
    except (FewbitsError, OSError) as error:
        log.warning("garbage.postponed", blob=blob, cause=str(error))
        return
    with stack.write() as session:
        session.execute(delete(GarbageRow).filter_by(blob=blob))
