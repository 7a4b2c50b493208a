"""Names for the numbers in the TFLite schema."""

from __future__ import annotations

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as generated


def _numbers(enum: Any) -> dict[str, int]:
    return {name: value for name, value in vars(enum).items() if not name.startswith("_")}


OP_CODES = _numbers(generated.BuiltinOperator)
TYPE_CODES = {name.lower(): code for name, code in _numbers(generated.TensorType).items()}
OPTION_CODES = _numbers(generated.BuiltinOptions)
OPTION_2_CODES = _numbers(generated.BuiltinOptions2)
PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
OPAQUE_TYPES = ("string", "resource", "variant")

SAME, VALID = 0, 1
NO_ACTIVATION, RELU, RELU_N1_TO_1, RELU6 = 0, 1, 2, 3
ACTIVATION_RANGES = {
    NO_ACTIVATION: (-np.inf, np.inf),
    RELU: (0.0, np.inf),
    RELU_N1_TO_1: (-1.0, 1.0),
    RELU6: (0.0, 6.0),
}


def options(table: str, **fields: Any) -> Any:
    """An op's options, such as `options("Conv2D", strideW=1, strideH=1)`."""
    return getattr(generated, f"{table}OptionsT")(**fields)


def default_options(kind: str) -> Any:
    """A file may leave an op's options out. These are the ops whose options the passes read."""
    tables = {"CONV_2D": "Conv2D", "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "SOFTMAX": "Softmax"}
    tables |= {"AVERAGE_POOL_2D": "Pool2D", "CONCATENATION": "Concatenation", "UNPACK": "Unpack"}
    return options(tables[kind]) if kind in tables else None


def numpy_type(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds a tensor type's values in the graph."""
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes

        kind: type[np.generic] = getattr(ml_dtypes, dtype)
        return np.dtype(kind)
    if dtype in OPAQUE_TYPES:
        return np.dtype(np.uint8)
    return np.dtype(np.int8 if dtype in PACKED_BITS else dtype)
