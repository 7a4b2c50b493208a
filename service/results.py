"""A job's result in the database: the model and the report in chunks, and a row per tensor."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

import msgspec
from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from quant.api.report import Report
from service.storage.database import Database
from service.storage.tables import Base, ChunkRow, StatisticRow

CHUNK_BYTES = 1 << 20
BATCH_BYTES = 8 << 20  # what one transaction writes, so that no other writer waits for long

Artifact = Literal["model", "report"]
Batch = dict[type[Base], list[dict[str, Any]]]


def batches(job_id: str, model: BinaryIO, report: Report) -> Iterator[tuple[Batch, bool]]:
    """The result's rows by table, a transaction's worth at a time, and whether that is all."""
    batch: Batch = {}
    size = 0
    for table, row, row_bytes in _rows(model, report):
        if size >= BATCH_BYTES:
            yield batch, False
            batch, size = {}, 0
        batch.setdefault(table, []).append({"job_id": job_id, **row})
        size += row_bytes
    yield batch, True


def _rows(model: BinaryIO, report: Report) -> Iterator[tuple[type[Base], dict[str, Any], int]]:
    brief = io.BytesIO(msgspec.json.encode(msgspec.structs.replace(report, tensors=[])))
    for artifact, file in (("model", model), ("report", brief)):
        position = 0
        while data := file.read(CHUNK_BYTES):
            yield ChunkRow, {"artifact": artifact, "position": position, "data": data}, len(data)
            position += 1
    for position, tensor in enumerate(report.tensors):
        document = msgspec.json.encode(tensor)
        row = {"position": position, "name": tensor.name, "kind": tensor.kind, "document": document}
        yield StatisticRow, row, len(document)


def discard(session: Session, job_id: str) -> None:
    for table in (ChunkRow, StatisticRow):
        session.execute(delete(table).filter_by(job_id=job_id))


def read_artifact(database: Database, job_id: str, artifact: Artifact) -> Iterator[bytes]:
    """No connection is held between chunks, so a slow download blocks nothing."""
    chunks = select(ChunkRow.data).filter_by(job_id=job_id, artifact=artifact)
    for position in itertools.count():
        with database.read() as session:
            data = session.scalar(chunks.filter_by(position=position))
            if data is None and session.scalar(chunks.limit(1)) is None:
                raise FewbitsError("not_found", "The job was deleted while its result was read.")
        yield data or b""
        if data is None or len(data) < CHUNK_BYTES:
            return


def read_report(database: Database, job_id: str, with_tensors: bool = True) -> bytes:
    # The tensors go first: if the job is deleted meanwhile, reading the rest then says so.
    with database.read() as session:
        tensors = read_statistics(session, job_id) if with_tensors else {}
    brief = b"".join(read_artifact(database, job_id, "report"))
    fields = msgspec.json.decode(brief, type=dict[str, msgspec.Raw])
    return msgspec.json.encode({**fields, "tensors": list(tensors.values())})


def _matching(job_id: str, name: str | None, kind: str | None) -> list[Any]:
    conditions = [StatisticRow.job_id == job_id]
    if name:
        conditions.append(StatisticRow.name.icontains(name, autoescape=True))
    if kind:
        conditions.append(StatisticRow.kind == kind)
    return conditions


def read_statistics(
    session: Session,
    job_id: str,
    name: str | None = None,
    kind: str | None = None,
    start: int = 0,
    limit: int | None = None,
) -> dict[int, msgspec.Raw]:
    """The tensors' JSON by position."""
    query = (
        select(StatisticRow.position, StatisticRow.document)
        .where(*_matching(job_id, name, kind), StatisticRow.position >= start)
        .order_by(StatisticRow.position)
        .limit(limit)
    )
    return {position: msgspec.Raw(document) for position, document in session.execute(query)}


def count_statistics(session: Session, job_id: str, name: str | None, kind: str | None) -> int:
    return session.execute(select(func.count()).where(*_matching(job_id, name, kind))).scalar_one()
