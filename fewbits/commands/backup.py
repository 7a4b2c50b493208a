"""`fewbits backup`."""

from __future__ import annotations

import argparse
from pathlib import Path

from fewbits.commands.operator import add_data_dir, tell_contents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="a new or empty folder")
    add_data_dir(parser)


def run(args: argparse.Namespace) -> int:
    from service.backups import back_up
    from service.settings import load_settings

    contents = back_up(load_settings(data_dir=args.data_dir), args.folder)
    tell_contents(f"Backed up to {args.folder}", contents)
    return 1 if contents.lost else 0
