"""TLS on the service's own connections. Each checks the server's certificate and its name."""

from __future__ import annotations

import os
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx2
import kombu.utils.url
import sqlalchemy

ADVICE = (
    "The server's certificate must be for the name in the URL. If a private authority signed it, "
    "name that authority's PEM file in FEWBITS_CA_FILE."
)


def is_distrust(error: BaseException) -> bool:
    """libpq, redis-py and obstore all pass a failed check on as text alone."""
    return "certificate" in str(error).lower()


def redis_connection(url: str, ca_file: Path | None) -> tuple[str, dict[str, Any]]:
    """The URL less its `ssl_` options, and the TLS arguments for redis-py.

    Left to itself, kombu checks nothing, and redis-py before 6 does not check the name.
    """
    parts = urlsplit(url)
    if parts.scheme != "rediss":
        return url, {}
    given = kombu.utils.url.parse_url(url).get("ssl") or {}
    options = {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_ca_certs": ca_file and str(ca_file)}
    options |= given
    checks = options["ssl_cert_reqs"] != ssl.CERT_NONE
    rest = [(name, value) for name, value in parse_qsl(parts.query) if name not in given]
    return parts._replace(query=urlencode(rest)).geturl(), {"ssl_check_hostname": checks} | options


def postgresql_url(url: sqlalchemy.URL, ca_file: Path | None) -> sqlalchemy.URL:
    """libpq's `sslmode=require` takes any certificate unless it has been given an authority."""
    mode = url.query.get("sslmode", os.environ.get("PGSSLMODE"))
    has_authority = (
        "sslrootcert" in url.query
        or "PGSSLROOTCERT" in os.environ
        or Path("~/.postgresql/root.crt").expanduser().exists()
    )
    if has_authority or mode not in ("require", "verify-ca", "verify-full"):
        return url
    if mode == "verify-ca" and ca_file:
        return url.update_query_dict({"sslrootcert": str(ca_file)})
    # The libpq in psycopg's wheels looks for "system" where it was built, so Python's comes first.
    authority = ca_file or ssl.get_default_verify_paths().cafile or "system"
    return url.update_query_dict({"sslmode": "verify-full", "sslrootcert": str(authority)})


def https_context(ca_file: Path | None) -> ssl.SSLContext:
    context = httpx2.create_ssl_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    return context
