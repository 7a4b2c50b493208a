"""`fewbits serve`."""

from __future__ import annotations

import argparse
import contextlib
import sys

from fewbits.commands.operator import add_data_dir, open_stack, whole_number
from fewbits.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="any but loopback needs a key (default: %(default)s)"
    )
    parser.add_argument(
        "--port",
        type=whole_number(0, 65535),
        default=8000,
        help="0 picks a free one (default: %(default)s)",
    )
    add_data_dir(parser)
    parser.add_argument(
        "--workers",
        type=whole_number(0, 256),
        default=1,
        metavar="N",
        help="jobs to run at a time; 0 leaves them to `fewbits worker` (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    # uvicorn raises the signal again once it has shut down.
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as running:
        stack = open_stack(args)
        from service.api.server import Server, listen
        from workers.worker import Worker

        listener = running.enter_context(listen(stack, args.host, args.port))
        if args.workers:
            running.enter_context(Worker(stack, args.workers))
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

        def announce() -> None:
            say(f"fewbits is serving at {url} with its data in {stack.settings.data_dir}")
            sys.stdout.flush()

        Server(stack, announce, args.workers).run([listener])
    return 0
