"""Event streams and `?wait=` calls, over real connections. No worker runs."""

import asyncio
import contextlib
import socket
import threading

import pytest
from sqlalchemy import event

from service import jobs, keys
from service.api import callers, http, server, waiting
from service.api.server import Server, listen
from service.settings import Settings
from service.stack import Stack
from testkit.caller import Caller, problem
from testkit.servers import until
from tests.stacks import LocalCaller, new_key


class Served(contextlib.ExitStack):
    def __init__(self, stack, case):
        super().__init__()
        self.stack, self.case = stack, case
        listener, ready = self.enter_context(listen(stack, "127.0.0.1", 0)), threading.Event()
        self.server, self.port = Server(stack, ready.set), listener.getsockname()[1]
        thread = threading.Thread(target=self.server.run, args=([listener.dup()],))
        thread.start()
        self.callback(thread.join)
        self.callback(setattr, self.server, "should_exit", True)
        assert ready.wait(60)
        self.room = self.server.config.app.state.waiting_room

    def project(self):
        """A caller in a new project, and the path of its queued job."""
        url = f"http://127.0.0.1:{self.port}"
        api = self.enter_context(Caller(url, new_key(self.stack.database)))
        return api, f"/v1/jobs/{api.submit(api.upload_case(*self.case))}"

    def open(self, api, path, method="GET", headers=""):
        connection = self.enter_context(socket.create_connection(("127.0.0.1", self.port), 60))
        key = api.headers["authorization"]
        head = f"Host: localhost\r\nConnection: close\r\nAuthorization: {key}"
        connection.sendall(f"{method} {path} HTTP/1.1\r\n{headers}{head}\r\n\r\n".encode())
        return connection

    def seated(self):
        return len(self.room._everyone())


def answer(connection):
    return b"".join(iter(lambda: connection.recv(1 << 16), b"")).decode()


@pytest.fixture
def served(stack, case):
    with Served(stack, case) as running:
        yield running


def test_a_revoked_key_loses_its_streams_and_waits(served, stack, monkeypatch):
    monkeypatch.setattr(waiting, "RECHECK_SECONDS", 0.05)
    api, job = served.project()
    stream, wait = served.open(api, f"{job}/events"), served.open(api, f"{job}?wait=300")
    until(lambda: served.seated() == 2)
    with stack.database.write() as session:
        keys.revoke_key(session, keys.list_keys(session)[0].id)
    assert answer(stream).count("data: ") == 1
    assert answer(wait).startswith("HTTP/1.1 401")


def test_waiters_share_their_queries_and_end_when_their_clients_leave(served, stack, monkeypatch):
    monkeypatch.setattr(waiting, "RECHECK_SECONDS", 3600)
    api, job = served.project()
    connections = [served.open(api, job + end) for end in ("/events", "?wait=300") * 20]
    until(lambda: served.seated() == 40)
    for connection in connections[20:]:
        connection.close()
    until(lambda: served.seated() == 20)
    queries = []
    event.listen(stack.database.engine, "before_execute", lambda *call: queries.append(call))
    api.post(f"{job}/cancel")
    assert all('"cancelled"' in answer(connection) for connection in connections[:20])
    assert len(queries) < 20


def test_newcomers_are_refused_and_each_project_finds_a_seat(stack, case, monkeypatch):
    monkeypatch.setattr(server, "room_for_connections", lambda _: 16)
    with Served(stack, case) as served:
        (greedy, job), (other, other_job) = served.project(), served.project()
        for _ in range(6):
            served.open(greedy, f"{job}/events")
        until(lambda: served.seated() == 6)
        assert problem(greedy.get(f"{job}?wait=300")) == (503, "busy")
        assert other.get(f"{other_job}?wait=0.01").status_code == 200
        silent = [served.enter_context(socket.socket()) for _ in range(9)]
        for connection in silent:
            connection.connect(("127.0.0.1", served.port))
        until(lambda: len(served.server.server_state.connections) == 16)
        refusal = greedy.get(job)
        assert (problem(refusal), refusal.headers["retry-after"]) == ((503, "busy"), "2")
        assert other.post(f"{other_job}/cancel").status_code == 200
        silent[0].close()
        until(lambda: greedy.get(job).is_success)


def test_a_client_that_falls_silent_is_let_go(served, stack, monkeypatch):
    monkeypatch.setattr(http, "STALL_SECONDS", 0.05)
    api, _ = served.project()
    headers = "Content-Type: multipart/form-data; boundary=edge\r\nContent-Length: 1000\r\n"
    assert answer(served.open(api, "/v1/models", "POST", headers)).startswith("HTTP/1.1 408")
    assert list(stack.scratch.root.iterdir()) == []
    served.server.config.timeout_keep_alive = 0.05
    with socket.create_connection(("127.0.0.1", served.port), 60) as silent:
        assert answer(silent) == ""


def test_a_waiter_that_is_woken_as_its_client_leaves_still_ends(tmp_path, case, monkeypatch):
    monkeypatch.setattr(waiting.WaitingRoom, "_read_for_all", lambda _: None)
    stack = Stack(Settings(data_dir=tmp_path))
    api, room = LocalCaller(stack), waiting.WaitingRoom(stack, 2)
    job_id, caller = api.submit(api.upload_case(*case)), callers.Caller("default", None, None)

    async def leave_on_waking():
        rows = room.follow(caller, lambda session: jobs.find(session, "default", job_id))
        await anext(rows)
        task = asyncio.ensure_future(anext(rows))
        for _ in range(3):
            await asyncio.sleep(0)
        room._everyone()[0].woken.set()
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled(), room._everyone()

    assert asyncio.run(leave_on_waking()) == (True, [])
