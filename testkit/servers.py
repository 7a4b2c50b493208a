"""Real servers for tests and benchmarks: the service, PostgreSQL, Redis and S3, on loopback."""

import contextlib
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2

FEWBITS = [sys.executable, "-P", "-m", "fewbits"]
# Where .ci/install-servers puts them, and where Debian does.
PROGRAM_FOLDERS = [
    Path(os.environ.get("FEWBITS_SERVERS", Path.home() / ".cache/fewbits-servers"), "bin"),
    *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
]
# PostgreSQL refuses to run as root.
UNPRIVILEGED = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}


def program(name):
    return shutil.which(
        name, path=os.pathsep.join([*map(str, PROGRAM_FOLDERS), os.environ["PATH"]])
    )


def missing(*names):
    return [name for name in names if not program(name)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=90):
    """The condition's first true value. The time limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def environment(**settings):
    """Ours without any FEWBITS_* or AWS_* of the developer's. Lower-case names are settings."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("FEWBITS_", "AWS_"))}
    settings = {"warm_tensorflow": False} | settings
    return kept | {
        name if name.isupper() else f"FEWBITS_{name.upper()}": str(value)
        for name, value in settings.items()
    }


class Server:
    """A process that can be stopped and started again."""

    stop_signal = signal.SIGKILL
    process = None

    def stop(self, number=None):
        if self.process.poll() is None:
            self.process.send_signal(number or self.stop_signal)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            if self.process:
                self.stop()
            raise
        return self

    def __exit__(self, *_):
        self.stop()

    def spawn(self, command, is_ready, **options):
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen(command, stdout=quiet, stderr=quiet, **options)
        until(lambda: self.process.poll() is not None or is_ready())
        assert self.process.poll() is None, f"{command[0]} ended as it started"


class Worker(Server):
    """`fewbits worker` with its data in `folder`, and its log beside that."""

    stop_signal = signal.SIGTERM
    fewbits = FEWBITS

    def __init__(self, folder, workers=1, **settings):
        self.data_dir = Path(folder, "data")
        self.data_dir.mkdir(parents=True, exist_ok=True)
        self.log = Path(folder, f"{secrets.token_hex(4)}.log")
        self.workers = workers
        self.environment = environment(data_dir=self.data_dir, **settings)

    def arguments(self):
        return ["worker"]

    def start(self):
        command = [*self.fewbits, *self.arguments(), "--workers", str(self.workers)]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, env=self.environment, stdout=subprocess.PIPE, stderr=log, text=True
            )
        with self.process.stdout:
            self.greeting = self.process.stdout.readline()
        assert self.greeting, self.log.read_text()

    def command(self, *arguments):
        """Run another fewbits command with the same settings."""
        return subprocess.run(
            [*FEWBITS, *arguments], env=self.environment, capture_output=True, text=True
        )

    def events(self):
        lines = self.log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]


class Service(Worker):
    """`fewbits serve`. It keeps its port when it is started again."""

    port = 0

    def arguments(self):
        return ["serve", "--port", str(self.port)]

    def start(self):
        super().start()
        self.url, self.port = re.search(r"(http://127\.0\.0\.1:(\d+))", self.greeting).groups()

    def create_key(self, project="default"):
        return self.command("keys", "create", "--project", project).stdout.strip()


class Postgres(Server):
    stop_signal = signal.SIGINT  # its fast shutdown

    def __init__(self, user="fewbits", password=None, port=None):
        self.port = port or free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="fewbits-postgres-"))
        password = password or secrets.token_hex(8)
        self.url = f"postgresql://{user}:{password}@127.0.0.1:{self.port}"
        (self.folder / "password").write_text(password)
        if UNPRIVILEGED:
            shutil.chown(self.folder, UNPRIVILEGED["user"])
        options = f"-U {user} -A scram-sha-256 -E UTF8 --no-locale --no-sync".split()
        paths = ["-D", self.folder / "data", "--pwfile", self.folder / "password"]
        initdb = [program("initdb"), *options, *paths]
        subprocess.run(initdb, check=True, capture_output=True, **UNPRIVILEGED)

    def start(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port)]
        command = [program("postgres"), "-D", self.folder / "data", "-F", "-k", "", *address]
        check = [program("pg_isready"), "-q", *address]
        self.spawn(command, lambda: subprocess.run(check).returncode == 0, **UNPRIVILEGED)

    def new_database(self, name=None):
        import psycopg

        name = name or f"test_{secrets.token_hex(4)}"
        with psycopg.connect(f"{self.url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url}/{name}"

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Redis(Server):
    def __init__(self, certificate=None):
        self.port, self.certificate = free_port(), certificate
        self.url = f"{'rediss' if certificate else 'redis'}://127.0.0.1:{self.port}/0"

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        if self.certificate:
            options += ["--port", "0", "--tls-port", str(self.port), "--tls-auth-clients", "no"]
            options += ["--tls-cert-file", self.certificate, "--tls-key-file", self.certificate]
        self.spawn([program("redis-server"), *options], lambda: is_listening(self.port))

    def empty(self):
        import redis

        with redis.Redis.from_url(self.url) as client:
            client.flushall()


class S3(Server):
    """SeaweedFS. `settings` point the service at its one bucket."""

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.settings = {
            "uploads_url": "s3://fewbits/uploads",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "fewbits",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
        }

    def start(self):
        ports = {name: free_port() for name in ("master", "volume", "filer")} | {"s3": self.port}
        command = [program("weed"), "-logdir=.", "server", "-s3", "-dir=.", "-ip=127.0.0.1"]
        command += ["-ip.bind=127.0.0.1", "-master.volumeSizeLimitMB=512", "-volume.max=32"]
        command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.minFreeSpace=0"]
        command += [f"-{name}.localSocket={name}.sock" for name in ("filer", "s3")]
        command += ["-master.raftHashicorp", "-master.electionTimeout=200ms"]
        command += ["-master.heartbeatInterval=100ms"]
        for name, port in ports.items():
            command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
        credentials = {name: value for name, value in self.settings.items() if "ACCESS" in name}

        def has_bucket():
            with contextlib.suppress(httpx2.TransportError):
                bucket = f"http://127.0.0.1:{ports['filer']}/buckets/fewbits/ready"
                return httpx2.put(bucket, content=b"ready").is_success and is_listening(self.port)

        self.spawn(command, has_bucket, env=environment(**credentials), cwd=self.folder)
