"""Translates between ONNX's tensors and types and the graph's."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from quant.ir.graph import Tensor
from quant.ir.grid import Array
from quant.ir.weights import Weight

# Floats of 16 and 64 bits are computed as float32.
_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE, TensorProto.FLOAT)
_CODES = {name.lower(): code for name, code in TensorProto.DataType.items()}
_CODES["float32"] = TensorProto.FLOAT
SMALL_INTEGERS = ("int8", "uint8", "int16", "uint16")
STORED_TYPES = ("float32", "int32", "int64", "bool", *SMALL_INTEGERS)
PACKED_TYPES = ("int4", "uint4", "int2", "uint2")  # only as the codes of a grid


def type_name(code: int) -> str:
    return "float32" if code in _FLOATS else str(TensorProto.DataType.Name(code)).lower()


def type_proto(value: Tensor | list[Tensor]) -> onnx.TypeProto:
    if isinstance(value, list):
        item = type_proto(value[0] if value else Tensor("", ()))
        item.tensor_type.ClearField("shape")
        return onnx.helper.make_sequence_type_proto(item)
    return onnx.helper.make_tensor_type_proto(_CODES[value.dtype], value.shape)


def known_shape(type: onnx.TypeProto) -> tuple[int, ...] | None:
    sides = type.tensor_type.shape.dim
    if type.tensor_type.HasField("shape") and all(side.HasField("dim_value") for side in sides):
        return tuple(side.dim_value for side in sides)
    return None


def constant(name: str, values: Any) -> Tensor:
    data: Array = np.asarray(values)
    dtype = type_name(onnx.helper.np_dtype_to_tensor_dtype(data.dtype))
    if data.dtype == np.float64:  # a mask's lowest double must not become an infinity
        limit = np.finfo(np.float32).max
        data = np.where(np.isfinite(data), np.clip(data, -limit, limit), data)
    if dtype == "float32":
        data = data.astype(np.float32, copy=False)
    return Tensor(name, data.shape, dtype, Weight(data))
