"""docker-compose.yml, checked by Compose and then run as plain processes."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.caller import Caller, problem
from testkit.servers import Postgres, environment, free_port, program, until
from tests.stacks import require

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services():
    require("docker-compose")
    command = [program("docker-compose"), "config", "--no-env-resolution", "--format", "json"]
    config = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, check=True)
    return json.loads(config.stdout)["services"]


def test_only_the_api_has_a_port_and_no_password_is_written_down(services):
    assert [name for name, service in services.items() if service.get("ports")] == ["api"]
    for service in services.values():
        assert ("healthcheck" in service) == ("restart" in service)
        assert not any(name.endswith("PASSWORD") for name in service.get("environment", {}))
    assert "/keys" not in [volume["target"] for volume in services["worker"]["volumes"]]
    assert re.search(r"^USER [1-9]", (ROOT / "Dockerfile").read_text(), re.MULTILINE)


class Host(contextlib.ExitStack):
    """Runs the services' own commands, with only folders, host names and ports translated."""

    def __init__(self, services, folder):
        super().__init__()
        self.services, self.folder = services, folder
        self.ports = {port: free_port() for port in ("5432", "6379", "8000")}

    def local(self, name, text):
        text = re.sub(r"\b(postgres|redis)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text.replace("$$", "$"))
        text = re.sub("|".join(self.ports), lambda port: str(self.ports[port[0]]), text)
        for volume in self.services[name]["volumes"]:
            folder = self.folder / volume.get("source", name)
            folder.mkdir(exist_ok=True)
            text = re.sub(rf"(?<!\S){volume['target']}\b", str(folder), text)
        return text

    def variables(self, name):
        given = self.services[name].get("environment", {})
        folders = [Path(sys.executable).parent, Path(program("redis-server")).parent]
        folders += [Path(program("pg_isready")).parent, os.environ["PATH"]]
        search = {"PATH": os.pathsep.join(map(str, folders)), "HOME": str(self.folder)}
        return (
            environment(**{key: self.local(name, value) for key, value in given.items()}) | search
        )

    def spawn(self, name, command):
        command = [self.local(name, word) for word in command]
        return subprocess.Popen(command, env=self.variables(name), cwd=self.folder)

    def run_once(self, name):
        assert self.spawn(name, self.services[name]["command"]).wait() == 0

    def start(self, name):
        process = self.enter_context(self.spawn(name, self.services[name]["command"]))
        self.callback(process.terminate)
        return process

    def wait_until_healthy(self, name, process):
        kind, *check = self.services[name]["healthcheck"]["test"]
        check = ["sh", "-c", *check] if kind == "CMD-SHELL" else check
        until(lambda: process.poll() is not None or self.spawn(name, check).wait() == 0)
        assert process.poll() is None

    def start_postgres(self):
        """What the image's entry point does with these variables."""
        given = self.variables("postgres")
        password = Path(given["POSTGRES_PASSWORD_FILE"]).read_text()
        server = self.enter_context(Postgres(given["POSTGRES_USER"], password, self.ports["5432"]))
        server.new_database(given["POSTGRES_DB"])
        self.wait_until_healthy("postgres", server.process)


def test_its_commands_and_settings_run_a_job(services, tmp_path, case):
    require("postgres", "redis-server")
    with Host(services, tmp_path) as host:
        host.run_once("passwords")
        host.start_postgres()
        host.wait_until_healthy("redis", host.start("redis"))
        host.run_once("migrate")
        key = (tmp_path / "keys/first_key").read_text()
        for one_shot in ("passwords", "migrate"):  # as a second `docker compose up` does
            host.run_once(one_shot)
        assert (tmp_path / "keys/first_key").read_text() == key
        for name, process in [(name, host.start(name)) for name in ("api", "worker")]:
            host.wait_until_healthy(name, process)
        url = f"http://127.0.0.1:{host.ports['8000']}"
        with Caller(url) as nobody, Caller(url, key.strip()) as api:
            assert problem(nobody.get("/v1/jobs")) == (401, "bad_key")
            assert api.finish(api.upload_case(*case))["status"] == "succeeded"
    assert not list(tmp_path.rglob("fewbits.db"))
