"""Every way in which the service says no."""

from __future__ import annotations

import errno
import sqlite3

import sqlalchemy.exc

from quant.api.errors import FewbitsError

# Code -> HTTP status and meaning. The OpenAPI document is made from this table.
PROBLEMS = {
    "bad_upload": (400, "The body is not a whole multipart form with one field `file`."),
    "bad_key": (401, "The key is missing, unknown or revoked."),
    "bad_host": (403, "A service with no keys answers on loopback only."),
    "bad_origin": (403, "The request came from a page on an origin that is not allowed."),
    "not_found": (404, "There is no such thing in this project."),
    "method_not_allowed": (405, "This address does not take this method."),
    "request_timeout": (408, "The body stopped coming before it was whole."),
    "wrong_project": (409, "The key is not of the project that the request names."),
    "in_use": (409, "A queued or running job needs this upload."),
    "job_active": (409, "The job is queued or running."),
    "no_result": (409, "The job has not succeeded, or its result has no such form."),
    "idempotency_conflict": (409, "This Idempotency-Key was used with another body."),
    "too_large": (413, "The body is over the limit."),
    "invalid_request": (422, "A parameter or a field of the body is not valid."),
    "bad_recipe": (422, "The recipe is not valid."),
    "bad_model": (422, "The file is not a model."),
    "bad_data": (422, "The file is not a dataset."),
    "bad_webhook": (422, "The operator does not allow this webhook address."),
    "rate_limited": (429, "Too many requests."),
    "queue_full": (429, "The project has too many queued jobs."),
    "internal_error": (500, "A fault in the service."),
    "busy": (503, "The service has as many connections or waiting calls as it can hold."),
    "database_unavailable": (503, "The database cannot be reached."),
    "storage_unavailable": (503, "The store of uploads cannot be reached."),
    "disk_full": (507, "The service's disk is full."),
}

_DATABASE_AWAY = (
    sqlalchemy.exc.OperationalError,
    sqlalchemy.exc.InterfaceError,
    sqlalchemy.exc.TimeoutError,
)
POSTGRESQL_DISK_FULL = "53100"
# A server that has become a standby, and a session ended for idling in its transaction.
POSTGRESQL_SESSION_LOST = ("25006", "25P03")
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS)


def disk_full() -> FewbitsError:
    remedy = "Delete jobs or uploads, or have the operator free some space, and try again."
    return FewbitsError("disk_full", f"The service's disk is full. {remedy}")


def explain(error: BaseException) -> FewbitsError:
    """Any exception as a user may see it: with no address, password or query in it."""
    if isinstance(error, FewbitsError):
        return error
    cause = getattr(error, "orig", error)
    if _is_disk_full(cause):
        return disk_full()
    if getattr(cause, "errno", None) in _SHORTAGES:
        return FewbitsError(
            "busy", "The service is short of files or processes. Try again shortly."
        )
    if isinstance(error, _DATABASE_AWAY) or is_session_lost(cause):
        return FewbitsError("database_unavailable", "The database is away. Try again shortly.")
    return FewbitsError("internal_error", "The service met a fault of its own; its log has more.")


def _is_disk_full(error: BaseException) -> bool:
    return (
        getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or getattr(error, "sqlstate", None) == POSTGRESQL_DISK_FULL
    )


def is_session_lost(error: BaseException) -> bool:
    return getattr(error, "sqlstate", None) in POSTGRESQL_SESSION_LOST
