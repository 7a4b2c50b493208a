"""TLS is checked on every connection, and a key counts only for as long as it is valid."""

import shutil
import ssl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import kombu.exceptions
import psycopg
import pytest
import structlog.testing

from quant.api.errors import FewbitsError
from service import keys
from service.api.callers import Caller
from service.broker import create_celery
from service.settings import Settings
from service.stack import Stack, open_database
from service.storage.blobs import S3Blobs
from testkit.caller import problem
from testkit.certificates import Authority
from testkit.servers import UNPRIVILEGED, Redis, until
from tests.stacks import LocalCaller, new_key, require
from workers import webhooks


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def test_a_broker_needs_a_trusted_certificate_for_its_own_name(tmp_path, authority):
    require("redis-server")
    with Redis(certificate=authority.issue("localhost")) as broker:
        named = broker.url.replace("127.0.0.1", "localhost")
        for url, ca_file in (
            (named, None),
            (broker.url, authority.file),
            (f"{broker.url}?ssl_ca_certs={authority.file}", None),
        ):
            settings = Settings(data_dir=tmp_path, broker_url=url, ca_file=ca_file)
            with pytest.raises(FewbitsError, match="FEWBITS_CA_FILE"):
                Stack(settings)
            with pytest.raises(kombu.exceptions.OperationalError, match="certificate"):
                create_celery(settings).connection_for_write().ensure_connection(max_retries=0)
        for trusted in (
            {"broker_url": named, "ca_file": authority.file},
            {"broker_url": f"{named}?ssl_ca_certs={authority.file}&ssl_cert_reqs=CERT_REQUIRED"},
            {"broker_url": f"{broker.url}?ssl_cert_reqs=none"},
        ):
            stack = Stack(Settings(data_dir=tmp_path, **trusted))
            with stack.celery.connection_for_write() as connection:
                assert connection.default_channel.client.ping()


def test_a_database_that_must_use_tls_is_checked(postgres, tmp_path, authority):
    pem = shutil.copy(authority.issue("localhost"), postgres.folder)
    if UNPRIVILEGED:
        shutil.chown(pem, UNPRIVILEGED["user"])
    url = postgres.new_database()

    def configure(**values):
        with psycopg.connect(url, autocommit=True) as connection:
            for name, value in values.items():
                connection.execute(f"ALTER SYSTEM SET {name} = '{value}'")
            connection.execute("SELECT pg_reload_conf()")

    def uses_tls():
        with psycopg.connect(url) as connection:
            return connection.pgconn.ssl_in_use

    def connect(host, **settings):
        address = f"{url.replace('127.0.0.1', host)}?sslmode=require"
        open_database(Settings(data_dir=tmp_path, database_url=address, **settings))

    configure(ssl_cert_file=pem, ssl_key_file=pem, ssl="on")
    try:
        until(uses_tls)
        connect("localhost", ca_file=authority.file)
        for host, settings in (("localhost", {}), ("127.0.0.1", {"ca_file": authority.file})):
            with pytest.raises(FewbitsError, match="FEWBITS_CA_FILE"):
                connect(host, **settings)
    finally:
        configure(ssl="off")


@pytest.fixture
def https_host(authority):
    """It answers 204 to a webhook and to an upload to S3."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(204)
            self.end_headers()

        do_PUT = do_POST

        def end_headers(self):
            self.send_header("ETag", "0")
            super().end_headers()

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority.issue())
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_s3_is_checked(https_host, authority, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{https_host}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    S3Blobs("s3://bucket", authority.file).put("blob", authority.file)
    with pytest.raises(FewbitsError, match="FEWBITS_CA_FILE"):
        S3Blobs("s3://bucket", None).put("blob", authority.file)


def test_a_webhooks_receiver_is_checked(https_host, authority, tmp_path, case):
    stack = Stack(Settings(data_dir=tmp_path, webhook_hosts=https_host))
    api = LocalCaller(stack)
    body = api.upload_case(*case) | {"webhook_url": f"https://{https_host}/"}
    with structlog.testing.capture_logs() as events:
        for ca_file, status in ((None, "pending"), (authority.file, "delivered")):
            stack.settings.ca_file = ca_file
            api.post(f"/v1/jobs/{(job_id := api.submit(body))}/cancel")
            webhooks.deliver_next(stack, "default")
            assert api.job(job_id)["webhook"]["status"] == status
    assert "FEWBITS_CA_FILE" in str(events)


def test_a_revoked_key_loses_its_download(stack):
    new_key(stack.database)
    with stack.database.read() as session:
        (key,) = keys.list_keys(session)
    chunks = Caller(key.project_id, key.id, stack.database).while_valid([b"first", b"second"])
    assert next(chunks) == b"first"
    with stack.database.write() as session:
        keys.revoke_key(session, key.id)
    with pytest.raises(FewbitsError, match="revoked"):
        next(chunks)


def test_a_request_acts_only_for_the_project_that_it_names(stack, local, case):
    local.post("/v1/session", json={"key": new_key(stack.database, "second")})
    files = {"file": case[0].read_bytes()}
    for named in ({"headers": {"Fewbits-Project": "first"}}, {"params": {"project": "first"}}):
        assert problem(local.post("/v1/models", files=files, **named)) == (409, "wrong_project")
    assert local.get("/v1/models", headers={"Fewbits-Project": "second"}).json()["items"] == []


def test_two_services_on_one_host_keep_a_cookie_each(tmp_path):
    def cookie_name(folder):
        stack = Stack(Settings(data_dir=tmp_path / folder))
        response = LocalCaller(stack).post("/v1/session", json={"key": new_key(stack.database)})
        return response.headers["set-cookie"].partition("=")[0]

    assert cookie_name("one") == cookie_name("one") != cookie_name("other")
