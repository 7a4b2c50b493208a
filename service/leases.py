"""The life of a job or an inspection: claimed under a lease, then ended or queued again.

Each step locks the row and checks its state, so work ends exactly once.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
from sqlalchemy import func, select, text, update
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError, InputError
from service import metrics, results
from service.logs import log
from service.schemas import Failure, Status
from service.stack import Stack, announce
from service.storage.tables import JobRow, Now, ProjectRow, TurnRow, WorkRow

Work = TypeVar("Work", bound=WorkRow)

# The engine's names for a job's files, and the request's. Its other fields are the recipe's.
UPLOAD_FIELDS = {"model": "model_id", "data": "dataset_id", "eval_data": "eval_dataset_id"}

_TAKE_TURN = text(
    "INSERT INTO turns (project_id, queue, taken_at) VALUES (:project, :queue, :now)"
    " ON CONFLICT (project_id, queue) DO UPDATE SET taken_at = :now"
)


class LeaseLost(Exception):
    """The work was cancelled, deleted or given to another worker."""


def has_queued(stack: Stack, table: type[WorkRow]) -> bool:
    with stack.database.read() as session:
        return session.scalar(select(table.id).where(table.status == "queued").limit(1)) is not None


def claim(stack: Stack, table: type[Work]) -> Work | None:
    """Take the oldest queued work of the project whose turn it is."""
    if not has_queued(stack, table):
        return None
    oldest = select(table).filter_by(status="queued").order_by(table.id).limit(1)
    with stack.write() as session:
        for project in _projects_in_turn(session, table):
            own = oldest.filter_by(project_id=project).with_for_update(skip_locked=True)
            if row := session.scalar(own):
                _start(session, row, stack.settings.lease_seconds)
                return row
    return None


def _projects_in_turn(session: Session, table: type[WorkRow]) -> Sequence[str]:
    """Those with queued work: first the ones that run least, and of them the longest unserved."""
    own = table.project_id == ProjectRow.id
    oldest = select(func.min(table.id)).where(own, table.status == "queued").scalar_subquery()
    running = select(func.count()).where(own, table.status == "running").scalar_subquery()
    turn = select(TurnRow.taken_at).filter_by(project_id=ProjectRow.id, queue=table.__tablename__)
    order = (running, func.coalesce(turn.scalar_subquery(), 0), oldest)
    return session.scalars(select(ProjectRow.id).where(oldest.is_not(None)).order_by(*order)).all()


def _start(session: Session, row: WorkRow, lease_seconds: float) -> None:
    now = _now(session)
    row.status, row.started_at, row.lease_until = "running", now, now + lease_seconds
    row.attempt_id, row.attempts = secrets.token_hex(8), row.attempts + 1
    if isinstance(row, JobRow):
        row.stage = "load"
    session.execute(_TAKE_TURN, {"project": row.project_id, "queue": row.__tablename__, "now": now})
    announce(session, row)


@contextlib.contextmanager
def holding(stack: Stack, claimed: Work) -> Iterator[tuple[Session, Work]]:
    """A transaction that renews the claim's lease, or raises LeaseLost."""
    table = type(claimed)
    renew = (
        update(table)
        .filter_by(id=claimed.id, attempt_id=claimed.attempt_id, status="running")
        .values(lease_until=Now() + stack.settings.lease_seconds)
        .returning(table)
    )
    with stack.write() as session:
        if (row := session.scalar(renew)) is None:
            raise LeaseLost
        yield session, row


def end(session: Session, row: WorkRow, status: Status, error: FewbitsError | None = None) -> None:
    row.finished_at = _now(session)
    row.status, row.lease_until = status, None
    if error:
        field = error.field and UPLOAD_FIELDS.get(error.field, f"recipe.{error.field}")
        failure = Failure(error.code, error.message, field, isinstance(error, InputError))
        row.error = msgspec.to_builtins(failure)
    if isinstance(row, JobRow):
        if status == "succeeded":
            row.stage, row.fraction = "done", 1.0
        else:
            results.discard(session, row.id)
        if row.webhook_url:
            row.webhook_due_at = row.finished_at
        metrics.count_ending(session, row)
    announce(session, row)


def hand_back(session: Session, row: WorkRow) -> None:
    """Queue the work again through no fault of its own, so this attempt does not count."""
    row.attempts -= 1
    _requeue(session, row, "handed_back")


def retry(stack: Stack, session: Session, row: WorkRow, error: FewbitsError) -> None:
    """Queue the work again, or fail it if it has used up its attempts."""
    if row.attempts < stack.settings.max_attempts:
        _requeue(session, row, error.code)
    else:
        message = f"{error.message} It was tried {row.attempts} times."
        end(session, row, "failed", FewbitsError(error.code, message))


def _requeue(session: Session, row: WorkRow, cause: str) -> None:
    row.status, row.attempt_id, row.lease_until, row.started_at = "queued", None, None, None
    if isinstance(row, JobRow):
        row.stage, row.fraction = "queued", 0.0
        row.log += f"Queued again: {cause}\n"
        results.discard(session, row.id)
        metrics.tally(session, [("job_retries", cause, 0)])
    announce(session, row)


def expire(stack: Stack, table: type[WorkRow]) -> None:
    """Take back the work of workers that stopped renewing their leases."""
    overdue = select(table).where(table.status == "running", table.lease_until < Now()).limit(1)
    cause = "The job's worker died or stopped answering; the job may need more memory than it has."
    with stack.database.read() as session:
        if session.scalar(overdue) is None:
            return
    while True:
        with stack.write() as session:
            if (row := session.scalar(overdue.with_for_update(skip_locked=True))) is None:
                return
            retry(stack, session, row, FewbitsError("worker_lost", cause))
        log.warning("lease.expired", status=row.status, **log_context(row))


def log_context(row: WorkRow) -> dict[str, str]:
    return {"job_id" if isinstance(row, JobRow) else "upload_id": row.id, "project": row.project_id}


def _now(session: Session) -> float:
    return session.execute(select(Now())).scalar_one()
