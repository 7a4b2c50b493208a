"""Checks on the user's paths before any work starts, and whole-or-nothing writes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TypeAlias

from quant.api.errors import InputError
from quant.system.outputs import replacing

PathLike: TypeAlias = str | os.PathLike[str]

RESULT_SUFFIXES = (".tflite", ".litertlm", ".html", ".cc", ".h")


def existing(path: PathLike, role: str) -> Path:
    """The path of an input that is there and can be read."""
    path = Path(path)
    if not path.exists():
        raise InputError("not_found", f"The {role} {path} does not exist. Check the path.")
    if not (path.is_file() or path.is_dir()):
        raise InputError("not_a_file", f"The {role} {path} is a pipe or device. Save it to a file.")
    if not os.access(path, os.R_OK):
        raise InputError("unreadable", f"The {role} {path} cannot be read. Check its permissions.")
    return path


def check_outputs(outputs: Iterable[PathLike], inputs: Iterable[object] = ()) -> None:
    """Refuse an output that cannot be written, or would replace an input or another output."""
    sources = [Path(path) for path in inputs if isinstance(path, str | os.PathLike)]
    earlier: set[Path] = set()
    for output in map(Path, outputs):
        if problem := next(_problems(output, sources, earlier), None):
            raise InputError("bad_output", f"Cannot write {output}: {problem}.")
        earlier.add(output.resolve())


def _problems(output: Path, sources: list[Path], earlier: set[Path]) -> Iterator[str]:
    folder = output.resolve().parent
    if output.is_dir():
        yield "it is a folder. Give the name of a file"
    if not folder.is_dir():
        yield f"the folder {folder} does not exist. Make it first"
    if output.resolve() in earlier:
        yield "two outputs have this name. Give each its own"
    if output.exists():
        if not output.is_file():
            yield "it is a pipe or device. Give the name of a file"
        for source in filter(Path.exists, sources):
            if output.samefile(source):
                yield "it is also an input. Choose another name"
            # An earlier result in an input folder may be replaced; the folder's own files may not.
            if folder.is_relative_to(source.resolve()) and output.suffix not in RESULT_SUFFIXES:
                yield f"it is part of the input {source}. Choose another name"
    if not os.access(folder, os.W_OK):
        yield f"the folder {folder} is not writable. Choose another"


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    try:
        with replacing(path) as staged, staged.open("xb") as file:
            yield file
    except OSError as error:
        error.filename = error.filename or os.fspath(path)  # a failed write names no file
        raise


def write(files: Mapping[PathLike, Iterable[bytes]]) -> None:
    """Write each file's chunks. If one cannot be written, none is replaced."""
    with ExitStack() as stack:
        for path, chunks in files.items():
            file = stack.enter_context(writing(path))
            file.writelines(chunks)
            file.flush()
