"""Tells a model's format from its content. Importing this loads neither NumPy nor TensorFlow."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Literal

from quant.api.errors import InputError
from quant.importers.checkpoints import refuse_checkpoint_file, refuse_checkpoint_members
from quant.system import archives

Format = Literal["tflite", "litertlm", "keras", "h5", "saved_model", "graph_def", "onnx"]

FORMATS = (
    "a .onnx, .tflite, .litertlm, .keras or .h5 file, a SavedModel or a .onnx with its external "
    "data (a folder, or a zip or tar archive of it), or a frozen GraphDef (.pb)"
)
# The file that marks a folder or an archive as a model.
MARKERS: dict[str, Format] = {"saved_model.pb": "saved_model", "model.weights.h5": "keras"}

_HEAD_BYTES = 4096
_GLANCE_BYTES = 1 << 20  # of a tar, which has room for 2,000 names in that
_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_FIRST_BYTES: dict[bytes, Format] = {
    rb"....TFL3": "tflite",
    rb"LITERTLM": "litertlm",
    rb"\x89HDF\r\n\x1a\n": "h5",
    # A GraphDef opens with a node, and a node with its name and its op.
    rb"\n%b\n%b[\w./>-]+\x12.[A-Za-z_]" % (_LENGTH, _LENGTH): "graph_def",
    # An ONNX model opens with its IR version, and then its producer, its graph or a field between.
    rb"\x08[\x03-\x20][\x12\x1a\x22\x28\x32\x3a]": "onnx",
}
_LOOKALIKES = {
    rb"\x08\x01\x12%b\n" % _LENGTH: "a SavedModel's saved_model.pb, without the rest of its folder",
    rb"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the real file)",
    rb"\x93NUMPY": "a NumPy array, which is data",
    rb"\s*node\s*\{": "a GraphDef as text (write it with as_text=False)",
    rb"(?i)\s*<(!doctype|html)": "a web page",
}


def identify(path: Path, thorough: bool = False) -> Format:
    """Unless `thorough`, a tar archive is judged by its start, and may turn out otherwise."""
    if path.is_dir():
        return find_model(path)[0]
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError as error:
        raise InputError("bad_model", f"Cannot read the model {path}: {error.strerror}.") from None
    if not head:
        raise InputError("bad_model", f"The model file is empty. Give {FORMATS}.")
    for pattern, found in _FIRST_BYTES.items():
        if re.match(pattern, head, re.DOTALL):
            return found
    if kind := archives.kind(path):
        return (
            _marker(archives.zip_members(path))[0] if kind == "zip" else _tar_format(path, thorough)
        )
    refuse_checkpoint_file(head)
    seen = (what for pattern, what in _LOOKALIKES.items() if re.match(pattern, head, re.DOTALL))
    raise InputError("bad_model", f"This file is {next(seen, 'not a model')}. Give {FORMATS}.")


def _tar_format(path: Path, thorough: bool) -> Format:
    """Listing a tar means reading it, so that stops at the first sign of TensorFlow."""
    names = []
    for name in archives.tar_names(path, None if thorough else _GLANCE_BYTES):
        if PurePosixPath(name).name in MARKERS:
            return "saved_model"
        names.append(name)
    if thorough:
        return _marker(names)[0]
    return "onnx" if any(name.endswith(".onnx") for name in names) else "saved_model"


def find_model(folder: Path) -> tuple[Format, Path]:
    """The model at a folder's top or up to two folders down, as in `name/1/saved_model.pb`.

    Gives a .onnx file itself, and the folder of any other.
    """
    files = (
        file.relative_to(folder).as_posix()
        for marker in (*MARKERS, "*.onnx")
        for depth in range(3)
        for file in folder.glob("*/" * depth + marker)
    )
    named = [name for name in files if not archives.is_stray(name)]
    found, inner = _marker(named or (file.name for file in folder.iterdir()))
    return found, folder / inner


def _marker(names: Iterable[str]) -> tuple[Format, PurePosixPath]:
    paths = sorted(map(PurePosixPath, names))
    markers = [path for path in paths if path.name in MARKERS]
    markers = markers or [path for path in paths if path.suffix == ".onnx"]
    if not markers:
        refuse_checkpoint_members(path.name for path in paths)
        raise InputError(
            "bad_model",
            "This folder or archive holds no model: it has no .onnx file, no saved_model.pb and "
            f"no Keras model's weights. Give {FORMATS}.",
        )
    depth = min(len(path.parts) for path in markers)
    nearest = [path for path in markers if len(path.parts) == depth]
    first, *others = (path.parent if path.name in MARKERS else path for path in nearest)
    if others:
        raise InputError(
            "bad_model",
            f"This folder or archive holds several models ({first} and {others[0]}). "
            "Give one of them.",
        )
    return MARKERS.get(nearest[0].name, "onnx"), first
