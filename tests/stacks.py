"""Fixtures that run a test on one machine's stack and again on PostgreSQL and Redis."""

import contextlib
import secrets

import pytest
from starlette.testclient import TestClient

from service import keys
from service.api.app import create_app
from service.settings import Settings
from service.stack import Stack
from service.storage import space
from service.storage.database import Database
from testkit.builder import write_case
from testkit.caller import Caller, Calls
from testkit.servers import S3, Postgres, Redis, Service, Worker, missing

STACKS = ["one machine", "many machines"]


def require(*programs):
    if absent := missing(*programs):
        pytest.skip(f"left out: needs {', '.join(absent)}, which .ci/install-servers installs")


@pytest.fixture(scope="session")
def postgres():
    require("postgres")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    require("redis-server")
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    require("weed")
    with S3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """The paths of a small model and its data."""
    return write_case(tmp_path_factory.mktemp("case"))


def stack_settings(request, folder):
    uploads = {"uploads_url": str(folder / "uploads")}
    if request.param == "one machine":
        return uploads | {"database_url": f"sqlite:///{folder}/fewbits.db"}
    database_url = request.getfixturevalue("postgres").new_database()
    broker_url = request.getfixturevalue("redis_server").url
    return uploads | {"database_url": database_url, "broker_url": broker_url}


@pytest.fixture(params=STACKS)
def stack(request, tmp_path, monkeypatch):
    """The service's parts in this process, with no worker."""
    monkeypatch.setattr(space, "RESERVE_BYTES", 1 << 16)  # quicker to make
    made = Stack(Settings(data_dir=tmp_path / "data", **stack_settings(request, tmp_path)))
    yield made
    made.database.engine.dispose()


class LocalCaller(Calls, TestClient):
    def __init__(self, stack, address="127.0.0.1"):
        super().__init__(create_app(stack), "http://localhost", client=(address, 1))


def new_key(database, project=None):
    with database.write() as session:
        return keys.create_key(session, project or secrets.token_hex(4), "test")[1]


class Deployment(contextlib.ExitStack):
    """Real processes. With a Redis broker, the worker is a process of its own."""

    def __init__(self, folder, **settings):
        super().__init__()
        self.folder, self.settings = folder, settings

    def __enter__(self):
        apart = "broker_url" in self.settings
        service = Service(self.folder / "api", workers=0 if apart else 1, **self.settings)
        self.service = self.worker = self.enter_context(service)
        if apart:
            self.worker = self.enter_context(Worker(self.folder / "worker", **self.settings))
        self.database = Database(self.settings["database_url"])
        self.callback(self.database.engine.dispose)
        return self

    def caller(self):
        """A caller in a new, empty project."""
        return self.enter_context(Caller(self.service.url, new_key(self.database)))
