import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from standardwebhooks import Webhook

from quant.api.errors import InputError
from service.webhook_hosts import check_webhook_url
from tests.stacks import LocalCaller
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
    webhooks.deliver_due(stack)
    assert receiver.calls.empty()
    api.post(f"/v1/jobs/{job_id}/cancel")
    webhooks.deliver_due(stack)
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
