"""Rewrites the quantization that a .tflite file holds as float ops with trained grids."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.importers.trained.matching import recover_grid
from quant.importers.trained.nodes import fake_quant_grid, stored_grid
from quant.ir.edit import prune
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array, Grid, TrainedGrid, TrainedWeights
from quant.ir.options import FakeQuant, Weighted
from quant.ir.weights import Weight
from quant.ops.chain import identity
from quant.ops.fake_quant import snap
from quant.ops.roles import filter_of, has_role, weight_axis


def adopt_stored_grids(model: Model) -> list[TrainedGrid]:
    """Returns the grids. A model whose ops are all integer, or have to be, is left as it is."""
    computing = [op for op in model.ops() if not has_role(op, "conversion")]
    integer = [op for op in computing if any(map(_is_coded, (*op.operands, *op.outputs)))]
    has_floats = any(t.is_float for op in computing if not op.custom_code for t in op.outputs)
    if integer and (not has_floats or any(has_role(op, "needs codes") for op in integer)):
        return []

    _decode_constants(model)
    for subgraph in model.subgraphs:
        _mark_activations(subgraph)
        _fold_on_constants(subgraph)
    markers = [op.trained_grid for op in model.ops() if op.trained_grid]
    if markers:
        _recover_filter_grids(model)
    weights = [tensor.trained.node for tensor in model.tensors() if tensor.trained]
    return list(dict.fromkeys([*weights, *markers]))


def _is_coded(tensor: Tensor) -> bool:
    return tensor.grid is not None and not tensor.is_constant


def _decode_constants(model: Model) -> None:
    decoded: dict[Weight, Weight] = {}  # holds the codes, so that tensors go on sharing values
    readers = {tensor: op for op in model.ops() for tensor in op.operands}
    for tensor, op in readers.items():
        grid, codes = tensor.grid, tensor.weight
        if grid is None or codes is None or has_role(op, "reads bits"):
            continue
        is_hybrid = op.kind != "DEQUANTIZE" and op.output.is_float
        if is_hybrid and grid.dtype == "uint8" and not grid.zero_point.any():
            # The first hybrid kernels kept signed codes in tensors of this type.
            grid = Grid.full("int8", grid.scale, 0, grid.axis)
            codes = codes.derived("signed", lambda values: values.view(np.int8))
        decoded[codes] = codes.widened(grid.key, grid.decode)
        if grid.num_bits <= 16:
            narrow = replace(grid, low=grid.low + int(codes.values.min() > grid.low))
            node = stored_grid(tensor.name, "DEQUANTIZE", narrow)
            axis = 1 if grid.block else grid.axis
            tensor.trained = TrainedWeights(node, node.scale, axis, grid.block)
        tensor.dtype, tensor.grid, tensor.weight = "float32", None, decoded[codes]
    for op in model.ops():
        if isinstance(op.options, Weighted):
            op.options = replace(op.options, bias_type="float32", asymmetric_inputs=False)


def _mark_activations(subgraph: Subgraph) -> None:
    """Each tensor of codes becomes a float tensor that a marker writes."""
    coded = {tensor: tensor.grid for tensor in subgraph.tensors() if _is_coded(tensor)}
    for tensor in coded:
        tensor.dtype, tensor.grid = "float32", None

    def marker(source: Tensor, result: Tensor) -> Op:
        grid = coded[result]
        assert grid is not None
        return Op.marker(source, result, stored_grid(result.name, "QUANTIZE", grid))

    ops = []
    for index, tensor in enumerate(subgraph.inputs):
        if tensor in coded:
            subgraph.inputs[index] = replace(tensor)
            tensor.name += "/rounded"
            ops.append(marker(subgraph.inputs[index], tensor))
    for op in subgraph.ops:
        if op.kind == "QUANTIZE" and op.output in coded:
            ops.append(marker(op.input(0), op.output))
            continue
        if op.kind == "FAKE_QUANT":
            op.trained_grid, op.options = _builtin_grid(op), None
        results = op.outputs
        op.outputs = [replace(t, name=f"{t.name}/unrounded") if t in coded else t for t in results]
        pairs = zip(op.outputs, results, strict=True)
        ops += [op, *(marker(source, result) for source, result in pairs if result in coded)]
    subgraph.ops = ops
    drop_float_conversions(subgraph)


def _builtin_grid(op: Op) -> TrainedGrid:
    node = op.options_as(FakeQuant)
    return fake_quant_grid(
        op.name,
        "FakeQuantWithMinMaxArgs",
        node.min,
        node.max,
        node.num_bits,
        node.narrow_range,
        None,
    )


def drop_float_conversions(subgraph: Subgraph) -> None:
    """Drop each DEQUANTIZE or CAST from float32 to float32. The ends keep their names."""
    same: dict[Tensor, Tensor] = {}
    ends, ops = {*subgraph.inputs, *subgraph.outputs}, []
    for op in subgraph.ops:
        op.inputs = [tensor and same.get(tensor, tensor) for tensor in op.inputs]
        if op.kind not in ("DEQUANTIZE", "CAST") or not (
            op.input(0).is_float and op.output.is_float
        ):
            ops.append(op)
        elif op.output in ends and (op.input(0) in ends or op.input(0).is_constant):
            ops += identity(op.input(0), op.output)
        else:
            same[op.output] = op.input(0)
            if op.output in ends:
                op.input(0).name = op.name
                ends.add(op.input(0))
    subgraph.ops = ops
    subgraph.outputs = [same.get(tensor, tensor) for tensor in subgraph.outputs]


def _fold_on_constants(subgraph: Subgraph) -> None:
    """Apply markers to constants, and carry their grids through changes of layout."""
    ops, outputs = [], set(subgraph.outputs)
    for op in subgraph.ops:
        is_fixed = op.operands and all(tensor.is_constant for tensor in op.operands)
        if is_fixed and outputs.isdisjoint(op.outputs) and (folded := _folded(op)):
            op.output.weight, op.output.trained = Weight(folded[0]), folded[1]
        else:
            ops.append(op)
    if len(ops) < len(subgraph.ops):
        subgraph.ops = ops
        prune(subgraph)


def _folded(op: Op) -> tuple[Array, TrainedWeights] | None:
    values, trained = op.operands[0].values, op.operands[0].trained
    if node := op.trained_grid:
        return snap(node, values), TrainedWeights(node, node.scale, node.axis or 0)
    if not trained or trained.block:  # blocks lie along a matrix's rows, and cannot move
        return None
    if op.kind == "TRANSPOSE":
        order = [axis % values.ndim for axis in op.input(1).values.tolist()]
        moved = replace(trained, axis=order.index(trained.axis))
        return np.ascontiguousarray(values.transpose(order)), moved
    if has_role(op, "reshape"):
        shape, before = op.output.shape, np.prod(values.shape[: trained.axis])
        for axis, size in enumerate(shape):
            if trained.scale.size == 1 or (size, np.prod(shape[:axis])) == (
                trained.scale.size,
                before,
            ):
                return values.reshape(shape), replace(trained, axis=axis)
    return None


def _recover_filter_grids(model: Model) -> None:
    for op in model.ops():
        filter = filter_of(op)
        tensor = op.optional_input(filter.index) if filter else None
        if filter and tensor and tensor.is_constant and tensor.is_float and not tensor.trained:
            tensor.trained = recover_grid(tensor, weight_axis(op, filter))
