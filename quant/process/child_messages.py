"""What a parent and its child say to each other: one JSON document a line."""

from __future__ import annotations

import msgspec

from quant.api.requests import Request


class Task(msgspec.Struct):
    """The parent's only message. `scratch` starts with the child's TMPDIR."""

    request: Request
    cwd: str
    scratch: list[str]


class Started(msgspec.Struct, tag=True):
    pid: int


class Advanced(msgspec.Struct, tag=True):
    stage: str
    fraction: float


class Answered(msgspec.Struct, tag=True):
    answer: msgspec.Raw


class Failed(msgspec.Struct, tag=True):
    code: str
    message: str
    field: str | None = None
    bad_input: bool = False
    trace: str | None = None  # for developers; it becomes a note on the parent's exception


class Exited(msgspec.Struct, tag=True):
    """Sent by a launcher for its child. A negative status is a signal."""

    status: int


Event = Started | Advanced | Answered | Failed | Exited
