"""Replaces each op that a device would not run by ops that it would, where there are any."""

from __future__ import annotations

from dataclasses import replace

from flatbuffers import flexbuffers

from quant.api.recipe import Recipe
from quant.backends import Target
from quant.backends.ethos import with_padding_absorbed
from quant.ir.edit import expand, prune
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.roles import DETECTOR, RULES, constant_filter, real_operands, real_results
from quant.passes import equivalents, formulas, moves, substitute, windows

_MAX_DEPTH = 3  # a replacement's ops may need replacing in turn

_RULES = (
    substitute.as_products,
    equivalents.as_repeated_product,
    equivalents.as_planar_convolution,
    equivalents.as_shifted_logits,
    equivalents.as_transposition,
    formulas.as_bounds,
    formulas.as_gated_gelu,
    formulas.as_scaled_logarithm,
    formulas.as_signed_reciprocal,
    formulas.as_inverse_length,
    formulas.as_scaled_sum,
    formulas.as_batch_of_rows,
    formulas.as_largest_of_last_axis,
    formulas.as_chosen_number,
    formulas.as_masked_difference,
    moves.as_slices,
    moves.as_row_gather,
    moves.as_tiling,
    moves.as_broadcasts,
    moves.as_nested_joins,
    moves.as_swaps,
    moves.as_block_transposition,
    moves.as_broadcast_select,
    windows.as_padded_window,
    windows.as_corrected_sum,
    windows.as_short_strides,
    windows.as_spread_convolution,
    windows.as_interpolating_products,
)


def fit_device(subgraph: Subgraph, recipe: Recipe, target: Target, dtype: str) -> None:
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
    expand(subgraph, lambda op: windows.as_padded_rows(op) if kept_apart & {*op.outputs} else None)
    _merge_reshapes(subgraph)


def _runs(op: Op, target: Target, dtype: str) -> bool:
    real = real_operands(op) or real_results(op)
    if dtype == "float32" or not real or op.called_subgraphs:
        return target.runs(op, dtype)
    rule = RULES.get(op.kind)
    if op.kind == "FAKE_QUANT" or (rule and rule.clamp):  # lowering has its own forms for these
        return True
    return bool(rule and (dtype == "int8" or rule.int16_version) and target.runs(op, dtype))


def _spelled(op: Op, target: Target, types: tuple[str, ...], depth: int) -> list[Op] | None:
    if any(_runs(op, target, dtype) for dtype in types):
        return [op]
    if not depth or any(t.open_shape or not t.size for t in (*op.operands, *op.outputs)):
        return None
    for rule in _RULES:
        spellings = [_spelled(new, target, types, depth - 1) for new in rule(op) or ()]
        if spellings and all(spellings):
            return [new for ops in spellings for new in ops or ()]
    return None


def _with_packed_channels(op: Op, recipe: Recipe, target: Target) -> list[Op] | None:
    """Narrow weights in a form that keeps both their packing and their scale per channel."""
    if op.kind != "FULLY_CONNECTED" or not constant_filter(op) or op.output.open_shape:
        return None
    if trained := op.input(1).trained:
        wanted = trained.node.num_bits <= 4 and trained.scale.size > 1
    else:
        bits = recipe.weights.num_bits or (4 if recipe.scheme == "w4a8" else 8)
        wanted = bits <= 4 and recipe.weights.per_axis
    ops = windows.as_pointwise_convolution(op) if wanted else None
    gains = any(new.kind == "CONV_2D" and target.per_axis(new, "int8", "int4") for new in ops or ())
    return ops if gains and not target.per_axis(op, "int8", "int4") else None


def _size_detections(subgraph: Subgraph) -> None:
    """Converters leave these shapes out. LiteRT works them out, and Micro overruns its arena."""
    sized: dict[Tensor | None, Tensor] = {}
    for op in subgraph.ops:
        op.inputs = [sized.get(tensor, tensor) for tensor in op.inputs]
        if op.custom_code == DETECTOR:
            settings = flexbuffers.Loads(op.custom_options)
            count = int(settings["max_detections"] * settings["max_classes_per_detection"])
            shapes = (1, count, 4), (1, count), (1, count), (1,)
            for tensor, shape in zip(op.outputs, shapes, strict=True):
                sized[tensor] = replace(tensor, shape=shape, open_shape=None)
            op.outputs = [sized[tensor] for tensor in op.outputs]
    subgraph.outputs = [sized.get(tensor, tensor) for tensor in subgraph.outputs]


def _merge_reshapes(subgraph: Subgraph) -> None:
    """On a device each of them is a copy."""
    origins: dict[Tensor, Tensor] = {}
    same: dict[Tensor | None, Tensor] = {}
    for op in subgraph.ops:
        op.inputs = [same.get(tensor, tensor) for tensor in op.inputs]
        if op.kind == "RESHAPE" and not op.output.open_shape:
            op.inputs[0] = origins[op.output] = origins.get(op.input(0), op.input(0))
            if op.input(0).shape == op.output.shape and op.output not in subgraph.outputs:
                same[op.output] = op.input(0)
    prune(subgraph)
