"""A job's result in the database: the model and the report in chunks, and a row per tensor."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

import msgspec
from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from quant.api.report import Report
from service.names import fold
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


def read_report(
    database: Database, job_id: str, with_tensors: bool = True, with_pictures: bool = False
) -> bytes:
    # The tensors go first: if the job is deleted meanwhile, reading the rest then says so.
    with database.read() as session:
        tensors = read_statistics(session, job_id) if with_tensors else []
    brief = b"".join(read_artifact(database, job_id, "report"))
    fields = msgspec.json.decode(brief, type=dict[str, msgspec.Raw])
    left_out: dict[str, list[object]] = {} if with_pictures else {"pictures": []}
    return msgspec.json.encode({**fields, "tensors": tensors, **left_out})


def find_statistics(session: Session, job_id: str, name: str | None, kind: str | None) -> list[int]:
    """The positions of the tensors of a kind that have `name` in their own."""
    query = select(StatisticRow.position, StatisticRow.name).filter_by(job_id=job_id)
    rows = session.execute(query.filter_by(kind=kind) if kind else query)
    part = fold(name)
    return sorted(position for position, whole in rows if part in fold(whole))


def read_statistics(
    session: Session, job_id: str, positions: list[int] | None = None
) -> list[msgspec.Raw]:
    """The JSON of these tensors, or of all, in the graph's order."""
    query = select(StatisticRow.document).filter_by(job_id=job_id).order_by(StatisticRow.position)
    if positions is not None:
        query = query.where(StatisticRow.position.in_(positions))
    return [msgspec.Raw(document) for document in session.scalars(query)]


def headline(report: Report) -> dict[str, Any]:
    """What a job's own row keeps of its report, for lists and filters."""
    return {
        "verdict": report.verdict,
        "degraded": report.degraded,
        "loss": report.loss,
        "sqnr_db": report.sqnr_db,
        "worst_sqnr_db": report.worst_sqnr_db,
        "checked_on": msgspec.to_builtins(report.checked_on),
        "agreement": report.agreement,
        "source_bytes": report.size.source_bytes,
        "latency_ms": report.latency.quantized_ms,
    }
