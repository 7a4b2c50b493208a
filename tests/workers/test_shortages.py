"""A disk that is full, and a process that is out of file descriptors."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import structlog.testing

from service import leases
from service.storage.tables import JobRow
from testkit.caller import Caller, problem
from testkit.servers import FEWBITS, Service, until
from tests.stacks import LocalCaller
from workers import attempt

STORE_A_LARGE_RESULT = """
import os, sqlite3, sys
with sqlite3.connect(sys.argv[1], timeout=60) as database:
    for position in range(1, 30):
        row = sys.argv[2], position, os.urandom(1 << 20)
        database.execute("INSERT INTO chunks VALUES (?, 'model', ?, ?)", row)
        database.commit()
"""


@pytest.fixture
def small_disk(tmp_path):
    """A command prefix under which the data folder is a file system of 64 MiB, and its path."""
    data_dir = tmp_path / "data"
    data_dir.mkdir()
    mount = 'mount -t tmpfs -o size=64m none "$0" && echo && exec cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, data_dir]
    if not shutil.which("unshare"):
        pytest.skip("left out: needs Linux's unshare")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("left out: needs user namespaces, to mount a small disk")
        enter = ["nsenter", "--preserve-credentials", "--user", "--mount", f"--target={holder.pid}"]
        yield enter, Path(f"/proc/{holder.pid}/root{data_dir}")


def test_deleting_frees_a_disk_that_another_program_has_filled(small_disk, tmp_path, case):
    enter, disk = small_disk
    service = Service(tmp_path)
    service.fewbits = [*enter, *FEWBITS]
    with service, Caller(service.url) as api:
        job = api.finish(body := api.upload_case(*case))
        upload = api.upload("dataset", b"1\n")
        api.get(f"/v1/datasets/{upload['id']}?wait=60")
        arguments = [STORE_A_LARGE_RESULT, service.data_dir / "fewbits.db", job["id"]]
        subprocess.run([*enter, sys.executable, "-c", *arguments], check=True)
        running = api.submit(body)
        with contextlib.suppress(OSError), (disk / "theirs").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        for refused in (
            api.get("/readyz"),
            api.post("/v1/jobs", json=body),
            api.post("/v1/models", files={"file": b"any"}),
        ):
            assert problem(refused) == (507, "disk_full")
        until(lambda: api.job(running)["status"] != "running")
        assert api.delete(f"/v1/datasets/{upload['id']}").status_code == 204
        assert api.delete(f"/v1/jobs/{job['id']}").status_code == 204
        until(lambda: api.get("/readyz").is_success)
        assert api.job(running, wait=120)["status"] == "succeeded"


@pytest.mark.parametrize(("number", "code"), [(errno.EMFILE, "busy"), (errno.ENOSPC, "disk_full")])
def test_a_job_that_meets_a_shortage_is_tried_again(stack, case, monkeypatch, number, code):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(attempt, "SHORTAGE_SECONDS", 0)
    api = LocalCaller(stack)
    job_id = api.submit(api.upload_case(*case))
    with structlog.testing.capture_logs():
        attempt.Attempt(stack, leases.claim(stack, JobRow)).run(fail)
    assert api.job(job_id)["status"] == "queued"
    assert f"Queued again: {code}" in api.get(f"/v1/jobs/{job_id}/log").text
