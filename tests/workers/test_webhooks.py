import queue
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from standardwebhooks import Webhook

from quant.api.errors import InputError
from service.webhook_hosts import check_webhook_url
from testkit.servers import until
from tests.stacks import LocalCaller, new_key
from workers import webhooks


@pytest.fixture
def receiver():
    """Answers with the next of `statuses`, and keeps what it was sent in `calls`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.calls.put((self.path, body, dict(self.headers)))
            self.send_response(server.statuses.pop(0))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.calls, server.host = queue.SimpleQueue(), f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("last", "status"), [(204, "delivered"), (500, "failed")])
def test_a_signed_call_is_retried(stack, case, receiver, monkeypatch, last, status):
    monkeypatch.setattr(webhooks, "RETRY_SECONDS", (0, 0))
    stack.settings.webhook_hosts, receiver.statuses = [receiver.host], [500, 307, last]
    api, url = LocalCaller(stack), f"http://{receiver.host}/hook"
    job_id = api.submit(api.upload_case(*case) | {"webhook_url": url})
    assert not webhooks.deliver_next(stack, "default")
    api.post(f"/v1/jobs/{job_id}/cancel")
    while webhooks.deliver_next(stack, "default"):
        pass
    verifier = Webhook(api.get("/v1/webhook-secret").json()["secret"])
    for _ in range(3):
        path, body, headers = receiver.calls.get_nowait()
        event = verifier.verify(body, headers)
        assert (path, event["type"], event["data"]["id"]) == ("/hook", "job.cancelled", job_id)
    assert api.job(job_id)["webhook"] == {"url": url, "status": status, "attempts": 3}


@pytest.mark.parametrize(
    "url",
    [
        "https://other.example/",
        "https://hooks.example@other.example/",
        "https://hooks.example.other.example/",
        "https://hooks.example:8443/",
        "ftp://hooks.example/",
        "hooks.example",
        "https://[",
        "",
    ],
)
def test_only_named_hosts_are_allowed(url):
    check_webhook_url("https://HOOKS.example:443/path?token=1", ["hooks.example"])
    with pytest.raises(InputError):
        check_webhook_url(url, ["hooks.example"])


def test_a_receiver_that_hangs_holds_up_only_its_own_project(stack, case, receiver, monkeypatch):
    monkeypatch.setattr(webhooks, "TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(webhooks, "COURIERS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = [f"127.0.0.1:{silent.getsockname()[1]}", receiver.host]
        stack.settings.webhook_hosts, receiver.statuses = hosts, [204] * 3
        for host in hosts:
            api = LocalCaller(stack)
            api.headers["authorization"] = f"Bearer {new_key(stack.database)}"
            body = api.upload_case(*case) | {"webhook_url": f"http://{host}/"}
            for _ in range(3):
                api.post(f"/v1/jobs/{(last := api.submit(body))}/cancel")
        couriers = webhooks.Couriers(stack)
        couriers.sweep()
        couriers.sweep()
        until(lambda: api.job(last)["webhook"]["status"] == "delivered")
