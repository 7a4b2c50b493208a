"""The child's side: answer one request, or stay warm and fork a child for each.

Standard input is a socket to the parent. Standard output and error are the job's log.
"""

from __future__ import annotations

import contextlib
import errno
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterable
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn

import msgspec

from quant.api.errors import FewbitsError, InputError
from quant.process.child_messages import (
    Advanced,
    Answered,
    Event,
    Exited,
    Failed,
    Score,
    Started,
    Task,
)


def main() -> None:
    mode, *preload = sys.argv[1:]
    parent = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    gc.disable()  # imports make many objects and no garbage
    for name in (*preload, "quant.engine"):
        # The request that needs a broken module meets the same error, and reports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    if mode == "fork":
        _fork_on_demand(parent)
    else:
        _answer(parent)


def _fork_on_demand(control: socket.socket) -> NoReturn:
    channels: dict[int, socket.socket] = {}

    def report_exits(*_: object) -> None:
        for pid in list(channels):
            with contextlib.suppress(OSError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    with channels.pop(pid) as channel:
                        # The first newline ends a message that the child's death cut short.
                        channel.sendall(b"\n" + _line(Exited(os.waitstatus_to_exitcode(status))))

    signal.signal(signal.SIGCHLD, report_exits)
    while files := socket.recv_fds(control, 1, 2)[1]:
        channel, log = socket.socket(fileno=files[0]), files[1]
        channel.set_inheritable(False)
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)
            for other in (control, *channels.values()):
                other.close()
            os.dup2(log, 1)
            os.dup2(log, 2)
            _answer(channel)
        os.close(log)
        channels[pid] = channel
        report_exits()  # it may have ended before it was listed
    # The parent is gone. A child stuck in code that holds the GIL cannot see that for itself.
    for pid in list(channels):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def _answer(parent: socket.socket) -> NoReturn:
    lock, lines = threading.Lock(), parent.makefile("rb")
    scores: SimpleQueue[bytes] = SimpleQueue()

    def send(event: Event) -> None:
        with lock, contextlib.suppress(ConnectionError):
            parent.sendall(_line(event))

    def progress(stage: str, fraction: float) -> None:
        send(Advanced(stage, fraction))

    def metric(path: Path) -> float:
        send(Score(str(path)))
        return float(scores.get())

    try:
        send(Started(os.getpid()))
        task = msgspec.json.decode(lines.readline(), type=Task)
        threading.Thread(target=_listen, args=(lines, scores, task.scratch), daemon=True).start()
        os.environ["TMPDIR"] = tempfile.tempdir = task.scratch[0]
        os.chdir(task.cwd)
        from quant.engine import handle

        answer = handle(task.request, progress, metric if task.has_metric else None)
        send(Answered(msgspec.Raw(_line(answer).rstrip())))
    except Exception as error:
        send(_failure(error))
    finally:
        os._exit(0)  # an orderly shutdown of TensorFlow takes a second


def _listen(parent: Iterable[bytes], scores: SimpleQueue[bytes], scratch: list[str]) -> None:
    """Pass on the parent's answers until it hangs up, and then end with it."""
    with contextlib.suppress(OSError):
        for line in parent:
            scores.put(line)
    for folder in scratch:
        shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


def _failure(error: Exception) -> Failed:
    if isinstance(error, FewbitsError):
        return Failed(error.code, error.message, error.field, isinstance(error, InputError))
    if isinstance(error, MemoryError):
        return Failed("memory_limit", "The job ran out of memory. Run it on a larger machine.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return Failed("disk_full", "The disk is full. Free some space and try again.")
    cause = f"{type(error).__name__}: {error}"[:500]
    message = f"fewbits met a fault of its own ({cause}). Please report it."
    return Failed("internal_error", message, trace="".join(traceback.format_exception(error)))


def _line(message: Any) -> bytes:
    # The hook takes NumPy's scalars and arrays.
    return msgspec.json.encode(message, enc_hook=lambda value: value.tolist()) + b"\n"


if __name__ == "__main__":
    main()
