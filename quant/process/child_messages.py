"""What a parent and its child say to each other: one JSON document a line."""

from __future__ import annotations

import msgspec

from quant.api.requests import Request


class Task(msgspec.Struct):
    """The parent's first message. `scratch` starts with the child's TMPDIR."""

    request: Request
    cwd: str
    scratch: list[str]
    has_metric: bool = False


class Started(msgspec.Struct, tag=True):
    pid: int


class Advanced(msgspec.Struct, tag=True):
    stage: str
    fraction: float


class Score(msgspec.Struct, tag=True):
    """The parent answers with a number: the caller's metric of this .tflite file."""

    path: str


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


Event = Started | Advanced | Score | Answered | Failed | Exited
