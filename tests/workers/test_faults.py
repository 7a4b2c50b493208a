"""Faults in real processes, on both stacks."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
import redis

from testkit.caller import Caller, problem
from testkit.servers import Redis, Service, Worker, until
from tests.stacks import STACKS, Deployment, require, stack_settings


@pytest.fixture(scope="module", params=STACKS)
def deployment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    settings = stack_settings(request, folder) | {"lease_seconds": 2}
    with Deployment(folder, **settings) as running:
        yield running


class Stalled:
    """A running job that cannot end: its model is a pipe that nobody writes, until `release`."""

    def __init__(self, deployment, case):
        self.api, self.worker = deployment.caller(), deployment.worker
        self.body = self.api.upload_case(*case)
        self.api.wait_for_inspections(self.body)
        (self.blob,) = Path(deployment.settings["uploads_url"]).glob(f"*{self.body['model_id']}")
        self.content = self.blob.read_bytes()
        self.blob.unlink()
        os.mkfifo(self.blob)
        self.id = self.api.submit(self.body)
        self.process = until(self.reader)

    def reader(self):
        """The job's process, once it has opened the pipe."""
        with contextlib.suppress(OSError):
            self.pipe = os.open(self.blob, os.O_WRONLY | os.O_NONBLOCK)
            launchers = psutil.Process(self.worker.process.pid).children()
            children = [child for launcher in launchers for child in launcher.children()]
            return max(children, key=lambda child: child.pid)

    def release(self):
        """Later attempts find the real model."""
        self.blob.unlink()
        self.blob.write_bytes(self.content)

    def is_gone(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return self.process.status() == psutil.STATUS_ZOMBIE
        return True

    def outcome(self):
        job = self.api.job(self.id, wait=120)
        return job["status"], job["error"] and job["error"]["code"], job["attempts"]


@pytest.fixture
def stalled(deployment, case):
    job = Stalled(deployment, case)
    yield job
    job.api.post(f"/v1/jobs/{job.id}/cancel")
    os.close(job.pipe)


def test_cancel_stops_a_job_that_has_outlasted_its_first_lease(stalled, case):
    other = stalled.api.upload("model", case[0].read_bytes() + b"\0")
    assert stalled.api.get(f"/v1/models/{other['id']}?wait=60").json()["status"] == "succeeded"
    job = stalled.api.job(stalled.id, wait=3.2)
    assert (job["status"], job["attempts"]) == ("running", 1)
    assert stalled.api.post(f"/v1/jobs/{stalled.id}/cancel").json()["status"] == "cancelled"
    until(stalled.is_gone)
    stalled.release()
    assert stalled.api.finish(stalled.body)["status"] == "succeeded"
    assert stalled.outcome() == ("cancelled", None, 1)


def test_a_crash_fails_the_job(stalled):
    stalled.process.send_signal(signal.SIGSEGV)
    assert stalled.outcome() == ("failed", "crashed", 1)


def test_a_killed_job_process_is_tried_again(stalled):
    stalled.release()
    stalled.process.kill()
    assert stalled.outcome() == ("succeeded", None, 2)
    assert "Queued again: killed" in stalled.api.get(f"/v1/jobs/{stalled.id}/log").text


@pytest.mark.parametrize(("number", "attempts"), [(signal.SIGTERM, 1), (signal.SIGKILL, 2)])
def test_a_stopped_worker_loses_no_job(stalled, number, attempts):
    stalled.release()
    status = stalled.worker.stop(number)
    until(stalled.is_gone)
    stalled.worker.start()
    assert status == (0 if number == signal.SIGTERM else -number)
    assert stalled.outcome() == ("succeeded", None, attempts)
    until(lambda: not list(stalled.worker.data_dir.glob("scratch/*")))


def test_jobs_outlive_an_absent_database_and_broker(deployment, stalled, request):
    if "broker_url" not in deployment.settings:
        pytest.skip("one machine has no servers to lose")
    api = stalled.api
    servers = [request.getfixturevalue(name) for name in ("postgres", "redis_server")]
    stalled.release()
    try:
        for server in servers:
            server.stop()
        assert problem(api.post("/v1/jobs", json=stalled.body)) == (503, "database_unavailable")
        assert problem(api.get("/readyz")) == (503, "database_unavailable")
        assert api.get("/healthz").status_code == 200
        stalled.process.kill()
    finally:
        servers[0].start()
    try:
        assert stalled.outcome() == ("succeeded", None, 2)
        assert api.finish(stalled.body)["status"] == "succeeded"
    finally:
        servers[1].start()
    assert len(api.get("/v1/jobs").json()["items"]) == 2


@pytest.mark.parametrize(
    ("setting", "code"),
    [({"job_seconds": 0.001}, "time_limit"), ({"job_memory_bytes": "1MiB"}, "memory_limit")],
)
def test_a_limit_fails_the_job_with_its_code(tmp_path, case, setting, code):
    with Service(tmp_path, **setting) as service, Caller(service.url) as api:
        assert api.finish(api.upload_case(*case))["error"]["code"] == code


NO_POLLING = """
import sys, fewbits.cli, service.api.waiting, workers.worker
service.api.waiting.RECHECK_SECONDS = workers.worker.SWEEP_SECONDS = 3600
sys.exit(fewbits.cli.main())
"""


def assert_needs_no_polling(api, case):
    """Events come only with a notice, and the caller gives up long before any recheck."""
    body = api.upload_case(*case)
    for _ in range(2):
        assert '"status":"succeeded"' in api.get(f"/v1/jobs/{api.submit(body)}/events").text


def test_the_embedded_broker_wakes_the_worker(tmp_path, case, monkeypatch):
    monkeypatch.setattr(Worker, "fewbits", [sys.executable, "-P", "-c", NO_POLLING])
    with Service(tmp_path) as service, Caller(service.url) as api:
        assert_needs_no_polling(api, case)


def test_redis_wakes_the_worker_even_after_a_restart(tmp_path, case, monkeypatch):
    require("redis-server")
    monkeypatch.setattr(Worker, "fewbits", [sys.executable, "-P", "-c", NO_POLLING])
    database_url = f"sqlite:///{tmp_path}/fewbits.db"
    settings = {"database_url": database_url, "uploads_url": tmp_path / "uploads"}
    with Redis() as broker, Deployment(tmp_path, broker_url=broker.url, **settings) as running:
        for disturb in (broker.empty, lambda: (broker.stop(), broker.start())):
            disturb()
            with redis.Redis.from_url(broker.url) as client:
                until(lambda: client.pubsub_numpat() and client.pubsub_channels())
            assert_needs_no_polling(running.caller(), case)
