"""The files that a command writes for a result: the model, its reports and its C array."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits.files import check_outputs, write
from fewbits.terminal import say
from quant.api.errors import InputError

if TYPE_CHECKING:
    from quant.api.report import Report

NOT_OK = 3


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("outputs")
    group.add_argument(
        "-o", "--output", required=True, type=Path, metavar="OUT.tflite", help="the file to write"
    )
    group.add_argument(
        "--report",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="write the report: one self-contained page for FILE.html, else JSON; may be repeated",
    )
    group.add_argument(
        "--c-array", type=Path, metavar="OUT.cc", help="write the model as C++ too, with OUT.h"
    )


def check(args: argparse.Namespace, inputs: Iterable[object] = ()) -> None:
    if args.c_array and args.c_array.suffix not in (".cc", ".cpp", ".cxx"):
        raise InputError("bad_output", f"The C array is C++: end {args.c_array} in .cc or .cpp.")
    check_outputs(_paths(args), inputs)


def finish(args: argparse.Namespace, report: Report, title: str) -> int:
    """With the model in place, write the rest, print the summary and give the exit status."""
    from fewbits.summaries import print_comparison

    for path in args.report:
        write(path, _render(report, title, path.suffix.lower()))
    if args.c_array:
        from quant.backends.c_array import write_files

        write_files(args.output, args.c_array)
    print_comparison(report)
    say("", f"Wrote {', '.join(map(str, _paths(args)))}")
    return 0 if report.verdict == "ok" else NOT_OK


def _paths(args: argparse.Namespace) -> list[Path]:
    sources = [args.c_array, args.c_array.with_suffix(".h")] if args.c_array else []
    return [args.output, *args.report, *sources]


def _render(report: Report, title: str, suffix: str) -> bytes:
    if suffix in (".html", ".htm"):
        from service.dashboard import render_report

        return render_report(report, title).encode()
    import msgspec

    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"
