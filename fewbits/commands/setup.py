"""`fewbits setup`: the one-shot steps of a deployment. Each is safe to run again."""

from __future__ import annotations

import argparse
import secrets
import tempfile
from pathlib import Path

from fewbits.commands.operator import add_data_dir
from fewbits.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", metavar="STEP", required=True)
    passwords = steps.add_parser("passwords", help="make passwords for PostgreSQL and Redis")
    passwords.add_argument("folder", metavar="DIR", type=Path, help="for FEWBITS_SECRETS_DIR")
    passwords.add_argument("--postgres", required=True, metavar="HOST:PORT")
    passwords.add_argument("--redis", required=True, metavar="HOST:PORT")
    database = steps.add_parser("database", help="create or upgrade the tables")
    database.add_argument(
        "--first-key", metavar="FILE", type=Path, help="if there is no key yet, write one here"
    )
    add_data_dir(database)


def run(args: argparse.Namespace) -> int:
    if args.step == "passwords":
        _write_passwords(args.folder, args.postgres, args.redis)
    else:
        _prepare_database(args.data_dir, args.first_key)
    return 0


def _write_passwords(folder: Path, postgres: str, redis: str) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def password(name: str) -> str:
        if not (folder / name).exists():
            write(name, secrets.token_hex(24))
        return (folder / name).read_text()

    def write(name: str, text: str) -> None:
        # The servers run as other users, so it is the folder, or its volume, that limits access.
        _write_whole(folder / name, text, 0o644)

    database, broker = password("postgres_password"), password("redis_password")
    write("redis.conf", f"requirepass {broker}\n")
    write("fewbits_database_url", f"postgresql://fewbits:{database}@{postgres}/fewbits")
    write("fewbits_broker_url", f"redis://:{broker}@{redis}/0")
    say(f"The passwords are in {folder}.")


def _prepare_database(data_dir: str | None, first_key: Path | None) -> None:
    from service import keys
    from service.settings import load_settings
    from service.stack import open_database

    with open_database(load_settings(data_dir=data_dir)).write() as session:
        if first_key and not keys.keys_required(session):
            _, key = keys.create_key(session, keys.DEFAULT_PROJECT, "first key")
            _write_whole(first_key, f"{key}\n", 0o600)
            say(f"The first API key is in {first_key}.")
    say("The database is up to date.")


def _write_whole(path: Path, text: str, mode: int) -> None:
    with tempfile.TemporaryDirectory(prefix=".fewbits-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_text(text)
        partial.chmod(mode)
        partial.replace(path)
