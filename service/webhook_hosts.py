"""Where webhooks may go."""

from __future__ import annotations

import httpx2

from quant.api.errors import InputError


def check_webhook_url(address: str, allowed: list[str]) -> None:
    """An allowed name is `host`, for the scheme's own port, or `host:port`."""
    try:
        url = httpx2.URL(address)  # the parser of the client that will send it
        if url.scheme in ("http", "https") and url.netloc.decode() in allowed:
            return
    except (httpx2.InvalidURL, ValueError):
        pass
    message = "Webhooks go only to http(s) hosts that the operator names in FEWBITS_WEBHOOK_HOSTS."
    raise InputError("bad_webhook", message, "webhook_url")
