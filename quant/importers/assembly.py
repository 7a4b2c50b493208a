"""Joins a source's converted signatures into one model, with its state and its trained grids."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from quant.api.recipe import Recipe
from quant.api.report import Finding
from quant.importers.trained.matching import attach_weight_grids
from quant.ir.edit import renumbered
from quant.ir.graph import Model, Op, Signature, Source, Subgraph, Tensor
from quant.ir.grid import Array, TrainedGrid
from quant.ir.moved_grids import MovedGrids
from quant.ir.options import VarHandle
from quant.ir.weights import Weight


@dataclass
class Part:
    """Equal signatures as a model. After its named ends come an input and an output per `state`."""

    keys: list[str]
    model: Model
    input_names: list[str]
    output_names: list[str]
    labels: dict[str, str]  # a tensor's name, where that is not the signature's name for it
    state: dict[str, Array]  # initial values
    grids: list[TrainedGrid]
    weights: dict[TrainedGrid, Array]
    findings: list[Finding]


def assemble(parts: list[Part], format: str, recipe: Recipe) -> Source:
    """`tflite_bytes` is left at 0 for the caller, who writes the model."""
    source = Source(Model([part.model.subgraphs[0] for part in parts]), format, 0)
    model, moves = source.model, MovedGrids(recipe.strict_grids)
    for index, part in enumerate(parts):
        _attach_grids(part, moves)
        places = {old: len(model.subgraphs) + old - 1 for old in range(len(part.model.subgraphs))}
        main, *called = (renumbered(subgraph, places) for subgraph in part.model.subgraphs)
        model.subgraphs[index] = main
        model.subgraphs += called
        main.name = part.keys[0]
        _use_variables(main, part)
        inputs = _name(main.inputs, part.input_names, part.labels)
        taken = {tensor.name for tensor in main.inputs}
        labels = {name: label for name, label in part.labels.items() if label not in taken}
        outputs = _name(main.outputs, part.output_names, labels, skip=main.inputs)
        model.signatures += [Signature(key, index, inputs, outputs) for key in part.keys]
        source.trained_grids += part.grids
        source.findings += [found for found in part.findings if found not in source.findings]
    _initialize_variables(model, parts)
    if len(parts) > 1:
        _share_constants(model)
    source.findings += moves.findings.values()
    return source


def _attach_grids(part: Part, moves: MovedGrids) -> None:
    for grid in part.grids:
        if not grid.scale.size:
            moves.add(grid, grid.name, "its range changes from run to run")
    for grid in attach_weight_grids(part.model, part.weights):
        # A vector is a bias or the like, and is stored far more finely than it was trained.
        if part.weights[grid].ndim > 1:
            moves.add(grid, grid.name, "its values are mixed with others before an op reads them")


def _name(
    tensors: list[Tensor],
    names: list[str],
    labels: dict[str, str],
    skip: list[Tensor] | None = None,
) -> dict[str, int]:
    for tensor, name in zip(tensors, names, strict=True):
        if tensor not in (skip or ()):
            tensor.name = labels.get(name, name)
    return {name: position for position, name in enumerate(names)}


def _handle(name: str) -> Op:
    return Op("VAR_HANDLE", [], [Tensor(name, (), "resource")], VarHandle(shared_name=name))


def _use_variables(main: Subgraph, part: Part) -> None:
    inputs, outputs = len(part.input_names), len(part.output_names)
    reads, writes = [], []
    for name, before, after in zip(
        part.state, main.inputs[inputs:], main.outputs[outputs:], strict=True
    ):
        handle = _handle(name)
        reads += [handle, Op("READ_VARIABLE", [handle.output], [before])]
        writes += [Op("ASSIGN_VARIABLE", [handle.output, after], [])] if after is not before else []
    main.ops = [*reads, *main.ops, *writes]
    del main.inputs[inputs:], main.outputs[outputs:]


def _initialize_variables(model: Model, parts: list[Part]) -> None:
    ops = []
    for name, values in {name: v for part in parts for name, v in part.state.items()}.items():
        dtype = values.dtype.name if values.dtype.kind in "iub" else "float32"
        handle, initial = _handle(name), Tensor.constant(f"{name}/initial", values, dtype)
        ops += [handle, Op("ASSIGN_VARIABLE", [handle.output, initial], [])]
    if ops:
        for subgraph in model.subgraphs[: len(parts)]:
            subgraph.ops.insert(0, Op("CALL_ONCE", [], [], callees=(len(model.subgraphs),)))
        model.subgraphs.append(Subgraph([], [], ops, "initialize"))


def _share_constants(model: Model) -> None:
    """Signatures are converted one by one, so each has come with its own copy of the weights."""
    weights: dict[tuple[object, ...], Weight] = {}
    for tensor in model.tensors():
        if tensor.weight is not None:
            digest = hashlib.sha256(np.ascontiguousarray(tensor.values).data).digest()
            tensor.weight = weights.setdefault((digest, tensor.dtype, tensor.shape), tensor.weight)
