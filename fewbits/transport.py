"""HTTP for the client: the key, retries, and problem documents as errors."""

from __future__ import annotations

import math
import os
import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx2
import msgspec
import tenacity

from quant.api.errors import FewbitsError, InputError
from service.schemas import Problem

Answer = TypeVar("Answer")

CA_FILE = "FEWBITS_CA_FILE"
TIMEOUT = httpx2.Timeout(300, connect=10)
# How long a request with a deadline bears silence. Even past the deadline, it gets one short try.
QUIET_SECONDS, LAST_TRY_SECONDS = 5.0, 1.0
PASSING_STATUSES = (429, 502, 503, 504)
INPUT_STATUSES = (400, 404, 409, 413, 422)

_backoff = tenacity.wait_random_exponential(multiplier=0.2, max=5)


class Transport:
    """Every request that the client makes is safe to repeat, so any may be retried."""

    def __init__(self, url: str, api_key: str | None, patience: float) -> None:
        address = _parse(url)
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(
                "bad_key", "The API key has characters that no key has. Copy it again."
            )
        self.url = str(address.copy_with(userinfo=b"")).rstrip("/")
        self._patience = patience
        self._has_answered = False
        self._http = httpx2.Client(
            base_url=address,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT,
            verify=_trust() if address.scheme == "https" else True,
        )

    def close(self) -> None:
        self._http.close()

    def document(self, kind: type[Answer], method: str, path: str, **options: Any) -> Answer:
        """The JSON answer, as a `kind`."""
        return self.request(
            lambda response: msgspec.json.decode(response.read(), type=kind),
            method,
            path,
            **options,
        )

    def request(
        self,
        read: Callable[[httpx2.Response], Answer],
        method: str,
        path: str,
        deadline: float | None = None,
        **options: Any,
    ) -> Answer:
        """What `read` makes of the streamed answer. It is called anew on each try.

        A `deadline` on the monotonic clock cuts short the tries, and the pauses between them.
        """

        def left() -> float:
            return math.inf if deadline is None else max(deadline - time.monotonic(), 0)

        def attempt() -> Answer:
            if deadline is not None:
                options["timeout"] = min(max(left(), LAST_TRY_SECONDS), QUIET_SECONDS)
            with self._http.stream(method, path, **options) as response:
                self._has_answered = True
                if not response.is_success:
                    response.read()
                return read(response.raise_for_status())

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._may_pass),
            stop=lambda state: not left() or tenacity.stop_before_delay(self._patience)(state),
            wait=lambda state: min(_pause(state), left()),
            reraise=True,
        )
        try:
            return retrying(attempt)
        except httpx2.HTTPStatusError as error:
            raise self._refusal(error.response) from None
        except httpx2.RequestError as error:
            cause = str(error) or type(error).__name__
            remedy = "Check the address, and that `fewbits serve` is running."
            if "CERTIFICATE_VERIFY_FAILED" in cause:
                remedy = f"If a private authority signed it, name its PEM file in {CA_FILE}."
            raise FewbitsError(
                "unreachable", f"No answer from {self.url}: {cause}. {remedy}"
            ) from None
        except msgspec.DecodeError as error:
            raise self._stranger(str(error)) from None

    def _may_pass(self, error: BaseException) -> bool:
        if isinstance(error, httpx2.HTTPStatusError):
            return error.response.status_code in PASSING_STATUSES
        # A service that has never answered is most likely a wrong address: say so at once.
        if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
            return self._has_answered
        return isinstance(error, httpx2.TransportError)

    def _refusal(self, response: httpx2.Response) -> FewbitsError:
        try:
            problem = msgspec.json.decode(response.content, type=Problem)
        except msgspec.DecodeError:
            return self._stranger(f"HTTP {response.status_code} {response.reason_phrase}")
        kind = InputError if response.status_code in INPUT_STATUSES else FewbitsError
        remedy = " The client reads FEWBITS_API_KEY." if problem.code == "bad_key" else ""
        return kind(problem.code, problem.detail + remedy, recipe_field(problem.field))

    def _stranger(self, seen: str) -> FewbitsError:
        message = f"{self.url} did not answer as a fewbits service ({seen}). Check the address."
        return FewbitsError("bad_answer", message)


def recipe_field(field: str | None) -> str | None:
    """The API counts a field's path from the request's top, and an error from the recipe's."""
    return field and field.removeprefix("recipe.")


def _trust() -> ssl.SSLContext:
    """The system's authorities, and a private one."""
    context = httpx2.create_ssl_context()
    if file := os.environ.get(CA_FILE):
        try:
            context.load_verify_locations(file)
        except OSError as error:
            message = f"{CA_FILE} must name a PEM file of certificates, and {file} is none"
            raise InputError("bad_setting", f"{message} ({error.strerror}).") from None
    return context


def _parse(url: str) -> httpx2.URL:
    try:
        address = httpx2.URL(url)
    except httpx2.InvalidURL:
        address = httpx2.URL()
    if address.scheme not in ("http", "https") or not address.host:
        remedy = "Give one such as http://127.0.0.1:8000."
        raise InputError("bad_url", f"'{url}' is not the address of a service. {remedy}")
    return address.copy_with(fragment=None)  # An address copied from the dashboard has one.


def _pause(state: tenacity.RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    if isinstance(error, httpx2.HTTPStatusError):
        asked = error.response.headers.get("Retry-After", "")
        if asked.isdecimal():
            return int(asked) + _backoff(state)
    return _backoff(state)
