"""Whole stores: one that version 0.1.0 made, and backups.

store_0_1_0.json holds the rows and files that 0.1.0 wrote, and the answers that it gave for them.
"""

import base64
import hashlib
import json
import shutil
from pathlib import Path

import msgspec
import pytest
import sqlalchemy

from fewbits.cli import main
from quant.api.errors import InputError
from quant.api.recipe import parse_recipe
from quant.api.report import Report
from service import backups, leases
from service.settings import Settings
from service.stack import Stack, connect
from service.storage.database import revision_of, upgrade
from service.storage.tables import JobRow
from testkit.caller import problem
from tests.stacks import STACKS, LocalCaller, stack_settings

RELEASED = json.loads(Path(__file__).with_name("store_0_1_0.json").read_text())


@pytest.fixture(params=STACKS)
def released(request, tmp_path):
    """The settings of the store, as 0.1.0 left it."""
    settings = Settings(data_dir=tmp_path / "data", **stack_settings(request, tmp_path))
    database, metadata = connect(settings), sqlalchemy.MetaData()
    with database.migrating() as session:
        upgrade(connection := session.connection(), "0001")
        metadata.reflect(connection)
        for table in metadata.sorted_tables:
            for row in RELEASED["tables"].get(table.name, ()):
                binary = {k: base64.b64decode(row[k]) for k in row.keys() & {"data", "document"}}
                given = {name: value for name, value in row.items() if value is not None}
                connection.execute(table.insert(), given | binary)
    database.engine.dispose()
    Path(settings.uploads_url).mkdir()
    for blob, content in RELEASED["uploads"].items():
        Path(settings.uploads_url, blob).write_bytes(base64.b64decode(content))
    return settings


def signed_in(settings, key=RELEASED["key"]):
    api = LocalCaller(Stack(settings))
    api.headers["authorization"] = f"Bearer {key}"
    return api


def assert_holds(found, expected):
    """All that was there still is. More may have come."""
    if isinstance(expected, dict):
        for name, value in expected.items():
            assert_holds(found[name], value)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    else:
        assert found == (pytest.approx(expected) if isinstance(expected, float) else expected)


def assert_nothing_is_lost(settings):
    api = signed_in(settings)
    for path, answer in RELEASED["answers"].items():
        assert_holds(api.get(path).json(), answer)
    for job in api.get("/v1/jobs?status=succeeded").json()["items"]:
        path = f"/v1/jobs/{job['id']}"
        assert hashlib.sha256(api.get(f"{path}/model").content).hexdigest() == job["sha256"]
        report = msgspec.json.decode(api.get(f"{path}/report").content, type=Report)
        assert job["checked_on"]["samples"] == report.checked_on.samples
        assert job["worst_sqnr_db"] == report.outputs[0].sqnr_db
        for part in ("report.html", "statistics.csv"):
            assert "logits" in api.get(f"{path}/{part}").text
        assert "Stage calibrate" in api.get(f"{path}/log").text
    for blob, content in RELEASED["uploads"].items():
        assert api.app.state.stack.blobs.fetch(blob, None).read_bytes() == base64.b64decode(content)
    return api


def test_a_released_store_opens_with_nothing_lost(released):
    api = assert_nothing_is_lost(released)
    jobs = api.get("/v1/jobs?q=überw").json()["items"]
    assert len(jobs) == len(RELEASED["tables"]["jobs"])
    (degraded,) = api.get("/v1/jobs?verdict=degraded").json()["items"]
    assert degraded["verdict"] == "goal_missed"
    assert api.submit(RELEASED["request"], headers={"Idempotency-Key": "once"}) == jobs[-1]["id"]
    queued = leases.claim(api.app.state.stack, JobRow)
    assert (queued.id, parse_recipe(queued.recipe).scheme) == (jobs[0]["id"], "w8a8")
    assert problem(signed_in(released, RELEASED["revoked_key"]).get("/v1/jobs")) == (401, "bad_key")


def test_a_backup_leaves_a_released_store_alone_and_moves_it_to_the_other_stack(
    released, tmp_path, postgres
):
    assert backups.back_up(released, tmp_path / "backup") == (5, 3, [])
    with connect(released).snapshot() as snapshot:
        assert revision_of(snapshot) == "0001"
    other = postgres.new_database() if released.has_embedded_broker else None
    restored = Settings(data_dir=tmp_path / "restored", database_url=other)
    Stack(restored)  # as a deployment's first start does
    assert backups.restore(restored, tmp_path / "backup") == (5, 3, [])
    assert_nothing_is_lost(restored)
    with pytest.raises(InputError, match="would be lost"):
        backups.restore(restored, tmp_path / "backup")


@pytest.mark.parametrize("released", STACKS[:1], indirect=True)
def test_a_backup_serves_as_a_data_folder_in_which_deleting_ends(released, tmp_path):
    backups.back_up(released, tmp_path / "backup")
    api = assert_nothing_is_lost(Settings(data_dir=tmp_path / "backup"))
    for job in api.get("/v1/jobs?status=succeeded").json()["items"]:
        assert api.delete(f"/v1/jobs/{job['id']}").status_code == 204
    with api.app.state.stack.database.snapshot() as snapshot:
        assert snapshot.exec_driver_sql("PRAGMA freelist_count").scalar()


def test_a_backup_is_of_one_moment_while_work_goes_on(stack, local, case, tmp_path, monkeypatch):
    body = local.upload_case(*case)
    doomed, running = local.upload("dataset", b"1\n")["id"], local.submit(body)
    claimed, late = leases.claim(stack, JobRow), []
    copy_file, copy_tables = backups._copy_file, backups._copy_tables

    def amid_uploads(*arguments):
        local.delete(f"/v1/datasets/{doomed}")
        late.append(local.upload("dataset", b"2\n")["id"])
        return copy_file(*arguments)

    def amid_jobs(*connections):
        with leases.holding(stack, claimed) as (session, row):
            leases.end(session, row, "cancelled")
        local.submit(body)
        copy_tables(*connections)

    with monkeypatch.context() as patch:
        patch.setattr(backups, "_copy_file", amid_uploads)
        patch.setattr(backups, "_copy_tables", amid_jobs)
        assert backups.back_up(stack.settings, tmp_path / "backup") == (1, 3, [])
    assert main(["restore", str(tmp_path / "backup"), "--data-dir", str(tmp_path / "new")]) == 0
    api = LocalCaller(Stack(Settings(data_dir=tmp_path / "new")))
    assert (api.job(running)["status"], api.job(running)["attempts"]) == ("queued", 0)
    datasets = api.get("/v1/datasets").json()["items"]
    assert [dataset["id"] for dataset in datasets] == [late[0], body["dataset_id"]]
    assert len(list((tmp_path / "new/uploads").iterdir())) == 3


def test_what_is_lost_damaged_or_in_the_way_is_told(tmp_path, case, capsys):
    def run(command, folder, data_dir):
        status = main([command, str(tmp_path / folder), "--data-dir", str(tmp_path / data_dir)])
        return status, capsys.readouterr().err

    body = LocalCaller(Stack(Settings(data_dir=tmp_path / "data"))).upload_case(*case)
    next(tmp_path.glob("data/uploads/*.dataset_*")).unlink()
    status, told = run("backup", "backup", "data")
    assert (status, body["dataset_id"] in told) == (1, True)
    assert "not empty" in run("backup", "backup", "data")[1]
    assert "no fewbits database" in run("backup", "other", "mistyped")[1]
    assert "not a whole backup" in run("restore", "data/uploads", "new")[1]
    for copy, part in (("one", "fewbits.db"), ("two", "uploads/*")):
        file = next(shutil.copytree(tmp_path / "backup", tmp_path / copy).glob(part))
        file.write_bytes(file.read_bytes()[:-5000])
        assert "missing or damaged" in run("restore", copy, "new")[1]
    assert not (tmp_path / "new").exists()
    assert run("restore", "backup", "new")[0] == 0


def test_a_backup_moves_uploads_into_s3_and_out_of_it(s3, tmp_path, case, monkeypatch):
    for name, value in s3.settings.items():
        monkeypatch.setenv(name, value)
    first = Settings(data_dir=tmp_path / "first")
    remote = Settings(data_dir=tmp_path / "remote", uploads_url=s3.settings["uploads_url"])
    LocalCaller(Stack(first)).upload("model", case[0])
    backups.back_up(first, tmp_path / "one")
    backups.restore(remote, tmp_path / "one")
    assert backups.back_up(remote, tmp_path / "two") == (0, 1, [])
    assert [file.read_bytes() for file in tmp_path.glob("two/uploads/*")] == [case[0].read_bytes()]
