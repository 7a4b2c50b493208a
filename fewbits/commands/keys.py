"""`fewbits keys`. It works on the database, so a running service sees a change at once."""

from __future__ import annotations

import argparse
from datetime import UTC, datetime

from fewbits.commands.operator import add_data_dir
from fewbits.terminal import columns, say, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    create = actions.add_parser("create", help="print a new key; from then on, calls need one")
    create.add_argument("--project", default="default", help="whose key (default: %(default)s)")
    create.add_argument("--name", default="", help="a note of what the key is for")
    actions.add_parser("list", help="show the keys' ids, projects and names")
    revoke = actions.add_parser("revoke", help="stop a key from working")
    revoke.add_argument("id", metavar="ID", help="the key's id, from `fewbits keys list`")
    for action in actions.choices.values():
        add_data_dir(action)


def run(args: argparse.Namespace) -> int:
    from service import keys
    from service.settings import load_settings
    from service.stack import open_database

    database = open_database(load_settings(data_dir=args.data_dir))
    if args.action == "create":
        with database.write() as session:
            key_id, key = keys.create_key(session, args.project, args.name)
        # A mistyped --data-dir makes a new store, and leaves the real one without a key.
        where = f"for the project {args.project}, in {database.engine.url.database}"
        warn(f"Created {key_id} {where}. The key is shown only now:")
        say(key)
    elif args.action == "revoke":
        with database.write() as session:
            keys.revoke_key(session, args.id)
        say(f"Revoked {args.id}.")
    else:
        with database.read() as session:
            rows = [
                (key.id, key.project_id, key.name, _day(key.created_at), _day(key.revoked_at))
                for key in keys.list_keys(session)
            ]
        say(*columns([("ID", "PROJECT", "NAME", "CREATED", "REVOKED"), *rows]))
    return 0


def _day(seconds: float | None) -> str:
    return "" if seconds is None else datetime.fromtimestamp(seconds, UTC).date().isoformat()
