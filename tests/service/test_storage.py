import io
import os

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import event, insert, text

from quant.api.errors import FewbitsError, InputError
from service import results
from service.settings import Settings, load_settings
from service.stack import Stack, open_database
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
