"""Connections, transactions and migrations, on SQLite or PostgreSQL."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.migration
import alembic.util
import msgspec
import sqlalchemy
from sqlalchemy import Connection, func, select, text
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from service import trust
from service.problems import explain, is_session_lost
from service.storage.space import Reserve

MIGRATIONS = Path(__file__).parents[2] / "migrations"
MIGRATION_LOCK = 0x66657762  # any number that no other program in this database uses
BUSY_SECONDS = 30
READERS_MILLISECONDS = 50  # how long writers wait while the log is cut
VACUUM_PAGES = 256  # moved in one transaction

ON_CONNECT = {
    "sqlite": (
        "PRAGMA journal_size_limit = 8388608",
        "PRAGMA synchronous = FULL",
        "PRAGMA foreign_keys = ON",
        # Debian's default logs a page of zeros for each that is freed. Ours are cut off anyway.
        "PRAGMA secure_delete = FAST",
    ),
    # A frozen worker must not keep a job's row locked.
    "postgresql": ("SET idle_in_transaction_session_timeout = '30s'",),
}
CONNECT_ARGUMENTS: dict[str, dict[str, int | None]] = {
    "sqlite": {"timeout": BUSY_SECONDS},
    "postgresql": {
        "connect_timeout": 5,
        "tcp_user_timeout": 15_000,
        "keepalives_idle": 10,
        # A prepared statement's plan may ignore that nearly no job is queued, and scan them all.
        "prepare_threshold": None,
    },
}


class Database:
    def __init__(self, address: str | sqlalchemy.URL, ca_file: Path | None = None) -> None:
        url = sqlalchemy.make_url(address)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self._reserve: Reserve | None = None
        if self.is_sqlite:
            file = Path(url.database or "")
            self._reserve = Reserve(file.parent)
            self._reserve.draw()
            # SQLite would make it readable by all. Its log takes the same mode.
            with contextlib.suppress(OSError):
                file.touch(0o600, exist_ok=False)
        else:
            url = trust.postgresql_url(url.set(drivername="postgresql+psycopg"), ca_file)
        self.engine = sqlalchemy.create_engine(
            url,
            connect_args=CONNECT_ARGUMENTS[url.get_backend_name()],
            pool_size=10,
            max_overflow=0,
            pool_timeout=10,
            pool_pre_ping=not self.is_sqlite,
            hide_parameters=True,
            json_serializer=lambda value: msgspec.json.encode(value).decode(),
            json_deserializer=msgspec.json.decode,
        )
        sqlalchemy.event.listen(self.engine, "connect", self._prepare)
        sqlalchemy.event.listen(self.engine, "handle_error", self._recover)
        # SQLite's writers wait for each other by sleeping. Those of one process queue here.
        self._writer = threading.Lock() if self.is_sqlite else contextlib.nullcontext()
        self._filling = threading.Lock()

    def _prepare(self, connection: Any, _: object) -> None:
        for statement in ON_CONNECT[self.engine.name]:
            connection.execute(statement)
        connection.commit()

    def _recover(self, context: sqlalchemy.engine.ExceptionContext) -> None:
        if is_session_lost(context.original_exception):
            context.is_disconnect = True  # new connections find the new primary
        elif self._reserve and explain(context.original_exception).code == "disk_full":
            self._reserve.draw(always=True)

    def read(self) -> Session:
        return Session(self.engine, expire_on_commit=False)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """Reads that all see one moment, however long they take. Writers go on."""
        with self.engine.connect() as connection:
            if self.is_sqlite:
                connection.execute(text("BEGIN"))
            else:
                connection.execute(text("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
                connection.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
            yield connection

    @contextlib.contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction. SQLite has no row locks, so there it holds the only write lock."""
        with self._writer, self.read() as session, session.begin():
            if self._reserve:
                self._reserve.draw()
                session.execute(text("BEGIN IMMEDIATE"))
            yield session

    def require_room(self, needed: int = 0) -> None:
        """Raises if SQLite's disk is nearly full. PostgreSQL's is its operator's to watch."""
        if self._reserve:
            with self._filling:
                self._reserve.fill(needed)

    def give_back_space(self) -> None:
        """After a deletion, shrink SQLite's files. PostgreSQL's autovacuum needs no prompting.

        It goes in steps that each need little room, and leaves the rest for the next call if a
        reader, such as a backup, holds on to the log.
        """
        while self._reserve:
            with self._writer, self.engine.connect() as connection:
                self._reserve.draw()
                if not _empty_log(connection):
                    return
                # A file that was made without auto_vacuum, as a backup's is, cannot shrink.
                can_shrink = connection.scalar(text("PRAGMA auto_vacuum"))
                if not (can_shrink and connection.scalar(text("PRAGMA freelist_count"))):
                    return
                # It moves a page for each step, and only a script is stepped to its end.
                driver: Any = connection.connection.driver_connection
                driver.executescript(f"PRAGMA incremental_vacuum({VACUUM_PAGES})")
            time.sleep(0.001)  # Python's locks are not fair, and other writers may be waiting

    @contextlib.contextmanager
    def migrating(self) -> Iterator[Session]:
        """A transaction that may change the tables. Processes take turns at it."""
        if self.is_sqlite:
            with self.engine.connect() as connection:
                # Both stay in the file. With FULL, a deletion needs as much room as it frees.
                connection.execute(text("PRAGMA auto_vacuum = INCREMENTAL"))
                connection.execute(text("PRAGMA journal_mode = WAL"))
        with self.write() as session:
            if not self.is_sqlite:
                session.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
            yield session

    def migrate(self) -> None:
        with self.migrating() as session:
            upgrade(session.connection())


def _empty_log(connection: Connection) -> bool:
    connection.execute(text(f"PRAGMA busy_timeout = {READERS_MILLISECONDS}"))
    try:
        is_busy = connection.scalar(text("PRAGMA wal_checkpoint(TRUNCATE)"))
    finally:
        connection.execute(text(f"PRAGMA busy_timeout = {BUSY_SECONDS * 1000}"))
    return not is_busy


def revision_of(connection: Connection) -> str | None:
    return alembic.migration.MigrationContext.configure(connection).get_current_revision()


def upgrade(connection: Connection, revision: str = "head") -> None:
    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    try:
        alembic.command.upgrade(config, revision)
    except alembic.util.CommandError as error:
        message = f"The database is from a newer fewbits ({error}). Upgrade this one."
        raise FewbitsError("database_too_new", message) from None
