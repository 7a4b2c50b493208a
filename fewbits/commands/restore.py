"""`fewbits restore`."""

from __future__ import annotations

import argparse
from pathlib import Path

from fewbits.commands.operator import add_data_dir, tell_contents


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", type=Path, help="from `fewbits backup`")
    add_data_dir(parser)


def run(args: argparse.Namespace) -> int:
    from service.backups import restore
    from service.settings import load_settings

    tell_contents("Restored", restore(load_settings(data_dir=args.data_dir), args.folder))
    return 0
