"""Runs a device's tool in a forked process: on some files they abort, or never end."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import resource
import signal
import sys
import tempfile
from collections.abc import Callable
from typing import IO, NoReturn, TypeVar

Result = TypeVar("Result")

BASE_SECONDS = 15  # of processor time, which a busy machine does not use up


class ToolError(Exception):
    """A tool gave no answer. It `crashed`, or else raised an error. `log` is what it printed."""

    def __init__(self, cause: str, log: str, crashed: bool) -> None:
        super().__init__(cause)
        self.log = log
        self.crashed = crashed


def isolated(work: Callable[[], Result], more_seconds: float = 0) -> tuple[Result, str]:
    """What a function returns, and what it prints. A large model needs `more_seconds`."""
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as printed:
        if (pid := os.fork()) == 0:
            _answer(work, BASE_SECONDS + more_seconds, answer, printed)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        printed.seek(0)
        log = printed.read().decode(errors="replace")
        if status:
            raise ToolError(_ending(status), log, crashed=True)
        answer.seek(0)
        result, error = pickle.load(answer)
    if error is not None:
        raise ToolError(error, log, crashed=False)
    return result, log


def _answer(
    work: Callable[[], object], seconds: float, answer: IO[bytes], printed: IO[bytes]
) -> NoReturn:
    try:
        for descriptor in (1, 2):
            os.dup2(printed.fileno(), descriptor)
        sys.stdout = sys.stderr = os.fdopen(1, "w", buffering=1, errors="replace")
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            outcome: tuple[object, str | None] = work(), None
        except Exception as error:
            outcome = None, " ".join(str(error).split())[:300]
        pickle.dump(outcome, answer)
        answer.flush()
        os._exit(0)
    finally:
        os._exit(1)


def _ending(status: int) -> str:
    if status == -signal.SIGPROF:
        return "it did not finish"
    with contextlib.suppress(ValueError):
        return f"it ended with {signal.Signals(-status).name}"
    return f"it ended with status {status}"
