"""The `fewbits` command. Only the module of the chosen command is imported."""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

import fewbits
from fewbits.namesakes import hide_namesakes
from fewbits.terminal import warn

COMMANDS = {
    "quantize": "make a checked integer .tflite from a model",
    "inspect": "show what is in a model, and whether a target would take it",
    "compare": "run any tool's quantized file beside its source",
    "example": "write a small model and data to try",
    "jobs": "list, show, cancel or download the jobs of a service",
    "serve": "start the API, the dashboard and a worker",
    "worker": "start a worker for a service that runs elsewhere",
    "keys": "create, list or revoke API keys",
    "setup": "make the passwords, tables and first key of a deployment",
    "backup": "copy a service's jobs, results, keys and uploads to a folder, while it runs",
    "restore": "fill a new service from a backup",
}
EXIT_STATUS = (
    "Exit status: 0 done, 2 bad input, 3 a file was written but its verdict is not ok, "
    "1 anything else."
)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line. The result's `execute` is the command's function."""
    parser = argparse.ArgumentParser(
        prog="fewbits", description=fewbits.__doc__, epilog=EXIT_STATUS
    )
    parser.add_argument("--version", action="version", version=f"fewbits {fewbits.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        command = commands.add_parser(name, help=summary, description=description)
        if name in arguments[:1]:
            module = importlib.import_module(f"fewbits.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(execute=module.run)
    return parser.parse_args(arguments or ["--help"])


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status."""
    hide_namesakes()
    from quant.api.errors import FewbitsError, InputError

    args = parse(sys.argv[1:] if arguments is None else arguments)
    try:
        status: int = args.execute(args)
        sys.stdout.flush()
        return status
    except FewbitsError as error:
        warn(f"fewbits: {error}")
        if sys.flags.dev_mode:  # The notes hold the traceback of the engine's process.
            warn(*"\n".join(getattr(error, "__notes__", ())).splitlines())
        return 2 if isinstance(error, InputError) else 1
    except BrokenPipeError:
        # The reader has gone, as after `| head`. Python flushes once more when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        warn(f"fewbits: {subject}{error.strerror or error}")
        return 1
    except KeyboardInterrupt:
        warn("fewbits: interrupted.")
        return 128 + signal.SIGINT
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        warn(f"fewbits: a fault of its own ({error!r}). PYTHONDEVMODE=1 shows where.")
        return 1
