"""The files that a command writes for a result: the model, its reports and its C array."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from fewbits.files import PathLike, check_outputs, write
from fewbits.terminal import say
from quant.api.errors import InputError

if TYPE_CHECKING:
    from quant.api.report import Report
    from service.schemas import Job

NOT_OK = 3
STANDARD_OUTPUT = "-"
CHUNK_BYTES = 1 << 20


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument_group("outputs").add_argument
    flag("-o", "--output", required=True, metavar="OUT.tflite", help="the file to write")
    flag(
        "--report",
        action="append",
        default=[],
        metavar="FILE",
        help="write the report: one self-contained page for FILE.html, else JSON; may be repeated",
    )
    flag(
        "--json",
        action="append_const",
        dest="report",
        const=STANDARD_OUTPUT,
        help="print the report as JSON, and the summary to standard error; so does --report -",
    )
    flag(
        "--pictures",
        action="store_true",
        help="put the samples that changed most in the report, which then shows your data",
    )
    flag("--c-array", type=Path, metavar="OUT.cc", help="write the model as C++ too, with OUT.h")


def check(args: argparse.Namespace, inputs: Iterable[object] = ()) -> None:
    if args.output == STANDARD_OUTPUT:
        raise InputError("bad_output", "The model cannot go to standard output. Name a file.")
    if args.c_array and args.c_array.suffix not in (".cc", ".cpp", ".cxx"):
        raise InputError("bad_output", f"The C array is C++: end {args.c_array} in .cc or .cpp.")
    check_outputs(_paths(args), inputs)


def check_c_array(format: str | None) -> None:
    if format == "litertlm":
        remedy = "Leave out --c-array, or give the .tflite model alone."
        raise InputError("bad_output", f"A .litertlm bundle has no C array. {remedy}")


def finish(args: argparse.Namespace, report: Report, title: str, job: Job | None) -> int:
    """With the model in place, write the rest, print the summary and give the exit status."""
    from fewbits.summaries import print_json, summary

    files: dict[PathLike, Iterable[bytes]] = {
        path: [
            _page(report, title, args.output, job)
            if _is_page(path)
            else f"{report.to_json()}\n".encode()
        ]
        for path in _reports(args)
    }
    if args.c_array:
        from quant.backends.c_array import header, source

        name = args.c_array.name
        files[args.c_array] = source(_chunks(args.output), name)
        files[args.c_array.with_suffix(".h")] = [header(_chunks(args.output), name)]
    write(files)
    lines = [*summary(report).lines(), "", f"Wrote {', '.join(map(str, _paths(args)))}"]
    if STANDARD_OUTPUT not in args.report:
        say(*lines)
    else:
        print_json(report)
        say(*[] if args.quiet else lines, file=sys.stderr)
    return 0 if report.verdict == "ok" else NOT_OK


def _reports(args: argparse.Namespace) -> list[Path]:
    return [Path(path) for path in args.report if path != STANDARD_OUTPUT]


def _paths(args: argparse.Namespace) -> list[Path]:
    sources = [args.c_array, args.c_array.with_suffix(".h")] if args.c_array else []
    return [Path(args.output), *_reports(args), *sources]


def _chunks(path: PathLike) -> Iterator[bytes]:
    with Path(path).open("rb") as file:
        yield from iter(lambda: file.read(CHUNK_BYTES), b"")


def _is_page(path: Path) -> bool:
    return path.suffix.lower() in (".html", ".htm")


def _page(report: Report, title: str, model: PathLike, job: Job | None) -> bytes:
    from quant.system.cache import sha256_of
    from service.dashboard import Origin, render_report

    made_at = job.finished_at if job and job.finished_at else datetime.now(UTC)
    origin = Origin(made_at=made_at, sha256=sha256_of(Path(model)), job_id=job.id if job else None)
    return render_report(report, title, origin).encode()
