"""Reads a .tflite file's narrow floats and sparse constants as plain float32 arrays."""

from __future__ import annotations

import numpy as np

from quant.backends.litert.sparsity import dense_values
from quant.importers.trained.stored import drop_float_conversions
from quant.ir.graph import Model
from quant.ir.weights import Weight
from quant.ops.roles import has_role

_NARROW_FLOATS = ("float16", "bfloat16", "float8")


def expand_constants(model: Model) -> None:
    for tensor in model.tensors():
        if tensor.sparsity:
            tensor.weight, tensor.sparsity = Weight(dense_values(tensor)), None
    for subgraph in model.subgraphs:
        unpacking = [op for op in subgraph.ops if op.kind == "DENSIFY" and op.input(0).is_constant]
        for op in unpacking:
            op.output.weight = op.input(0).weight
            op.output.grid = op.output.grid or op.input(0).grid
        subgraph.ops = [
            op for op in subgraph.ops if not (op.kind == "DENSIFY" and op.output.is_constant)
        ]

    # A custom op may want its operands as they are.
    kept = {
        t
        for op in model.ops()
        if has_role(op, "reads bits") and not has_role(op, "cast")
        for t in (*op.operands, *op.outputs)
    }
    narrow = [t for t in model.tensors() if t.dtype.startswith(_NARROW_FLOATS) and t not in kept]
    for tensor in narrow:
        tensor.dtype = "float32"
        if tensor.weight is not None:
            tensor.weight = tensor.weight.widened("float32", lambda half: half.astype(np.float32))
    for subgraph in model.subgraphs if narrow else ():
        drop_float_conversions(subgraph)
