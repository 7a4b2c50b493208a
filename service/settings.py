"""The operator's settings, read from FEWBITS_* variables."""

from __future__ import annotations

import os
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal

import kombu.utils.url
import limits
import platformdirs
import psutil
import pydantic
import sqlalchemy
from pydantic import ByteSize, Field, FilePath, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from quant.api.errors import InputError

Names = Annotated[
    list[str],
    NoDecode,
    pydantic.BeforeValidator(lambda names: names.lower().replace(",", " ").split()),
]


def _usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


class Settings(BaseSettings):
    """docs/deployment.md explains each."""

    model_config = SettingsConfigDict(
        env_prefix="FEWBITS_", env_ignore_empty=True, validate_default=False
    )

    data_dir: Path = platformdirs.user_data_path("fewbits")
    database_url: str | None = Field(None, pattern=r"^(sqlite:///.|postgres(ql)?(\+psycopg)?://)")
    broker_url: str = Field("memory://", pattern=r"^(memory|rediss?)://")
    uploads_url: str | None = Field(None, pattern=r"^(s3://.|file:///|[^:]+$)")
    ca_file: FilePath | None = None

    allowed_origins: Names = []
    webhook_hosts: Names = []
    max_upload_bytes: ByteSize = ByteSize(8 << 30)
    max_queued_jobs: PositiveInt = 10_000
    rate_limit: str = "60000/minute"
    retention_days: float | None = Field(None, gt=0, allow_inf_nan=False)

    cores: PositiveInt = Field(default_factory=_usable_cores)
    job_seconds: PositiveFloat = 3600
    job_memory_bytes: ByteSize = ByteSize(psutil.virtual_memory().total * 4 // 5)
    cache_bytes: ByteSize = ByteSize(10 << 30)
    warm_tensorflow: bool = True
    lease_seconds: float = Field(20, ge=2)
    max_attempts: PositiveInt = 5

    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @pydantic.field_validator("rate_limit")
    @classmethod
    def _is_a_rate(cls, rate: str) -> str:
        try:
            limits.parse(rate)
        except ValueError:
            raise ValueError("give a rate such as 600/minute") from None
        return rate

    @pydantic.field_validator("database_url")
    @classmethod
    def _is_a_database(cls, url: str | None) -> str | None:
        try:
            if url:
                sqlalchemy.make_url(url)
        except ValueError:
            raise ValueError("its port is not a number; write an @ in a password as %40") from None
        return url

    @pydantic.field_validator("broker_url")
    @classmethod
    def _is_a_broker(cls, url: str) -> str:
        try:
            kombu.utils.url.parse_url(url)
        except (KeyError, ValueError):
            raise ValueError("its port, or its ssl_cert_reqs, is not valid") from None
        return url

    @pydantic.field_validator("ca_file")
    @classmethod
    def _holds_certificates(cls, path: Path | None) -> Path | None:
        try:
            if path:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
        except OSError:
            raise ValueError("give a readable file of PEM certificates") from None
        return path

    @property
    def has_embedded_broker(self) -> bool:
        return self.broker_url.startswith("memory:")


def load_settings(**flags: Any) -> Settings:
    """Flags win over variables, and variables over the files in FEWBITS_SECRETS_DIR."""
    given = {name: value for name, value in flags.items() if value is not None}
    given["_secrets_dir"] = os.environ.get("FEWBITS_SECRETS_DIR")
    try:
        settings = Settings(**given)
    except pydantic.ValidationError as error:
        # The value itself stays out of the message: a URL holds a password.
        first = error.errors()[0]
        name = f"FEWBITS_{first['loc'][0]}".upper()
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError("bad_setting", f"{name}: {cause}.") from None
    settings.data_dir = settings.data_dir.expanduser().absolute()
    return settings
