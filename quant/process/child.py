"""Runs a request in a child process, because LiteRT can abort. This side loads no NumPy."""

from __future__ import annotations

import codecs
import contextlib
import os
import selectors
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, Unpack, overload

import msgspec

from quant.api.errors import FewbitsError, InputError
from quant.api.report import Comparison, DataSummary, ModelSummary, Report
from quant.api.requests import Compare, InspectData, InspectModel, Progress, Quantize, Request
from quant.process.child_messages import Advanced, Answered, Event, Exited, Failed, Started, Task
from quant.process.spawn import Child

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
        scratch = [stack.enter_context(_folder("fewbits-", options.get("scratch_dir")))]
        if isinstance(request, Quantize):
            staged = stack.enter_context(_staged_output(request, cwd))
            request = msgspec.structs.replace(request, output=str(staged))
            scratch.append(str(staged.parent))
        stack.callback(child.close)  # before its folders go
        answer = _supervise(child, Task(request, str(cwd), scratch), options)
        try:
            return msgspec.json.decode(answer, type=ANSWERS[type(request)])
        except msgspec.ValidationError as error:
            message = f"fewbits made a faulty report ({error}). Please report it."
            raise FewbitsError("internal_error", message) from None


def _folder(prefix: str, parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    root = parent and parent.absolute()
    return tempfile.TemporaryDirectory(prefix=prefix, dir=root, ignore_cleanup_errors=True)


@contextlib.contextmanager
def _staged_output(request: Quantize, cwd: Path) -> Iterator[Path]:
    """A path for the child to write, which becomes the output if the block succeeds."""

    def refusal(cause: str) -> InputError:
        message = f"Cannot write {request.output}: {cause}. Choose another output path."
        return InputError("bad_output", message)

    output = cwd / request.output
    if output.is_dir():
        raise refusal("it is a folder")
    for source in (request.model, request.data, request.eval_data):
        if source and output.exists() and (cwd / source).exists() and output.samefile(cwd / source):
            raise refusal("it is one of the inputs")
    is_device = output.exists() and not output.is_file()
    try:
        staging = _folder(".fewbits-", None if is_device else output.resolve().parent)
    except OSError as error:
        raise refusal(f"its folder cannot be used ({error.strerror})") from None
    with staging as folder:
        staged = Path(folder, output.name)
        yield staged
        try:
            if is_device:
                with staged.open("rb") as result, output.open("wb") as device:
                    shutil.copyfileobj(result, device)
            else:
                staged.replace(output.resolve())
        except OSError as error:
            raise refusal(str(error.strerror)) from None


def _supervise(child: Child, task: Task, options: Options) -> msgspec.Raw:
    try:
        message = msgspec.json.encode(task) + b"\n"
    except UnicodeEncodeError:
        raise InputError("bad_path", "A path is not valid Unicode. Rename the file.") from None
    with contextlib.suppress(ConnectionError):  # the events tell how it ended
        child.channel.sendall(message)
    progress = options.get("progress")
    for event in _events(child, options):
        match event:
            case Started(pid):
                child.pid = pid
            case Advanced(stage, fraction) if progress:
                progress(stage, fraction)
            case Answered(answer):
                return answer
            case Failed(code, text, field, bad_input, trace):
                error = (InputError if bad_input else FewbitsError)(code, text, field)
                if trace:
                    error.add_note(trace)
                raise error
            case Exited(status):
                raise _death(status)
    # A launcher that lived would have reported its child's exit.
    raise _death(child.process.wait() if child.process else -signal.SIGKILL)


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


def _death(status: int) -> FewbitsError:
    if -status in (signal.SIGKILL, signal.SIGTERM):
        told = "The job's process was killed, most often because the machine ran out of memory."
        return FewbitsError("killed", f"{told} Try again, or use a larger machine.")
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    remedy = "The model may be damaged; if it runs elsewhere, please report this."
    return FewbitsError("crashed", f"The job's process crashed ({cause}). {remedy}")
