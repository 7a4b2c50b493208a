"""The way from a TensorFlow format to a Source. Importing this loads all that it needs."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from pathlib import Path

import tensorflow as tf
from google.protobuf.message import DecodeError

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.importers.assembly import Part, assemble
from quant.importers.formats import Format, find_model
from quant.importers.signatures import check_signature
from quant.importers.tf import variables
from quant.importers.tf.converter import MAX_GRAPH_BYTES, convert
from quant.importers.tf.ends import cut, size_inputs
from quant.importers.tf.float_types import use_float32
from quant.importers.tf.frozen import read_frozen_graph
from quant.importers.tf.graphs import Program
from quant.importers.tf.guard import refuse_outside_ops
from quant.importers.tf.inlining import inline
from quant.importers.tf.keras_files import read_h5, read_keras_folder
from quant.importers.tf.marking import Marks, mark
from quant.importers.tf.saved_model import read_saved_model
from quant.ir.graph import Source
from quant.ir.inputs import DEFAULT_SIGNATURE
from quant.system import archives

_KERAS_ALIAS = "serve"  # `model.export` saves its function under this key too
# What Keras, h5py, protobuf and TensorFlow raise for a damaged file.
_DAMAGE = (
    *(DecodeError, tf.errors.OpError, OSError, ValueError, TypeError, LookupError),
    *(AttributeError, RuntimeError, ImportError, AssertionError, StopIteration),
)


def import_model(path: Path, format: Format, recipe: Recipe) -> Source:
    try:
        with tempfile.TemporaryDirectory() as scratch:
            format, programs = _read(path, format, Path(scratch), recipe)
        for program in programs:
            program.prune()
            inline(program)
            cut(program, recipe)
            program.effects = variables.updates(program)
            program.prune(keep_order=True)  # of the variables' reads and writes
            refuse_outside_ops(program.all_nodes())
        state = set().union(*map(variables.assigned_variables, programs))
        # Signatures that are one function get one subgraph.
        alike: defaultdict[bytes, list[Program]] = defaultdict(list)
        for program in programs:
            alike[program.digest() if len(programs) > 1 else b""].append(program)
        parts = [_convert(same, state, recipe) for same in alike.values()]
    except _DAMAGE as error:
        cause = " ".join(str(error).split())[-400:].rstrip(".") or type(error).__name__
        raise InputError(
            "bad_model",
            f"The model cannot be loaded: {cause}. If the file is whole, export the model as a "
            "SavedModel or a float .tflite with the TensorFlow that trained it.",
        ) from error
    return assemble(parts, format, recipe)


def _read(
    path: Path, format: Format, scratch: Path, recipe: Recipe
) -> tuple[Format, list[Program]]:
    if format in ("keras", "saved_model"):
        if path.is_file():
            archives.unpack(path, scratch / "unpacked")
            path = scratch / "unpacked"
        format, path = find_model(path)
    if format == "saved_model":
        return format, read_saved_model(path, recipe)
    check_signature(recipe, [DEFAULT_SIGNATURE])
    if format == "graph_def":
        return format, [read_frozen_graph(path, recipe)]
    return format, [(read_h5 if format == "h5" else read_keras_folder)(path, scratch, recipe)]


def _convert(alike: list[Program], state: set[str], recipe: Recipe) -> Part:
    program, keys = alike[0], [each.key for each in alike]
    if DEFAULT_SIGNATURE in keys:  # as TensorFlow's converter does, so that callers need no key
        keys = [key for key in keys if key != _KERAS_ALIAS]
    names = list(program.inputs), list(program.outputs)
    size_inputs(program, recipe)
    tensors = variables.expose_state(program, state)
    # The keys start with a character that no signature's name can start with.
    program.inputs |= {f"^{name}": before for name, (before, _) in tensors.items()}
    program.outputs |= {f"^{name}": after for name, (_, after) in tensors.items()}
    program.prune()
    variables.refuse_other_updates(program)
    _check_size(program)
    variables.freeze(program)
    program.prune()
    findings = [_float32_finding(name) for name in sorted(use_float32(program))]
    marks = Marks()
    mark(program, marks)
    model = convert(program, marks.grids)
    initial = {name: program.values[name] for name in tensors}
    return Part(
        keys,
        model,
        *names,
        program.labels,
        initial,
        marks.grids,
        marks.weights,
        program.findings + findings,
    )


def _check_size(program: Program) -> None:
    size = sum(value.nbytes for name, value in program.values.items() if name in program.nodes)
    if size > MAX_GRAPH_BYTES:
        raise InputError(
            "too_large",
            f"The model has {size:,} bytes of weights; the limit for TensorFlow's formats is "
            f"{MAX_GRAPH_BYTES:,}. Convert it to a float .tflite, which has no limit.",
        )


def _float32_finding(dtype: str) -> Finding:
    return Finding(
        code="read_as_float32",
        severity="info",
        message=f"The model's {dtype} tensors were read as float32, which LiteRT computes in.",
        remedy="None is needed. Feed float32 where the source took that type.",
    )
