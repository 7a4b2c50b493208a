"""Runs a request in a child process, because LiteRT can abort. This side loads no NumPy."""

from __future__ import annotations

import codecs
import contextlib
import os
import selectors
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import msgspec

from quant.api.errors import FewbitsError, InputError
from quant.api.report import Comparison, DataSummary, ModelSummary, Report
from quant.api.requests import Compare, InspectData, InspectModel, Progress, Quantize, Request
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
from quant.process.spawn import Child
from quant.system.outputs import replacing

# How often limits and cancellation are looked at. Messages are handled as they arrive.
WATCH_SECONDS = 0.05

ANSWERS: dict[type, type] = {
    Quantize: Report,
    Compare: Comparison,
    InspectModel: ModelSummary,
    InspectData: DataSummary,
}


class Limits(NamedTuple):
    """Wall time, and resident memory of the child."""

    seconds: float | None = None
    memory_bytes: int | None = None


class Options(TypedDict, total=False):
    child: Child | None  # one that was started earlier; `run` uses it up
    progress: Progress | None
    metric: Callable[[Path], float] | None  # scores the .tflite files that the engine asks about
    log: Callable[[str], object] | None  # gets what the child prints, which is otherwise dropped
    cancel: threading.Event | None
    limits: Limits
    cwd: Path  # where the request's relative paths start
    scratch_dir: Path  # where the child's TMPDIR is made


@overload
def run(request: Quantize, **options: Unpack[Options]) -> Report: ...
@overload
def run(request: Compare, **options: Unpack[Options]) -> Comparison: ...
@overload
def run(request: InspectModel, **options: Unpack[Options]) -> ModelSummary: ...
@overload
def run(request: InspectData, **options: Unpack[Options]) -> DataSummary: ...
def run(request: Request, **options: Unpack[Options]) -> Any:
    """Return the engine's answer, or raise its error.

    The child's own end has the code `crashed`, `killed` (from outside), `time_limit`,
    `memory_limit` or `cancelled`. A Quantize's output appears only on success.
    """
    cwd = options.get("cwd", Path()).absolute()
    with contextlib.ExitStack() as stack:
        child = stack.enter_context(options.get("child") or Child())
        parent = (folder := options.get("scratch_dir")) and folder.absolute()
        temporary = TemporaryDirectory(prefix="fewbits-", dir=parent, ignore_cleanup_errors=True)
        scratch = [stack.enter_context(temporary)]
        if isinstance(request, Quantize):
            staged = stack.enter_context(replacing(cwd / request.output))
            request = msgspec.structs.replace(request, output=str(staged))
            scratch.append(str(staged.parent))
        stack.callback(child.close)  # before its folders go
        task = Task(request, str(cwd), scratch, has_metric=bool(options.get("metric")))
        answer = _supervise(child, task, options)
        try:
            return msgspec.json.decode(answer, type=ANSWERS[type(request)])
        except msgspec.ValidationError as error:
            message = f"fewbits made a faulty report ({error}). Please report it."
            raise FewbitsError("internal_error", message) from None


def _supervise(child: Child, task: Task, options: Options) -> msgspec.Raw:
    try:
        message = msgspec.json.encode(task)
    except UnicodeEncodeError:
        raise InputError("bad_path", "A path is not valid Unicode. Rename the file.") from None
    _send(child, message)
    progress, metric = options.get("progress"), options.get("metric")
    has_started = False
    for event in _events(child, options):
        match event:
            case Started(pid):
                child.pid, has_started = pid, True
            case Advanced(stage, fraction) if progress:
                progress(stage, fraction)
            case Score(path) if metric:
                _send(child, msgspec.json.encode(metric(Path(path))))
            case Answered(answer):
                return answer
            case Failed(code, text, field, bad_input, trace):
                error = (InputError if bad_input else FewbitsError)(code, text, field)
                if trace:
                    error.add_note(trace)
                raise error
            case Exited(status):
                raise _death(status, has_started)
    raise _death(child.exit_status(), has_started)


def _send(child: Child, line: bytes) -> None:
    with contextlib.suppress(ConnectionError):  # the events tell how it ended
        child.channel.sendall(line + b"\n")


def _events(child: Child, options: Options) -> Iterator[Event]:
    """The child's messages, until it hangs up. Meanwhile pass on its log and watch its limits."""
    started = time.monotonic()
    log = options.get("log") or (lambda text: None)
    log_text = codecs.getincrementaldecoder("utf-8")("replace")
    pending = bytearray()
    with selectors.DefaultSelector() as selector:
        selector.register(child.channel, selectors.EVENT_READ)
        selector.register(child.log, selectors.EVENT_READ)
        while True:
            ready = [key.fileobj for key, _ in selector.select(WATCH_SECONDS)]
            if child.log in ready:
                if chunk := _read(child.log.fileno()):
                    log(log_text.decode(chunk))
                else:
                    selector.unregister(child.log)
            if child.channel in ready:
                if not (chunk := _read(child.channel.fileno())):
                    return
                pending += chunk
                if b"\n" in chunk:
                    *lines, pending = pending.split(b"\n")
                    yield from _decode(lines)
            _watch(child, time.monotonic() - started, options)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 1 << 18)
    except ConnectionError:
        return b""


def _decode(lines: list[bytearray]) -> Iterator[Event]:
    for line in lines:
        try:
            yield _EVENTS.decode(line)
        except msgspec.DecodeError:
            continue  # cut short by the child's death, which the next message reports


_EVENTS: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def _watch(child: Child, elapsed: float, options: Options) -> None:
    if (cancel := options.get("cancel")) and cancel.is_set():
        raise FewbitsError("cancelled", "The job was cancelled.")
    seconds, memory = options.get("limits", Limits())
    if seconds and elapsed > seconds:
        remedy = "Use a lower effort or fewer samples, or raise the limit."
        raise FewbitsError("time_limit", f"The job ran past its limit of {seconds:g} s. {remedy}")
    if memory and child.pid and _resident_bytes(child.pid) > memory:
        remedy = "Use a lower effort or smaller inputs, or raise the limit."
        message = f"The job used more than its {memory >> 20} MiB of memory. {remedy}"
        raise FewbitsError("memory_limit", message)


def _resident_bytes(pid: int) -> int:
    import psutil

    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def _death(status: int, has_started: bool) -> FewbitsError:
    if -status in (signal.SIGKILL, signal.SIGTERM):
        told = "The job's process was killed, most often because the machine ran out of memory."
        return FewbitsError("killed", f"{told} Try again, or use a larger machine.")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    if not has_started:
        command = f"{sys.executable} -c 'import quant.engine'"
        return FewbitsError("crashed", f"The engine did not start ({cause}). {command} shows why.")
    remedy = "The model may be damaged; if it runs elsewhere, please report this."
    return FewbitsError("crashed", f"The job's process crashed ({cause}). {remedy}")
