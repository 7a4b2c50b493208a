"""Replaces each op that a device would not run by ops that it would, where there are any."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from flatbuffers import flexbuffers

from quant.backends.backend import Backend
from quant.backends.ethos import with_padding_absorbed
from quant.backends.litert.table import LITERT
from quant.ir.edit import expand, replace_uses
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
from quant.passes.legalize.context import Context
from quant.passes.reshapes import merge_reshapes

_MAX_DEPTH = 3  # a replacement's ops may need replacing in turn


def fit_device(subgraph: Subgraph, context: Context) -> None:
    """An op that runs only in another type is left to the plan, which converts around it."""

    def rule(op: Op) -> list[Op] | None:
        dtype = context.precision(op).dtype
        choices: list[tuple[str, ...]] = [(dtype,), (dtype, "int8", "float32")]
        if dtype == "float32":
            choices = choices[:1]
        elif op.kind == "DIV":  # its integer form is coarse, so that is only for lack of float
            choices = choices[1:]
        for types in choices:
            if (ops := _spelled(op, context, types, _MAX_DEPTH)) is not None:
                return None if ops == [op] else ops
        return None

    def runs(op: Op) -> bool:
        return context.backend.runs(op, context.precision(op).dtype)

    expand(subgraph, rule)
    expand(subgraph, partial(_with_channel_scales, context=context))
    producers = subgraph.producers()
    apart = {
        op.input(0)
        for op in subgraph.ops
        if runs(op) and not runs(with_padding_absorbed(op, producers))
    }
    expand(
        subgraph, lambda op: context.spell(as_padded_rows, op) if apart & {*op.outputs} else None
    )
    merge_reshapes(subgraph)


def _runs(op: Op, target: Backend, dtype: str) -> bool:
    real = real_operands(op) or real_results(op)
    if dtype == "float32" or not real or op.callees:
        return target.runs(op, dtype)
    if op.trained_grid or only_clamps(op):  # lowering has its own forms for these
        return True
    return LITERT.runs(op, dtype) and target.runs(op, dtype)  # every file is measured on LiteRT


def _spelled(op: Op, context: Context, types: tuple[str, ...], depth: int) -> list[Op] | None:
    as_it_is = [op] if any(_runs(op, context.backend, dtype) for dtype in types) else None
    if as_it_is and not context.backend.is_slow(op):
        return as_it_is
    if not depth or any(t.open_shape or not t.size for t in (*op.operands, *op.outputs)):
        return as_it_is
    for rule in definition(op).fallbacks:
        spellings = [
            _spelled(new, context, types, depth - 1) for new in context.spell(rule, op) or ()
        ]
        if spellings and all(spellings):
            return [new for ops in spellings for new in ops or ()]
    return as_it_is


def _with_channel_scales(op: Op, context: Context) -> list[Op] | None:
    """A dense layer as a convolution, where only that takes a scale per channel."""
    precision, backend = context.precision(op), context.backend
    if filter_layout(op) != "dense" or not constant_filter(op) or op.output.open_shape:
        return None
    trained = op.input(1).trained
    bits = trained.node.num_bits if trained else precision.weight_bits
    wanted = trained.scale.size > 1 if trained else context.recipe.weights.per_axis
    if not wanted or precision.weights != "integer":
        return None
    # Bits that neither kernel packs are stored as int8.
    for storage in ("int4", "int8")[bits > 4 :]:
        if backend.per_axis(op, precision.compute, storage):
            return None
        ops = context.spell(as_pointwise_convolution, op) or []
        if any(filter_of(new) and backend.per_axis(new, precision.compute, storage) for new in ops):
            return ops
    return None


def size_detections(subgraph: Subgraph) -> None:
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
