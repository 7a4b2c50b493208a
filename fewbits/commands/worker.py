"""`fewbits worker`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time

from fewbits.commands.operator import add_data_dir, open_stack, whole_number
from fewbits.terminal import say, warn


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_dir(parser)
    parser.add_argument(
        "--workers",
        type=whole_number(1, 256),
        default=1,
        metavar="N",
        help="jobs to run at a time (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    with contextlib.suppress(KeyboardInterrupt):
        stack = open_stack(args)
        from workers.worker import Worker

        if stack.settings.has_embedded_broker:
            warn("With no FEWBITS_BROKER_URL, this worker finds jobs by looking once a second.")
        with Worker(stack, args.workers):
            say("The fewbits worker is ready.")
            sys.stdout.flush()
            while True:
                time.sleep(
                    0.2
                )  # in short naps: a signal sent to another thread waits for one to end
    return 0
