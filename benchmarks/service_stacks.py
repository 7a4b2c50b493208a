"""Starts the service on either stack, for the benchmarks of the service."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from testkit.servers import S3, Postgres, Redis

STACKS = ("sqlite", "postgres")


class Backing(NamedTuple):
    """A scratch folder, the settings that name a stack's servers, and its broker if it has one."""

    folder: Path
    settings: dict[str, Any]
    redis: Any


def add_stack_argument(parser: argparse.ArgumentParser) -> None:
    meaning = "postgres means PostgreSQL, Redis and S3; .ci/install-servers installs them"
    parser.add_argument("--stack", nargs="+", choices=STACKS, default=STACKS, help=meaning)


@contextlib.contextmanager
def backing(stack: str) -> Iterator[Backing]:
    with contextlib.ExitStack() as servers:
        folder = Path(servers.enter_context(tempfile.TemporaryDirectory(prefix="fewbits-bench-")))
        if stack == "sqlite":
            yield Backing(folder, {"database_url": f"sqlite:///{folder}/fewbits.db"}, None)
            return
        redis = servers.enter_context(Redis())
        database_url = servers.enter_context(Postgres()).new_database()
        settings = {"database_url": database_url, "broker_url": redis.url}
        yield Backing(folder, settings | servers.enter_context(S3(folder / "s3")).settings, redis)
