"""What the API and the workers share: settings, database, uploads and broker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from sqlalchemy import URL
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from service import trust
from service.broker import INSPECT_UPLOADS, RUN_JOBS, create_celery, wake_workers
from service.changes import Changes
from service.keys import DEFAULT_PROJECT, ensure_project
from service.problems import DATABASE_AWAY
from service.settings import Settings
from service.storage.blobs import open_blobs
from service.storage.database import Database
from service.storage.folders import Scratch
from service.storage.tables import JobRow, UploadRow, WorkRow

TASKS: dict[type[WorkRow], str] = {JobRow: RUN_JOBS, UploadRow: INSPECT_UPLOADS}


def connect(settings: Settings) -> Database:
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    # As text, a URL would read a `?` or a `%20` in the folder's name as its own.
    own = URL.create("sqlite", database=str(settings.data_dir / "fewbits.db"))
    return Database(settings.database_url or own, settings.ca_file)


def open_database(settings: Settings) -> Database:
    """Connect and migrate."""
    database = connect(settings)
    try:
        database.migrate()
        with database.write() as session:
            ensure_project(session, DEFAULT_PROJECT)
    except DATABASE_AWAY as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        remedy = trust.ADVICE if trust.is_distrust(error) else "Check FEWBITS_DATABASE_URL."
        message = f"Cannot open the database ({cause}). {remedy}"
        raise FewbitsError("database_unavailable", message) from None
    return database


class Stack:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.database = open_database(settings)
        self.blobs = open_blobs(settings)
        self.scratch = Scratch(settings.data_dir / "scratch")
        self.celery = create_celery(settings)
        self.changes = Changes(settings)
        self.changes.check_broker()

    @contextlib.contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that tells of the rows given to `announce`, once it has committed."""
        with self.database.write() as session:
            yield session
        for row in session.info.get("announced", ()):
            if row.status == "queued":
                wake_workers(self.celery, TASKS[type(row)])
            self.changes.publish(row.id)


def announce(session: Session, row: WorkRow) -> None:
    session.info.setdefault("announced", set()).add(row)
