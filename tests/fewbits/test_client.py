import json
import os
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import numpy as np
import onnx
import pytest

import fewbits
from testkit.builder import write_case
from testkit.certificates import Authority
from testkit.servers import Service, free_port


class Relay(BaseHTTPRequestHandler):
    """Passes requests on to the service, and spoils the answers that `server.faults` names."""

    def relay(self):
        step = f"{self.command} {self.path.partition('?')[0].rpartition('/')[2]}"
        self.server.seen.append(step)
        faults = self.server.faults.get(step)
        fault = faults.pop(0) if faults else None
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if fault == "busy":
            self.answer(503, "text/html", b"<h1>Busy</h1>")
            return
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        answer = self.server.service.request(self.command, self.path, content=body, headers=headers)
        content = answer.content[::-1] if fault == "garbled" else answer.content
        if fault != "lost":
            self.answer(answer.status_code, answer.headers["Content-Type"], content, fault == "cut")

    def answer(self, status, kind, content, cut=False):
        self.send_response_only(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content[:40] if cut else content)

    do_GET = do_POST = relay


@pytest.fixture
def relay(service):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server,
        httpx2.Client(base_url=service.url, timeout=60) as server.service,
    ):
        server.seen, server.faults = [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(relay, case):
    with fewbits.Client(relay.url) as client:
        yield client


def test_lost_and_cut_answers_make_one_job_and_the_local_file(client, relay, tmp_path):
    model, data = write_case(tmp_path, seed=101)
    relay.faults = {
        "POST models": ["busy", "lost"],
        "POST jobs": ["lost", "cut"],
        "GET events": ["cut"],
        "GET model": ["cut"],
    }
    stages = set()
    result = client.quantize(model, data, effort="fast", progress=lambda s, _: stages.add(s))
    assert not any(relay.faults.values())
    assert "upload" in stages
    assert result.model == fewbits.quantize(model, data, effort="fast").model
    assert len(list(client.jobs(model=client.upload_model(model)))) == 1


def test_a_garbled_download_leaves_the_old_file(client, relay, case):
    job = client.wait(client.start(*case, recipe={"effort": "fast"}))
    Path("out").write_text("old")
    relay.faults = {"GET model": ["garbled"]}
    with pytest.raises(fewbits.FewbitsError, match="changed on its way"):
        client.download(job, "out")
    assert Path("out").read_text() == "old"
    assert not list(Path().glob(".*"))


def test_a_folder_is_uploaded_once_whatever_its_dates_and_stray_files(client, relay):
    Path("samples/deep").mkdir(parents=True)
    for name in ("a", "deep/b"):
        np.save(f"samples/{name}.npy", np.ones((12, 12, 3), np.float32))
    first = client.upload_dataset("samples")
    os.utime("samples/a.npy", (0, 0))
    Path("samples/.env").write_text("SECRET=1")
    assert client.upload_dataset("samples").id == first.id
    assert first.name == "samples.zip"
    assert relay.seen.count("POST datasets") == 1


def test_the_command_on_a_service(command, service, monkeypatch):
    write_case(Path(), seed=102)[0].replace("remote.tflite")
    line = f"quantize remote.tflite --effort fast --server {service.url} -o out"
    status, out, _ = command(f"{line} --data data.npz --name first")
    assert status == 0 and "Verdict  ok" in out

    monkeypatch.setenv("FEWBITS_SERVER", service.url)
    [job] = json.loads(command("jobs list --name remote --json")[1])
    assert job["id"] in command("jobs list --status succeeded")[1]
    assert "first (remote.tflite)" in command("jobs list --verdict ok --name first")[1]
    assert job["id"] not in command("jobs list --verdict degraded")[1]
    assert "SQNR" in command("jobs show", job["id"])[1]
    assert "had already succeeded" in command("jobs cancel", job["id"])[1]
    assert command("jobs download -o again --report r.html", job["id"])[0] == 0
    assert Path("again").read_bytes() == Path("out").read_bytes()
    assert job["id"] in Path("r.html").read_text() and job["sha256"] in Path("r.html").read_text()
    assert command("jobs show", "../models")[0] == 2

    np.save("wrong.npy", np.zeros((4, 5), np.float32))
    status, _, err = command(f"{line} --data wrong.npy")
    assert status == 2 and "12" in err


def test_keys_paging_timeout_cancel_and_delete(case, tmp_path):
    service = Service(tmp_path, workers=0)
    key = service.create_key()
    with service, fewbits.Client(service.url, f"{key}\n") as client:
        with fewbits.Client(service.url) as stranger, pytest.raises(fewbits.FewbitsError) as error:
            stranger.summary()
        assert error.value.code == "bad_key"

        model = client.upload_model(case[0])
        jobs = [client.submit(model) for _ in range(51)]
        assert [job.id for job in client.jobs()] == [job.id for job in reversed(jobs)]
        with pytest.raises(TimeoutError):
            client.wait(jobs[0], timeout=0)
        assert client.cancel(jobs[0]).status == "cancelled"
        with pytest.raises(fewbits.FewbitsError, match="cancelled"):
            client.wait(jobs[0])
        assert client.rename(jobs[1], "second").name == "second"
        case[0].replace("renamed.tflite")
        last = client.start("renamed.tflite")
        assert last.model_name == "renamed.tflite"
        for job in (client.cancel(last), jobs[0], jobs[0]):
            client.delete(job)
        assert sum(client.summary().jobs.values()) == 50
        with pytest.raises(fewbits.InputError, match="needs this model"):
            client.delete(model)


def test_a_wrong_address_is_told_without_retries(command, relay):
    status, _, err = command(f"jobs list --server http://me:secret@127.0.0.1:{free_port()}")
    assert status == 1 and "fewbits serve" in err and "secret" not in err
    relay.faults = {"GET jobs": ["garbled"]}
    status, _, err = command(f"jobs list --server {relay.url}")
    assert status == 1 and "did not answer as a fewbits service" in err


def test_wait_keeps_its_timeout_while_the_service_is_away(client, relay, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr("time.sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))
    relay.faults = {"GET events": ["busy"] * 1000}
    with pytest.raises(TimeoutError, match=r"within 3 s.*503"):
        client.wait("job", timeout=3)
    assert now[0] == pytest.approx(3)


def test_an_onnx_file_takes_its_external_data_along(client):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        dense (float[1, 40] x) => (float[1, 40] y) { y = MatMul(x, w) }
    """)
    weights = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    local = fewbits.quantize(model, scheme="weight-only")
    onnx.save(model, "dense.onnx", save_as_external_data=True, location="dense.onnx.data")
    assert client.quantize("dense.onnx", scheme="weight-only").model == local.model


def test_a_private_authority_is_trusted_only_once_it_is_named(relay, tmp_path, monkeypatch):
    authority, context = Authority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority.issue())
    accept = relay.get_request

    def accept_tls():
        connection, address = accept()
        return context.wrap_socket(connection, server_side=True), address

    relay.get_request = accept_tls

    def summary():
        with fewbits.Client(relay.url.replace("http", "https")) as client:
            return client.summary()

    monkeypatch.delenv("FEWBITS_CA_FILE", raising=False)
    with pytest.raises(fewbits.FewbitsError, match="FEWBITS_CA_FILE"):
        summary()
    assert not relay.seen
    monkeypatch.setenv("FEWBITS_CA_FILE", __file__)
    with pytest.raises(fewbits.InputError, match="PEM file"):
        summary()
    monkeypatch.setenv("FEWBITS_CA_FILE", str(authority.file))
    summary()
    assert relay.seen == ["GET summary"]
