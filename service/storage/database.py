"""Connections, transactions and migrations, on SQLite or PostgreSQL."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import alembic.command
import alembic.config
import alembic.util
import msgspec
import sqlalchemy
from sqlalchemy import func, select, text
from sqlalchemy.orm import Session

from quant.api.errors import FewbitsError
from service import trust

MIGRATIONS = Path(__file__).parents[2] / "migrations"
MIGRATION_LOCK = 0x66657762  # any number that no other program in this database uses

ON_CONNECT = {
    "sqlite": (
        "PRAGMA journal_size_limit = 8388608",
        "PRAGMA synchronous = FULL",
        "PRAGMA foreign_keys = ON",
    ),
    # A frozen worker must not keep a job's row locked.
    "postgresql": ("SET idle_in_transaction_session_timeout = '30s'",),
}
CONNECT_ARGUMENTS: dict[str, dict[str, int | None]] = {
    "sqlite": {"timeout": 30},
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
        if self.is_sqlite:
            # SQLite would make it readable by all. Its log takes the same mode.
            with contextlib.suppress(OSError):
                Path(url.database or "").touch(0o600, exist_ok=False)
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
        # SQLite's writers wait for each other by sleeping. Those of one process queue here.
        self._writer = threading.Lock() if self.is_sqlite else contextlib.nullcontext()

    def _prepare(self, connection: Any, _: object) -> None:
        for statement in ON_CONNECT[self.engine.name]:
            connection.execute(statement)
        connection.commit()

    def read(self) -> Session:
        return Session(self.engine, expire_on_commit=False)

    @contextlib.contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction. SQLite has no row locks, so there it holds the only write lock."""
        with self._writer, self.read() as session, session.begin():
            if self.is_sqlite:
                session.execute(text("BEGIN IMMEDIATE"))
            yield session

    def give_back_space(self) -> None:
        """After a deletion, shrink SQLite's files. PostgreSQL's autovacuum needs no prompting."""
        if self.is_sqlite:
            with self._writer, self.engine.connect() as connection:
                connection.execute(text("PRAGMA wal_checkpoint(TRUNCATE)"))

    def migrate(self) -> None:
        """Bring the tables up to date. Any number of processes may do so at once."""
        if self.is_sqlite:
            with self.engine.connect() as connection:
                # Both are kept in the file, and auto_vacuum only counts before the first table.
                connection.execute(text("PRAGMA auto_vacuum = FULL"))
                connection.execute(text("PRAGMA journal_mode = WAL"))
        with self.write() as session:
            if not self.is_sqlite:
                session.execute(select(func.pg_advisory_xact_lock(MIGRATION_LOCK)))
            config = alembic.config.Config(attributes={"connection": session.connection()})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            try:
                alembic.command.upgrade(config, "head")
            except alembic.util.CommandError as error:
                message = f"The database is from a newer fewbits ({error}). Upgrade this one."
                raise FewbitsError("database_too_new", message) from None
