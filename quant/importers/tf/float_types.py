"""Makes every real tensor float32, the type that LiteRT's kernels compute in."""

from __future__ import annotations

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import types_pb2

from quant.importers.tf.graphs import Program

_OTHER_FLOATS = {
    number
    for name, number in types_pb2.DataType.items()
    if name.startswith(("DT_HALF", "DT_BFLOAT16", "DT_DOUBLE", "DT_FLOAT8"))
}


def use_float32(program: Program) -> set[str]:
    """Returns the names of the types that were there. Narrower constants keep their values."""
    found: set[int] = set()

    def replaced(dtype: int) -> int:
        found.add(dtype)
        return types_pb2.DT_FLOAT if dtype in _OTHER_FLOATS else dtype

    for node in program.all_nodes():
        for value in node.attr.values():
            match value.WhichOneof("value"):
                case "type":
                    value.type = replaced(value.type)
                case "list" if value.list.type:
                    value.list.type[:] = [replaced(dtype) for dtype in value.list.type]
                case "tensor" if value.tensor.dtype in _OTHER_FLOATS:
                    values = tf.make_ndarray(value.tensor).astype(np.float32)
                    value.tensor.CopyFrom(tf.make_tensor_proto(values))
    for function in program.functions.values():
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = replaced(argument.type)
            argument.ClearField("experimental_full_type")
    return {tf.as_dtype(dtype).name for dtype in found & _OTHER_FLOATS}
