"""Starts the processes that run the engine. It imports little, so that it can come first."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, Self

import quant
from quant.api.errors import FewbitsError

# Only these reach a child, so that no password or key does.
INHERITED_NAMES = ("PATH", "HOME", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
INHERITED_PREFIXES = ("LC_", "PYTHON", "VK_")  # the last choose the Vulkan driver for litert-gpu

EXIT_SECONDS = 5

FIXED_ENVIRONMENT = {
    # The engine has its own thread pool. Threads in BLAS would change the order of sums.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",  # else glibc keeps each finished thread's memory to itself
    "CUDA_VISIBLE_DEVICES": "-1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "TF_CPP_MIN_LOG_LEVEL": "2",
}


def _has_namesake(folder: Path) -> bool:
    found = PathFinder.find_spec("quant", [str(folder)])
    return bool(found and found.origin and not Path(found.origin).samefile(quant.__file__))


def environment() -> dict[str, str]:
    """For a process that imports the engine, which a user's own quant.py must not hide."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in INHERITED_NAMES or name.startswith(INHERITED_PREFIXES)
        if name != "PYTHONDONTWRITEBYTECODE"  # compiling the engine would double a small job
    }
    if search_path := inherited.get("PYTHONPATH"):
        folders = [Path(folder).absolute() for folder in search_path.split(os.pathsep)]
        inherited["PYTHONPATH"] = os.pathsep.join(str(f) for f in folders if not _has_namesake(f))
    return inherited | FIXED_ENVIRONMENT


def _start(mode: str, preload: Sequence[str], **streams: Any) -> subprocess.Popen[bytes]:
    if os.name != "posix":  # process groups, fork, and descriptors sent over a socket
        remedy = "On Windows, install fewbits under WSL, or use a service with --server or Client."
        raise FewbitsError("unsupported_platform", f"The engine needs Linux or macOS. {remedy}")
    # -P keeps the working folder off the import path. A process group of its own keeps Ctrl-C
    # from the child, and lets one signal end the tools that it starts as well.
    command = [sys.executable, "-P", "-m", "quant.process.child_main", mode, *preload]
    return subprocess.Popen(command, env=environment(), process_group=0, **streams)


class Launcher:
    """A warm process that has done the imports, and forks a fresh child for each request.

    It never reads a request, so nothing passes from one job to the next.
    """

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self._preload = preload
        self._lock = threading.Lock()
        self._open()

    def _open(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            quiet = subprocess.DEVNULL
            self._process = _start("fork", self._preload, stdin=theirs, stdout=quiet, stderr=quiet)

    def fork(self, channel: socket.socket, log: socket.socket) -> subprocess.Popen[bytes]:
        """Ask for a child on these sockets, without waiting. Returns the process that was asked."""
        files = [channel.fileno(), log.fileno()]
        with self._lock:
            try:
                socket.send_fds(self._control, [b"."], files)
            except ConnectionError:
                self.close()
                self._open()
                socket.send_fds(self._control, [b"."], files)
            return self._process

    def close(self) -> None:
        self._control.close()
        self._process.kill()
        self._process.wait()


class Child:
    """A process for one request. It starts now, and imports the engine while it waits."""

    def __init__(self, launcher: Launcher | None = None, preload: Sequence[str] = ()) -> None:
        self.channel, their_channel = socket.socketpair()
        self.log, their_log = socket.socketpair()
        self.process: subprocess.Popen[bytes] | None = None
        self._launcher = launcher  # were it collected, its socket would close and end this child
        with their_channel, their_log:
            if launcher:
                self._reporter = launcher.fork(their_channel, their_log)
            else:
                self.process = self._reporter = _start(
                    "once", preload, stdin=their_channel, stdout=their_log, stderr=their_log
                )
        # A forked child tells its id in its first message.
        self.pid = self.process.pid if self.process else None

    def exit_status(self) -> int:
        """Of a child that hung up with no word. A launcher that lived would have reported it."""
        try:
            return self._reporter.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:  # a launcher with no descriptor left drops the sockets
            return -signal.SIGKILL

    def close(self) -> None:
        """End the process and whatever it started."""
        if self.pid:
            kill_group(self.pid)
            self.pid = None
        self.channel.close()
        self.log.close()
        if self.process:
            self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def kill_group(pid: int) -> None:
    # macOS answers EPERM for a group that holds only zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
