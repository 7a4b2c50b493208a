"""Streams the field `file` of a multipart form to disk, hashing it on the way."""

from __future__ import annotations

import contextlib
import hashlib
from pathlib import Path
from typing import BinaryIO

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

from quant.api.errors import InputError
from service.api.http import stream_body
from service.names import safe_name
from service.storage.space import require_room

BLOCK_BYTES = 1 << 20


async def receive_file(request: Request, folder: Path, limit: int) -> tuple[Path, str]:
    """The file, under the sender's name for it, and its SHA-256."""
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise _refusal("The body is not a multipart form")
    try:
        with contextlib.ExitStack() as files:
            form, block = _Form(options[b"boundary"], folder, files), bytearray()
            async for chunk in stream_body(request, limit):
                block += chunk
                if len(block) >= BLOCK_BYTES:
                    require_room(folder, len(block))  # other uploads and jobs fill it too
                    await run_in_threadpool(form.parser.write, bytes(block))
                    block.clear()
            await run_in_threadpool(form.parser.write, bytes(block))
    except ClientDisconnect:
        raise _refusal("The connection closed before the upload was whole") from None
    except FormParserError as error:
        raise _refusal(f"The form is damaged ({error})") from None
    if not form.is_whole:
        raise _refusal("The form is cut short")
    if form.path is None:
        raise _refusal("The form has no field `file`")
    return form.path, form.digest.hexdigest()


def _refusal(cause: str) -> InputError:
    return InputError(
        "bad_upload", f"{cause}. Send one file, as `curl -F file=@PATH` does.", "file"
    )


class _Form:
    def __init__(self, boundary: bytes, folder: Path, files: contextlib.ExitStack) -> None:
        self.path: Path | None = None
        self.digest = hashlib.sha256()
        self.is_whole = False
        self._folder, self._files = folder, files
        self._file: BinaryIO | None = None
        self._field, self._value = bytearray(), bytearray()
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: self._field.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._header,
                "on_part_data": self._data,
                "on_part_end": self._part_end,
                "on_end": self._end,
            },
        )

    def _header(self) -> None:
        options = parse_options_header(bytes(self._value))[1]
        if self._field.lower() == b"content-disposition" and options.get(b"name") == b"file":
            if self.path:
                raise _refusal("The form has more than one field `file`")
            self.path = self._folder / safe_name(options.get(b"filename", b""))
            self._file = self._files.enter_context(self.path.open("wb"))
        self._field.clear()
        self._value.clear()

    def _data(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            part = memoryview(data)[start:end]
            self._file.write(part)
            self.digest.update(part)

    def _part_end(self) -> None:
        self._file = None

    def _end(self) -> None:
        self.is_whole = True
