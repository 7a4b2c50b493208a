import errno
import hashlib
import json
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quant.api.errors import FewbitsError
from service import uploads
from service.names import safe_name
from service.settings import Settings
from service.stack import Stack
from service.storage.blobs import S3Blobs
from testkit.caller import problem
from testkit.servers import until
from tests.stacks import LocalCaller

FORM = {"content-type": "multipart/form-data; boundary=edge"}
OPENING = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.npy"\r\n\r\n'
CLOSING = b"\r\n--edge--\r\n"


def stored(stack):
    folders = (Path(stack.settings.uploads_url), stack.scratch.root)
    return [path for folder in folders for path in folder.glob("*")]


def test_identical_bytes_are_stored_once_and_deleting_frees_them(stack, local):
    content = b"\x93NUMPY" + os.urandom(3 << 20) + b"\r\n--edg"
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda name: local.upload("dataset", content, name), "abcd"))
    (upload_id,) = {answer["id"] for answer in answers}
    assert [path.read_bytes() for path in stored(stack)] == [content]
    found = local.get("/v1/datasets", params={"sha256": hashlib.sha256(content).hexdigest()})
    assert [item["id"] for item in found.json()["items"]] == [upload_id]
    assert local.get("/v1/datasets?sha256=00").json()["items"] == []
    assert local.delete(f"/v1/datasets/{upload_id}").status_code == 204
    assert stored(stack) == []


def test_bad_uploads_are_refused_and_leave_nothing(stack, local):
    stack.settings.max_upload_bytes = 1000
    refusals = [
        ("models", OPENING + b"no model" + CLOSING, (422, "bad_model")),
        ("datasets", OPENING + CLOSING, (422, "bad_data")),
        ("datasets", OPENING + pickle.dumps([1]) + CLOSING, (422, "bad_data")),
        ("datasets", OPENING + b"cut short", (400, "bad_upload")),
        ("datasets", OPENING.replace(b'"file"', b'"data"') + b"1" + CLOSING, (400, "bad_upload")),
        ("datasets", OPENING + b"1\r\n" + OPENING + b"2" + CLOSING, (400, "bad_upload")),
        ("datasets", b"no form", (400, "bad_upload")),
        ("datasets", iter([OPENING, bytes(1000), CLOSING]), (413, "too_large")),
    ]
    for kind, content, expected in refusals:
        assert problem(local.post(f"/v1/{kind}", content=content, headers=FORM)) == expected
    assert problem(local.post("/v1/models", json={})) == (400, "bad_upload")
    assert stored(stack) == []


def test_a_full_disk_is_told_and_leaves_nothing(stack, local, case, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    response = local.post("/v1/models", files={"file": case[0].read_bytes()})
    assert problem(response) == (507, "disk_full")
    assert stored(stack) == local.get("/v1/models").json()["items"] == []


def test_the_blob_of_an_api_that_died_is_collected(stack, case, tmp_path, monkeypatch):
    def die(*_):
        raise SystemExit

    monkeypatch.setattr(uploads, "lock_project", die)
    monkeypatch.setattr(uploads, "STORING_SECONDS", 0)
    (tmp_path / "model").write_bytes(case[0].read_bytes())
    with pytest.raises(SystemExit):
        uploads.store(stack, "default", "model", tmp_path / "model", "hash")
    assert len(stored(stack)) == 1
    uploads.collect_garbage(stack)
    assert stored(stack) == []


def begin_upload(deployment, authorization, length):
    connection = socket.create_connection(("127.0.0.1", int(deployment.service.port)), 60)
    head = (
        f"POST /v1/datasets HTTP/1.1\r\nHost: localhost\r\nAuthorization: {authorization}\r\n"
        f"Content-Type: {FORM['content-type']}\r\nContent-Length: {length}\r\n\r\n"
    )
    connection.sendall(head.encode())
    return connection


def test_a_wrong_key_or_size_is_refused_before_any_of_the_body_is_sent(deployment, api):
    cases = [("Bearer wrong", 1000, b"401"), (api.headers["authorization"], 1 << 40, b"413")]
    for authorization, length, status in cases:
        with begin_upload(deployment, authorization, length) as connection:
            assert connection.recv(12).endswith(status)


def test_a_dropped_upload_leaves_nothing(deployment, api):
    scratch = deployment.service.data_dir / "scratch"
    with begin_upload(deployment, api.headers["authorization"], 8 << 20) as connection:
        connection.sendall(OPENING + bytes(2 << 20))
        until(lambda: list(scratch.glob("*/a.npy")))
    until(lambda: not list(scratch.glob("*/a.npy")))
    assert api.get("/v1/datasets").json()["items"] == []
    assert "internal_error" not in json.dumps(deployment.service.events())


def test_s3_keeps_large_files_and_forgets_deleted_ones(s3, tmp_path, monkeypatch):
    for name, value in s3.settings.items():
        monkeypatch.setenv(name, value)
    blobs, content = S3Blobs(s3.settings["uploads_url"], None), os.urandom(17 << 20)
    (tmp_path / "file").write_bytes(content)
    blobs.put("blob", tmp_path / "file")
    assert blobs.fetch("blob", tmp_path).read_bytes() == content
    (tmp_path / "blob").write_bytes(b"damaged")
    assert blobs.fetch("blob", tmp_path).read_bytes() == content
    blobs.delete("blob")
    (tmp_path / "blob").unlink()
    with pytest.raises(Exception, match="not in the store"):
        blobs.fetch("blob", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@settings(derandomize=True, max_examples=200, database=None)
@given(st.binary() | st.text("./\\ a\0é\n").map(str.encode))
def test_any_sent_name_becomes_one_plain_path_part(sent):
    name = safe_name(sent)
    assert Path("folder", name).parts == ("folder", name)
    assert name.isprintable()
    assert name != ".."
    assert len(name.encode()) <= 200


def test_a_store_that_is_set_up_wrongly_is_the_operators_fault(s3, tmp_path, case, monkeypatch):
    (tmp_path / "file").touch()
    for url, secret in (
        (tmp_path / "file", None),
        ("s3://fewbits", "wrong"),
    ):
        for name, value in s3.settings.items():
            monkeypatch.setenv(name, secret if secret and "SECRET" in name else value)
        api = LocalCaller(Stack(Settings(data_dir=tmp_path, uploads_url=str(url))))
        response = api.post("/v1/models", files={"file": case[0].read_bytes()})
        assert problem(response) == (503, "storage_unavailable")
        assert "operator" in response.json()["detail"]


def test_a_missing_bucket_is_not_a_missing_upload(s3, tmp_path, monkeypatch):
    for name, value in s3.settings.items():
        monkeypatch.setenv(name, value)
    blobs = S3Blobs("s3://absent", None)
    for call in (lambda: blobs.fetch("blob", tmp_path), blobs.check):
        with pytest.raises(FewbitsError, match="no such bucket"):
            call()
