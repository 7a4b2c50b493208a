"""Backups: a folder with the database as one SQLite file, and the uploads that it names.

The form is the same whatever the service runs on, so a backup also moves it to another stack.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy
from sqlalchemy import Connection, func, select
from sqlalchemy.orm import Session

from quant.api.errors import InputError
from service import leases
from service.settings import Settings
from service.stack import DATABASE_FILE, connect, database_url, explaining_database
from service.storage.blobs import FolderBlobs, MissingBlob, S3Blobs, open_blobs
from service.storage.database import Database, revision_of, upgrade
from service.storage.folders import Scratch, flush, has_digest
from service.storage.tables import Base, GarbageRow, JobRow, KeyRow, UploadRow, blob_name

UPLOADS = "uploads"
LOST = "lost-uploads.txt"  # the uploads whose files the service itself had lost
# Garbage names files to delete in the store that was backed up, which may still be in use.
LEFT_OUT = ("alembic_version", GarbageRow.__tablename__)
ROWS_AT_A_TIME = {"chunks": 8}  # a chunk is 1 MiB
DEFAULT_ROWS_AT_A_TIME = 200


class Contents(NamedTuple):
    jobs: int
    uploads: int
    lost: list[str]  # ids of uploads whose files are missing or damaged


def back_up(settings: Settings, folder: Path) -> Contents:
    """Copy the store as it is at one moment. It is only read, so an older one is not migrated."""
    url = database_url(settings)
    if url.get_backend_name() == "sqlite" and not Path(url.database or "").exists():
        raise _no_store()
    source, blobs = connect(settings), open_blobs(settings)
    is_whole: dict[str, bool] = {}  # by upload id

    def copy_files(uploads: dict[str, str]) -> bool:
        new = uploads.keys() - is_whole.keys()
        is_whole.update({id: _copy_file(blobs, id, uploads[id], folder) for id in new})
        return all(is_whole[id] for id in new)

    with explaining_database(), _new_backup(folder) as draft:
        with source.snapshot() as snapshot:
            if not revision_of(snapshot):
                raise _no_store()
            wanted = _uploads(snapshot)
        copy_files(wanted)  # outside a snapshot, which makes SQLite's log grow while it lasts
        while True:
            with source.snapshot() as snapshot:
                # A file that has gone may have been deleted just now: the next snapshot tells.
                if copy_files(wanted := _uploads(snapshot)):
                    with _opened(draft) as copy, copy.write() as session:
                        upgrade(session.connection(), str(revision_of(snapshot)))
                        _copy_tables(snapshot, session.connection())
                    jobs = snapshot.execute(select(func.count(JobRow.id))).scalar_one()
                    break
        lost = sorted(upload_id for upload_id in wanted if not is_whole[upload_id])
        kept = {blob_name(sha256, upload_id) for upload_id, sha256 in wanted.items()}
        for file in (folder / UPLOADS).iterdir():
            if file.name not in kept:
                file.unlink()  # it was deleted while the backup was made
        if lost:
            (folder / LOST).write_text("\n".join(lost) + "\n")
    return Contents(jobs, len(wanted), lost)


def restore(settings: Settings, folder: Path) -> Contents:
    """Fill a store that holds nothing yet. Its database changes all at once, or not at all."""
    if not (folder / DATABASE_FILE).is_file():
        message = f"{folder} is not a whole backup: it has no {DATABASE_FILE}."
        raise InputError("bad_backup", f"{message} Give a folder that `fewbits backup` made.")
    lost = (folder / LOST).read_text().split() if (folder / LOST).exists() else []
    with _opened(folder / DATABASE_FILE) as copy:
        revision, uploads = _check_backup(copy, folder, lost)
        target, blobs = connect(settings), open_blobs(settings)
        with explaining_database():
            with target.engine.connect() as connection:
                _require_empty(connection)
            for upload_id in uploads.keys() - lost:
                blob = blob_name(uploads[upload_id], upload_id)
                with Scratch(settings.data_dir / "scratch").folder() as scratch:
                    blobs.put(blob, shutil.copyfile(folder / UPLOADS / blob, scratch / blob))
            with target.migrating() as session, copy.snapshot() as snapshot:
                _require_empty(connection := session.connection())
                _drop_tables(connection)  # they may be of a later revision than the backup
                upgrade(connection, revision)
                _copy_tables(snapshot, connection)
                upgrade(connection)
                _requeue_running(session)
                jobs = session.execute(select(func.count(JobRow.id))).scalar_one()
    return Contents(jobs, len(uploads), lost)


def _no_store() -> InputError:
    remedy = "Give the service's own --data-dir, or its FEWBITS_DATABASE_URL."
    return InputError("no_store", f"There is no fewbits database to back up. {remedy}")


@contextlib.contextmanager
def _new_backup(folder: Path) -> Iterator[Path]:
    """A draft of the database's file. It gets its name last, which marks the backup as whole."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise InputError("bad_output", f"{folder} is not empty. Give each backup a new folder.")
    (folder / UPLOADS).mkdir(mode=0o700)
    draft = folder / f"{DATABASE_FILE}.partial"
    try:
        yield draft
        for path in (*(folder / UPLOADS).iterdir(), folder / UPLOADS):
            flush(path)
        draft.rename(folder / DATABASE_FILE)
        flush(folder)
    except BaseException:
        shutil.rmtree(folder / UPLOADS)
        for path in (*folder.glob(f"{draft.name}*"), folder / LOST):
            path.unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Database]:
    database = Database(sqlalchemy.URL.create("sqlite", database=str(file.absolute())))
    try:
        yield database
    finally:
        database.engine.dispose()


def _uploads(connection: Connection) -> dict[str, str]:
    """Each upload's SHA-256, by id."""
    return {
        row.id: row.sha256 for row in connection.execute(select(UploadRow.id, UploadRow.sha256))
    }


def _copy_file(blobs: FolderBlobs | S3Blobs, upload_id: str, sha256: str, folder: Path) -> bool:
    copy = folder / UPLOADS / blob_name(sha256, upload_id)
    with contextlib.suppress(MissingBlob, FileNotFoundError):
        if (local := blobs.fetch(copy.name, copy.parent)) != copy:
            shutil.copyfile(local, copy)
    return has_digest(copy, sha256)


def _check_backup(copy: Database, folder: Path, lost: list[str]) -> tuple[str, dict[str, str]]:
    """Its revision and its uploads, once all of it has been read."""

    def damaged(part: str) -> InputError:
        message = f"The backup's {part} is missing or damaged. Copy it again, or use another."
        return InputError("bad_backup", message)

    try:
        with copy.snapshot() as snapshot:
            is_sound = snapshot.exec_driver_sql("PRAGMA quick_check").scalar() == "ok"
            revision, uploads = revision_of(snapshot), _uploads(snapshot)
    except sqlalchemy.exc.DatabaseError:
        raise damaged(DATABASE_FILE) from None
    if not (is_sound and revision):
        raise damaged(DATABASE_FILE)
    for upload_id in uploads.keys() - lost:
        file = Path(UPLOADS, blob_name(uploads[upload_id], upload_id))
        if not has_digest(folder / file, uploads[upload_id]):
            raise damaged(str(file))
    return revision, uploads


def _require_empty(connection: Connection) -> None:
    held = (select(table.id).limit(1) for table in (JobRow, UploadRow, KeyRow))
    if revision_of(connection) and any(map(connection.scalar, held)):
        remedy = "Restore into a new --data-dir, or a new FEWBITS_DATABASE_URL."
        message = f"This store holds jobs, uploads or keys, which would be lost. {remedy}"
        raise InputError("store_in_use", message)


def _drop_tables(connection: Connection) -> None:
    if revision_of(connection):
        Base.metadata.drop_all(connection)
        connection.exec_driver_sql("DROP TABLE alembic_version")


def _copy_tables(source: Connection, target: Connection) -> None:
    """Both are at one revision. The SQLite one says what tables that has, as it has no others."""
    metadata = sqlalchemy.MetaData()

    @sqlalchemy.event.listens_for(metadata, "column_reflect")
    def suit_both(_: object, __: object, column: dict[str, Any]) -> None:
        is_json = isinstance(column["type"], sqlalchemy.JSON)
        column["type"] = sqlalchemy.JSON(True) if is_json else column["type"].as_generic()

    metadata.reflect(target if target.dialect.name == "sqlite" else source)
    for table in metadata.sorted_tables:
        if table.name not in LEFT_OUT:
            size = ROWS_AT_A_TIME.get(table.name, DEFAULT_ROWS_AT_A_TIME)
            rows = source.execute(table.select().execution_options(yield_per=size))
            for batch in rows.partitions():
                target.execute(table.insert(), [row._asdict() for row in batch])


def _requeue_running(session: Session) -> None:
    for table in (JobRow, UploadRow):
        for row in session.scalars(select(table).filter_by(status="running")).all():
            leases.hand_back(session, row)
