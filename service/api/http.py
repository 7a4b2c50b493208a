"""What the endpoints share: the stack, bounded bodies and JSON answers."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any, TypeVar

import msgspec
from fastapi import Depends, Query, Request, Response

from quant.api.errors import FewbitsError, InputError
from service.stack import Stack

STALL_SECONDS = 120

Body = TypeVar("Body")

Cursor = Annotated[str | None, Query(description="The `next` of the page before.")]
PageSize = Annotated[int, Query(ge=1, le=200, description="The most items on a page.")]


async def _stack(request: Request) -> Stack:
    stack: Stack = request.app.state.stack
    return stack


TheStack = Annotated[Stack, Depends(_stack)]


def _too_large(limit: int) -> FewbitsError:
    return FewbitsError("too_large", f"The request's body is over the {limit}-byte limit.")


def stated_length(request: Request, limit: int) -> int:
    if (length := int(request.headers.get("content-length", 0))) > limit:
        raise _too_large(limit)
    return length


async def stream_body(request: Request, limit: int) -> AsyncIterator[bytes]:
    """Endpoints read bodies themselves: FastAPI would read all of one before the key's check."""
    stated_length(request, limit)
    received, chunks = 0, request.stream()
    while True:
        try:
            # A client that has vanished would otherwise keep its connection and its scratch file.
            async with asyncio.timeout(STALL_SECONDS):
                chunk = await anext(chunks, None)
        except TimeoutError:
            message = f"No more of the body came for {STALL_SECONDS} s. Send the request again."
            raise FewbitsError("request_timeout", message) from None
        if chunk is None:
            return
        if (received := received + len(chunk)) > limit:
            raise _too_large(limit)
        yield chunk


async def read_json(request: Request, schema: type[Body], limit: int) -> Body:
    body = b"".join([chunk async for chunk in stream_body(request, limit)])
    try:
        return msgspec.json.decode(body, type=schema)
    except msgspec.ValidationError as error:
        field = str(error).partition(" - at `$.")[2].rstrip("`") or None
        raise InputError("invalid_request", f"The body is not valid: {error}.", field) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError("invalid_request", f"The body must be JSON: {error}.") from None


def json_response(document: Any, status: int = 200, **headers: str) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")
