"""Exports a module on an example from its data, and checks the ONNX file against the module."""

from __future__ import annotations

import ast
import contextlib
import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

from fewbits.pytorch import grids
from fewbits.pytorch.examples import Example, candidates
from fewbits.pytorch.inference import Flat, for_inference
from quant.api.errors import InputError

# The error that an export may have, as a share of the outputs' norm. Sums in another order stay
# near 1e-6. With trained grids they tip roundings, which grow to the grids' own noise.
FLOAT_TOLERANCE, GRID_TOLERANCE = 0.01, 0.3
_BRANCHES = "its Python code branches on the values of a tensor. Use torch.where or torch.cond."
_WAY_OUT = "If torch.onnx.export takes it with other options, give that .onnx file."


def export(
    model: Any,
    folder: Path,
    data: Path | None,
    in_batches: bool,
    shapes: Mapping[str, Sequence[int]],
) -> Path:
    """Write the model into a new folder. Returns the file, or the folder if it took several."""
    folder.mkdir()
    path = folder / f"{type(model).__name__}.onnx"
    with _quietly(), torch.no_grad(), torch.random.fork_rng([]):
        is_program = isinstance(model, torch.export.ExportedProgram)
        module = for_inference(model.module() if is_program else model)
        if is_program and not shapes:
            names, (args, kwargs) = model.graph_signature.user_inputs, model.example_inputs
            given = zip(names, [*args, *kwargs.values()], strict=False)
            shapes = {name: value.shape for name, value in given if torch.is_tensor(value)}
        flat, examples, expected = _first_to_run(
            module, candidates(module, data, in_batches, shapes)
        )
        try:
            _write(flat, examples, list(expected), path)
        except Exception as error:
            cause = _BRANCHES if "data-dependent" in _cause(error) else _cause(error)
            message = f"PyTorch cannot export the module: {cause} {_WAY_OUT}"
            raise InputError("bad_model", message) from error
    _check(path, examples, expected)
    return path if len(list(folder.iterdir())) == 1 else folder


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter prints its steps and graphs, and warns of its own deprecations."""
    sink, level = io.StringIO(), logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(level)


def _tensors(examples: list[Example]) -> tuple[Any, ...]:
    return tuple(torch.from_numpy(example.values.copy()) for example in examples)


def _first_to_run(
    module: Any, readings: Iterable[list[Example]]
) -> tuple[Flat, list[Example], dict[str, Any]]:
    failures: dict[str, Exception] = {}
    for examples in readings:
        shown = ", ".join(
            f"{e.argument.name}: {e.values.dtype}{list(e.values.shape)}" for e in examples
        )
        if shown in failures:
            continue
        flat = Flat(module, [e.argument.name if e.argument.by_keyword else None for e in examples])
        try:
            outputs = flat.named_outputs(*_tensors(examples))
        except InputError:
            raise
        except Exception as error:
            failures[shown] = error
            continue
        if not outputs:
            raise InputError("bad_model", "The module returns no tensor. Wrap it in one that does.")
        return flat, examples, outputs
    shown, first = next(iter(failures.items()))
    raise InputError(
        "model_does_not_run",
        f"The module fails on {shown}: {_cause(first)} Check that the data is this model's, or "
        "give the arguments' shapes as input_shapes.",
    ) from first


def _write(flat: Flat, examples: list[Example], outputs: list[str], path: Path) -> None:
    inputs = [example.argument.name for example in examples]
    names = {
        "input_names": inputs,
        "output_names": [f"{n}_out" if n in inputs else n for n in outputs],
    }
    if _needs_torchscript(flat.model):
        torch.onnx.export(flat.model, _tensors(examples), path, dynamo=False, **names)
        return
    program = torch.onnx.export(
        flat,
        _tensors(examples),
        dynamo=True,
        opset_version=grids.OPSET,
        custom_translation_table=grids.translations(),
        **names,
    )
    _name_after_modules(program.model)
    program.save(path)


def _needs_torchscript(module: Any) -> bool:
    """Only the older exporter reads scripts, and the packed weights that `convert` leaves."""
    is_converted = any(".quantized." in type(part).__module__ for part in module.modules())
    return is_converted or isinstance(module, torch.jit.ScriptModule)


def _name_after_modules(model: Any) -> None:
    """`features.3.conv/conv2d_7`, for the report and for overrides."""
    for node in model.graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        if scope := "".join(scopes[-2:-1]).partition(".")[2]:
            for value in node.outputs:
                if value.name and not value.is_graph_output():
                    value.name = f"{scope}/{value.name}"
    # The metadata quotes the caller's source code, which has no place in an upload.
    NameFixPass()(ClearMetadataAndDocStringPass()(model).model)


def _check(path: Path, examples: list[Example], expected: dict[str, Any]) -> None:
    """From here on the file is the reference, so a fault in the export would go unseen."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    values = {example.argument.name: example.values for example in examples}
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        results = session.run(None, {port.name: values[port.name] for port in session.get_inputs()})
    except Exception as error:  # onnxruntime's errors have no base class of their own
        message = f"The module's ONNX export does not run: {_cause(error)} {_WAY_OUT}"
        raise InputError("bad_model", message) from error
    tolerance = GRID_TOLERANCE if _has_grids(path) else FLOAT_TOLERANCE
    for (name, tensor), found in zip(expected.items(), results, strict=False):
        wanted, found = (np.nan_to_num(np.float64(v), posinf=0, neginf=0) for v in (tensor, found))
        limit = tolerance * np.linalg.norm(wanted) + 1e-6
        if wanted.shape != found.shape or np.linalg.norm(wanted - found) > limit:
            raise InputError(
                "bad_model",
                f"The ONNX export computes another {name!r} than the module does. Remove what is "
                "random or keeps state between calls, such as dropout that ignores `eval`.",
            )


def _has_grids(path: Path) -> bool:
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    return any(node.op_type == "QuantizeLinear" for node in graph.node)


def _cause(error: BaseException) -> str:
    """The exporter wraps the real error in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    first_line = str(error).strip().partition("\n")[0][:300].rstrip(".")
    return f"{first_line or type(error).__name__}."
