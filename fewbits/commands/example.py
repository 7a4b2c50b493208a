"""`fewbits example`."""

from __future__ import annotations

import argparse
import filecmp
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fewbits.terminal import say, warn
from quant.api.errors import FewbitsError, InputError
from quant.process.spawn import environment

WRITE = (
    "import pathlib, sys; from quant.importers.example import write_example; "
    "write_example(pathlib.Path(sys.argv[1]))"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if it does not exist")


def run(args: argparse.Namespace) -> int:
    folder: Path = args.folder
    if folder.exists() and not folder.is_dir():
        raise InputError("bad_output", f"{folder} is a file. Give the name of a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    warn("Making a small model with TensorFlow, which takes a few seconds.")
    with tempfile.TemporaryDirectory(prefix="fewbits-") as scratch:
        # In a process of its own, since TensorFlow logs from C++ past any Python setting.
        command = [sys.executable, "-P", "-c", WRITE, scratch]
        done = subprocess.run(command, capture_output=True, env=environment())
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise FewbitsError("internal_error", f"The example could not be made: {cause}")
        targets = {made: folder / made.name for made in sorted(Path(scratch).iterdir())}
        for made, target in targets.items():
            if target.exists() and not filecmp.cmp(made, target, shallow=False):
                raise InputError("bad_output", f"{target} exists already. Give another folder.")
        for made, target in targets.items():
            shutil.copyfile(made, target)
    model, data = (shlex.quote(str(folder / name)) for name in ("model.tflite", "data.npz"))
    say(f"Wrote {', '.join(target.name for target in targets.values())} in {folder}. Try:")
    say(f"  fewbits quantize {model} --data {data} -o model_int8.tflite")
    return 0
