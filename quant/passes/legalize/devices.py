"""Replaces each op that a device would not run by ops that it would, where there are any."""

from __future__ import annotations

from dataclasses import replace

from flatbuffers import flexbuffers

from quant.api.recipe import Recipe
from quant.backends.backend import Backend
from quant.backends.ethos import with_padding_absorbed
from quant.backends.litert.table import LITERT
from quant.ir.edit import expand, prune, replace_uses
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.control import DETECTOR
from quant.ops.matmul import as_pointwise_convolution
from quant.ops.movement import as_padded_rows
from quant.ops.registry import definition
from quant.ops.roles import (
    constant_filter,
    filter_layout,
    filter_of,
    only_clamps,
    real_operands,
    real_results,
)

_MAX_DEPTH = 3  # a replacement's ops may need replacing in turn


def fit_device(subgraph: Subgraph, recipe: Recipe, target: Backend, dtype: str) -> None:
    """An op that runs only in another type is left to the plan, which converts around it."""

    def rule(op: Op) -> list[Op] | None:
        choices: list[tuple[str, ...]] = [(dtype,), (dtype, "int8", "float32")]
        if recipe.scheme_of(op.layer) == "float32":
            choices = [("float32",)]
        elif op.kind == "DIV":  # its integer form is coarse, so that is only for lack of float
            choices = choices[1:]
        for types in choices:
            if (ops := _spelled(op, target, types, _MAX_DEPTH)) is not None:
                return None if ops == [op] else ops
        return None

    _size_detections(subgraph)
    expand(subgraph, rule)
    if dtype == "int8":
        expand(subgraph, lambda op: _with_packed_channels(op, recipe, target))
    producers = subgraph.producers()
    kept_apart = {
        op.input(0)
        for op in subgraph.ops
        if target.runs(op, dtype) and not target.runs(with_padding_absorbed(op, producers), dtype)
    }
    expand(subgraph, lambda op: as_padded_rows(op) if kept_apart & {*op.outputs} else None)
    _merge_reshapes(subgraph)


def _runs(op: Op, target: Backend, dtype: str) -> bool:
    real = real_operands(op) or real_results(op)
    if dtype == "float32" or not real or op.callees:
        return target.runs(op, dtype)
    if op.trained_grid or only_clamps(op):  # lowering has its own forms for these
        return True
    return LITERT.runs(op, dtype) and target.runs(op, dtype)  # every file is measured on LiteRT


def _spelled(op: Op, target: Backend, types: tuple[str, ...], depth: int) -> list[Op] | None:
    if any(_runs(op, target, dtype) for dtype in types):
        return [op]
    if not depth or any(t.open_shape or not t.size for t in (*op.operands, *op.outputs)):
        return None
    for rule in definition(op).fallbacks:
        spellings = [_spelled(new, target, types, depth - 1) for new in rule(op) or ()]
        if spellings and all(spellings):
            return [new for ops in spellings for new in ops or ()]
    return None


def _with_packed_channels(op: Op, recipe: Recipe, target: Backend) -> list[Op] | None:
    """Narrow weights in a form that keeps both their packing and their scale per channel."""
    if filter_layout(op) != "dense" or not constant_filter(op) or op.output.open_shape:
        return None
    if trained := op.input(1).trained:
        wanted = trained.node.num_bits <= 4 and trained.scale.size > 1
    else:
        bits = recipe.weights.num_bits or (4 if recipe.scheme == "w4a8" else 8)
        wanted = bits <= 4 and recipe.weights.per_axis
    ops = as_pointwise_convolution(op) if wanted else None
    gains = any(filter_of(new) and target.per_axis(new, "int8", "int4") for new in ops or ())
    return ops if gains and not target.per_axis(op, "int8", "int4") else None


def _size_detections(subgraph: Subgraph) -> None:
    """Converters leave these shapes out. LiteRT works them out, and Micro overruns its arena."""
    sized: dict[Tensor, Tensor] = {}
    for op in subgraph.ops:
        if op.custom_code == DETECTOR:
            settings = flexbuffers.Loads(op.custom_options)
            count = int(settings["max_detections"] * settings["max_classes_per_detection"])
            shapes = (1, count, 4), (1, count), (1, count), (1,)
            for tensor, shape in zip(op.outputs, shapes, strict=True):
                sized[tensor] = replace(tensor, shape=shape, open_shape=None)
            op.outputs = [sized[tensor] for tensor in op.outputs]
    replace_uses(subgraph, sized)


def _merge_reshapes(subgraph: Subgraph) -> None:
    """On a device each of them is a copy."""
    origins: dict[Tensor, Tensor] = {}
    same: dict[Tensor, Tensor] = {}
    for op in subgraph.ops:
        if op.kind == "RESHAPE" and not op.output.open_shape:
            op.inputs[0] = origins[op.output] = origins.get(op.input(0), op.input(0))
            if op.input(0).shape == op.output.shape and op.output not in subgraph.outputs:
                same[op.output] = op.input(0)
    replace_uses(subgraph, same)
    prune(subgraph)
