"""What the operator's commands share."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from fewbits.terminal import say, warn
from quant.api.errors import FewbitsError

if TYPE_CHECKING:
    from service.backups import Contents
    from service.stack import Stack


def add_data_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data-dir",
        metavar="DIR",
        help="where the service keeps its files (default: FEWBITS_DATA_DIR, or a folder of yours)",
    )


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return int(text)

    return number


def open_stack(args: argparse.Namespace) -> Stack:
    """Start a long-running command: its logs, its connections, and SIGTERM as Ctrl-C."""
    if os.name != "posix":  # before the imports, which would fail with no word why
        message = "The service needs Linux or macOS. On Windows, install fewbits under WSL."
        raise FewbitsError("unsupported_platform", message)
    from service.logs import configure_logs
    from service.settings import load_settings
    from service.stack import Stack

    # A shell's background job starts with SIGINT ignored, so that one is set as well.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    settings = load_settings(data_dir=args.data_dir)
    configure_logs(settings.log_level)
    return Stack(settings)


def tell_contents(done: str, contents: Contents) -> None:
    say(f"{done}. Jobs: {contents.jobs:,}. Uploads: {contents.uploads:,}.")
    if contents.lost:
        cause = (
            "The service had lost or damaged the files of these uploads, so the backup lacks them"
        )
        warn(
            f"{cause}. Check FEWBITS_UPLOADS_URL, or delete and upload them again:", *contents.lost
        )
