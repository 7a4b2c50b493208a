import contextlib
import io
import os
import sqlite3
import time
from pathlib import Path

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, insert, text
from sqlalchemy.exc import DBAPIError

from quant.api.errors import FewbitsError, InputError
from service import results, retention
from service.problems import explain
from service.settings import Settings, load_settings
from service.stack import Stack, open_database
from service.storage import database
from service.storage.tables import Base
from testkit.caller import problem
from tests.stacks import LocalCaller


class StubReport(msgspec.Struct):
    tensors: list = []


def store(stack, job_id, content):
    batches = list(results.batches(job_id, io.BytesIO(content), StubReport()))
    for batch, _ in batches:
        with stack.write() as session:
            for table, rows in batch.items():
                session.execute(insert(table), rows)
    return [is_last for _, is_last in batches]


def test_migrations_make_the_tables_of_the_models(stack):
    with stack.database.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


def test_a_newer_database_is_refused(stack):
    with stack.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(FewbitsError, match="newer fewbits"):
        stack.database.migrate()


def test_artifacts_come_back_whole_at_the_edges_of_chunks(stack, local, case):
    body = local.upload_case(*case)
    for size, batches in ((results.CHUNK_BYTES, [True]), (results.BATCH_BYTES + 1, [False, True])):
        job_id, content = local.submit(body), os.urandom(size)
        assert store(stack, job_id, content) == batches
        assert b"".join(results.read_artifact(stack.database, job_id, "model")) == content
    download = results.read_artifact(stack.database, job_id, "model")
    next(download)
    local.post(f"/v1/jobs/{job_id}/cancel")
    with pytest.raises(FewbitsError, match="deleted"):
        next(download)


def test_deleting_a_job_shrinks_sqlite(tmp_path, case):
    stack = Stack(Settings(data_dir=tmp_path))
    local = LocalCaller(stack)
    job_id = local.submit(local.upload_case(*case))
    local.post(f"/v1/jobs/{job_id}/cancel")
    store(stack, job_id, os.urandom(6 << 20))
    assert local.delete(f"/v1/jobs/{job_id}").status_code == 204
    assert sum(file.stat().st_size for file in tmp_path.glob("fewbits.db*")) < 1 << 20


def test_a_full_database_is_told_and_keeps_nothing(tmp_path, case):
    stack = Stack(Settings(data_dir=tmp_path))
    local = LocalCaller(stack)
    body = local.upload_case(*case) | {"recipe": {"signature": "x" * 100_000}}
    stack.database.engine.dispose()
    event.listen(
        stack.database.engine, "connect", lambda c, _: c.execute("PRAGMA max_page_count=1")
    )
    assert problem(local.post("/v1/jobs", json=body)) == (507, "disk_full")
    assert local.get("/v1/jobs").json()["items"] == []


@pytest.mark.parametrize(
    "name",
    ["DATABASE_URL", "BROKER_URL", "UPLOADS_URL", "RATE_LIMIT", "MAX_UPLOAD_BYTES", "CA_FILE"],
)
def test_a_bad_setting_is_named_and_its_value_is_not(name, monkeypatch):
    monkeypatch.setenv(f"FEWBITS_{name}", "mysql://user:secret@localhost")
    with pytest.raises(InputError, match=f"FEWBITS_{name}") as caught:
        load_settings()
    assert "secret" not in str(caught.value)


def test_a_wrong_password_is_told_without_showing_it(postgres, tmp_path):
    url = f"postgresql://fewbits:secret@127.0.0.1:{postgres.port}/postgres"
    with pytest.raises(FewbitsError, match="password authentication failed") as caught:
        open_database(Settings(data_dir=tmp_path, database_url=url))
    assert "secret" not in str(caught.value)


def test_an_outside_reader_holds_up_no_writer(tmp_path, case, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 3600)
    monkeypatch.setitem(database.CONNECT_ARGUMENTS["sqlite"], "timeout", 3600)
    stack = Stack(Settings(data_dir=tmp_path))
    local = LocalCaller(stack)
    job_id = local.submit(body := local.upload_case(*case))
    local.post(f"/v1/jobs/{job_id}/cancel")
    store(stack, job_id, os.urandom(3 << 20))
    with contextlib.closing(sqlite3.connect(tmp_path / "fewbits.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM jobs")
        assert local.delete(f"/v1/jobs/{job_id}").status_code == 204
        local.submit(body)
    stack.database.give_back_space()
    assert sum(file.stat().st_size for file in tmp_path.glob("fewbits.db*")) < 1 << 20


@pytest.mark.parametrize(
    "setting", ["default_transaction_read_only = on", "idle_in_transaction_session_timeout = 1"]
)
def test_a_session_that_postgresql_gives_up_is_an_outage(postgres, tmp_path, setting):
    opened = open_database(Settings(data_dir=tmp_path, database_url=postgres.new_database()))
    with opened.engine.begin() as connection:
        connection.execute(text(f"SET {setting}"))

    def write():
        with opened.write() as session:
            session.execute(text("DELETE FROM keys"))
            time.sleep(0.1)

    with pytest.raises(DBAPIError) as caught:
        write()
    assert explain(caught.value).code == "database_unavailable"
    write()


def test_old_jobs_and_unused_uploads_expire(stack, local, case):
    body = local.upload_case(*case)
    stale, sent_again = (local.upload("dataset", content)["id"] for content in (b"1\n", b"2\n"))
    old, queued, recent = (local.submit(body) for _ in range(3))
    local.post(f"/v1/jobs/{old}/cancel")
    with stack.write() as session:
        session.execute(text("UPDATE jobs SET created_at = 0, finished_at = finished_at - 200000"))
        session.execute(text("UPDATE uploads SET used_at = used_at - 200000"))
    local.post(f"/v1/jobs/{recent}/cancel")
    local.upload("dataset", b"2\n")

    def kept_with(days):
        stack.settings.retention_days = days
        retention.remove_expired(stack)
        pages = (local.get(f"/v1/{kind}").json() for kind in ("jobs", "models", "datasets"))
        return {item["id"] for page in pages for item in page["items"]}

    lasting = {queued, recent, sent_again, body["model_id"], body["dataset_id"]}
    assert kept_with(None) == kept_with(3) == lasting | {old, stale}
    assert kept_with(2) == lasting
    assert len(list(Path(stack.settings.uploads_url).iterdir())) == 3


@pytest.mark.parametrize("url", ["postgresql://u:secret@host:x/db", "rediss://:secret@host:x/0"])
def test_a_url_with_a_bad_port_is_a_bad_setting(url):
    with pytest.raises(InputError, match="its port"):
        load_settings(**{"broker_url" if "redis" in url else "database_url": url})
