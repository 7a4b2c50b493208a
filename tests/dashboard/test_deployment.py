"""The dashboard as a team runs it: behind nginx with TLS, on PostgreSQL, Redis and S3."""

import hashlib
import re
import signal

from playwright.sync_api import expect

from service import keys
from service.storage.database import Database
from testkit.certificates import Authority
from testkit.servers import Server, Service, Worker, free_port, is_listening, program
from tests.dashboard.actions import (
    button,
    download,
    drop,
    forgive,
    heading,
    link,
    shown_job,
    sign_in,
)
from tests.stacks import new_key, require

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log nginx.log;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate {certificate}; ssl_certificate_key {certificate};
        location /fewbits/ {{ proxy_pass {upstream}/; proxy_set_header Host $http_host; }}
    }}
}}
"""


class Proxy(Server):
    stop_signal = signal.SIGTERM

    def __init__(self, folder, upstream):
        self.folder, self.port = folder, free_port()
        self.url = f"https://127.0.0.1:{self.port}/fewbits/"
        certificate = Authority(folder).issue()
        settings = NGINX.format(port=self.port, certificate=certificate, upstream=upstream)
        (folder / "nginx.conf").write_text(settings)

    def start(self):
        command = [program("nginx"), "-p", self.folder, "-c", "nginx.conf", "-e", "nginx.log"]
        self.spawn(command, lambda: is_listening(self.port))


def test_upload_search_cancel_restart_and_revoke(page, postgres, redis_server, s3, files, tmp_path):
    require("nginx")
    settings = {"database_url": postgres.new_database(), "broker_url": redis_server.url}
    settings |= s3.settings
    service = Service(tmp_path / "api", workers=0, **settings)
    database = Database(settings["database_url"])
    with service, Proxy(tmp_path, service.url) as proxy:
        key = new_key(database, "lab")
        page.goto(f"{proxy.url}#/new")
        sign_in(page, key)
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
        drop(page, "Model", files)
        page.get_by_label("Effort").select_option(label="Fast")
        jobs = {}
        for name in ("Überwachung", "unwanted"):
            page.get_by_label("Name", exact=True).fill(name)
            button(page, "Quantize").click()
            jobs[name] = shown_job(page)
            expect(heading(page, "Waiting for a worker")).to_be_visible()
            if len(jobs) == 1:
                page.go_back()
        button(page, "Cancel").click()
        expect(heading(page, "Cancelled")).to_be_visible()  # by an event, through the proxy

        link(page, "Jobs").click()
        page.get_by_role("searchbox").fill("überw")
        expect(page.locator("tbody tr")).to_have_count(1)
        link(page, "Überwachung").click()
        expect(heading(page, "Waiting for a worker")).to_be_visible()
        with page.expect_response(lambda response: response.status == 502):
            service.stop()
        expect(page.get_by_text("Lost touch with the service")).to_be_visible()
        # The worker has a folder of its own, so only S3 can give it the files.
        with Worker(tmp_path / "worker", **settings):
            service.start()
            model = download(page, "Download .tflite").read_bytes()
        job = page.request.get(f"{proxy.url}v1/jobs/{jobs['Überwachung']}").json()
        assert hashlib.sha256(model).hexdigest() == job["sha256"]

        link(page, "Run again with changes").click()
        button(page, "Quantize").click()
        expect(heading(page, "Waiting for a worker")).to_be_visible()
        with database.write() as session:
            keys.revoke_key(session, keys.find_key(session, key).id)
        expect(page.get_by_role("main")).to_contain_text(re.compile("Sign in.*revoked"))
    database.engine.dispose()
    forgive(page, 401, 502, "net::ERR_")
