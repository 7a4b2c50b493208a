"""The tables. Times are seconds since 1970 on the database's clock, which all machines share."""

from __future__ import annotations

import builtins
import secrets
import time
from typing import Annotated, Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    Dialect,
    Double,
    ForeignKey,
    Index,
    MetaData,
    Text,
    TypeDecorator,
    UniqueConstraint,
    false,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column
from sqlalchemy.sql.functions import FunctionElement


class Now(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _now_in_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _now_in_postgresql(*_: Any, **__: Any) -> str:
    # Unlike clock_timestamp(), this is constant within a statement, so indexes can serve it.
    return "date_part('epoch', statement_timestamp())"


class AnyText(TypeDecorator[str]):
    """Text from users may hold NUL, which PostgreSQL refuses, or half a surrogate pair."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


def new_id(kind: str) -> str:
    """Ids sort by age, so they serve as list cursors and as the queue's order."""
    return f"{kind}_{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"


def blob_name(sha256: str, upload_id: str) -> str:
    # With the id in it, deleting an upload cannot remove the same bytes uploaded anew.
    return f"{sha256}.{upload_id}"


Key = Annotated[str, mapped_column(primary_key=True)]
CreatedAt = Annotated[float, mapped_column(default=Now())]
ProjectId = Annotated[str, mapped_column(ForeignKey("projects.id"))]
SearchText = Annotated[str, mapped_column(server_default="")]  # the folded names
JobKey = Annotated[str, mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True)]


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar = {
        str: AnyText,
        int: BigInteger,
        float: Double,
        dict[str, Any]: JSON(none_as_null=True),
    }


class ProjectRow(Base):
    __tablename__ = "projects"

    id: Mapped[Key]  # its name
    webhook_secret: Mapped[str]


class KeyRow(Base):
    __tablename__ = "keys"

    id: Mapped[Key]
    project_id: Mapped[ProjectId]
    name: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[CreatedAt]
    revoked_at: Mapped[float | None]


class WorkRow(Base):
    """Something that a worker does under a lease."""

    __abstract__ = True

    id: Mapped[Key]
    project_id: Mapped[ProjectId]
    status: Mapped[str] = mapped_column(default="queued")
    error: Mapped[dict[str, Any] | None]
    attempts: Mapped[int] = mapped_column(default=0)
    attempt_id: Mapped[str | None]
    lease_until: Mapped[float | None]
    created_at: Mapped[CreatedAt]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]


class UploadRow(WorkRow):
    """A model or a dataset. The work is a look at what is in it."""

    __tablename__ = "uploads"
    __table_args__ = (
        UniqueConstraint("project_id", "kind", "sha256"),
        Index(None, "project_id", "kind", "id"),
        Index(None, "project_id", "status", "id"),
        Index(None, "status", "id"),
    )

    kind: Mapped[str]
    name: Mapped[str]
    sha256: Mapped[str]
    bytes: Mapped[int]
    format: Mapped[str]
    summary: Mapped[dict[str, Any] | None]
    search_text: Mapped[SearchText]
    # When it was last uploaded or named by a new job.
    used_at: Mapped[float] = mapped_column(default=Now(), server_default="0", index=True)

    @property
    def blob(self) -> str:
        return blob_name(self.sha256, self.id)


class GarbageRow(Base):
    """A blob to delete: its upload was deleted, or is being stored and may never be finished."""

    __tablename__ = "garbage"

    blob: Mapped[Key]
    due_at: Mapped[float]


class JobRow(WorkRow):
    """Uploads are named without a foreign key, because a finished job outlives them."""

    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("project_id", "idempotency_key"),
        Index(None, "project_id", "id"),
        Index(None, "project_id", "status", "id"),
        Index(None, "project_id", "model_id", "id"),
        Index(None, "status", "id"),
        Index(None, "finished_at"),
    )

    name: Mapped[str | None]
    rerun_of: Mapped[str | None]
    search_text: Mapped[SearchText]
    model_id: Mapped[str]
    model_name: Mapped[str]
    model_sha256: Mapped[str | None]
    dataset_id: Mapped[str | None]
    dataset_name: Mapped[str | None]
    eval_dataset_id: Mapped[str | None]
    eval_dataset_name: Mapped[str | None]
    idempotency_key: Mapped[str | None]
    request_sha256: Mapped[str]

    stage: Mapped[str] = mapped_column(default="queued")
    fraction: Mapped[float] = mapped_column(default=0.0)

    verdict: Mapped[str | None]
    degraded: Mapped[bool] = mapped_column(default=False, server_default=false())
    sqnr_db: Mapped[float | None]
    loss: Mapped[float | None]
    worst_sqnr_db: Mapped[float | None]
    checked_on: Mapped[dict[str, Any] | None]
    agreement: Mapped[float | None]
    bytes: Mapped[int | None]
    source_bytes: Mapped[int | None]
    latency_ms: Mapped[float | None]
    format: Mapped[str | None]
    sha256: Mapped[str | None]

    webhook_url: Mapped[str | None]
    webhook_status: Mapped[str] = mapped_column(default="pending")
    webhook_attempts: Mapped[int] = mapped_column(default=0)
    webhook_due_at: Mapped[float | None] = mapped_column(index=True)

    recipe: Mapped[dict[str, Any]]
    log: Mapped[str] = mapped_column(default="", deferred=True)


class TurnRow(Base):
    """When a project's work was last taken from a queue, which is named after its table."""

    __tablename__ = "turns"

    project_id: Mapped[Key]
    queue: Mapped[Key]
    taken_at: Mapped[float]


class ChunkRow(Base):
    """A piece of a job's `model` or `report`."""

    __tablename__ = "chunks"

    job_id: Mapped[JobKey]
    artifact: Mapped[Key]
    position: Mapped[int] = mapped_column(primary_key=True)
    data: Mapped[builtins.bytes]


class StatisticRow(Base):
    """One tensor of a job's report, as JSON."""

    __tablename__ = "statistics"

    job_id: Mapped[JobKey]
    position: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    kind: Mapped[str]
    document: Mapped[builtins.bytes]


class TallyRow(Base):
    """A bucket of a metric. It is kept apart so that deleting jobs does not lower a counter."""

    __tablename__ = "tallies"

    metric: Mapped[Key]
    label: Mapped[Key]
    bucket: Mapped[int] = mapped_column(primary_key=True)
    events: Mapped[int]
    seconds: Mapped[float]
