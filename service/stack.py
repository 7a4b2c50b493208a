"""What the API and the workers share: settings, database, uploads and broker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from sqlalchemy import URL, make_url
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from service import trust
from service.broker import INSPECT_UPLOADS, RUN_JOBS, create_celery, wake_workers
from service.changes import Changes
from service.keys import DEFAULT_PROJECT, ensure_project
from service.problems import explain
from service.settings import Settings
from service.storage.blobs import open_blobs
from service.storage.database import Database
from service.storage.folders import Scratch
from service.storage.space import require_room
from service.storage.tables import JobRow, UploadRow, WorkRow

DATABASE_FILE = "fewbits.db"
TASKS: dict[type[WorkRow], str] = {JobRow: RUN_JOBS, UploadRow: INSPECT_UPLOADS}


def database_url(settings: Settings) -> URL:
    # As text, a URL would read a `?` or a `%20` in the folder's name as its own.
    own = URL.create("sqlite", database=str(settings.data_dir / DATABASE_FILE))
    return make_url(settings.database_url or own)


def connect(settings: Settings) -> Database:
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Database(database_url(settings), settings.ca_file)


@contextlib.contextmanager
def explaining_database() -> Iterator[None]:
    """For the operator's commands, which may tell more of the cause than an API's answer."""
    try:
        yield
    except SQLAlchemyError as error:
        cause = str(getattr(error, "orig", error)).partition("\n")[0]
        remedy = trust.ADVICE if trust.is_distrust(error) else "Check FEWBITS_DATABASE_URL."
        if explain(error).code == "disk_full":
            remedy = "Free some space."
        message = f"Cannot use the database ({cause}). {remedy}"
        raise FewbitsError("database_unavailable", message) from None


def open_database(settings: Settings) -> Database:
    """Connect and migrate."""
    database = connect(settings)
    with explaining_database():
        database.migrate()
        with database.write() as session:
            ensure_project(session, DEFAULT_PROJECT)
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

    def require_room(self, needed: int = 0) -> None:
        """Refuse new work unless the disks have room for it, and `needed` bytes of scratch."""
        self.database.require_room()
        require_room(self.settings.data_dir, needed)

    def has_room(self) -> bool:
        try:
            self.require_room()
        except (FewbitsError, OSError) as error:
            if explain(error).code != "disk_full":
                raise
            return False
        return True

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
