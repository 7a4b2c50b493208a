"""Tensors' types, which go by the schema's names in lower case."""

from __future__ import annotations

from typing import Any

import numpy as np

PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
OPAQUE_TYPES = ("string", "resource", "variant")


def numpy_type(dtype: str) -> np.dtype[Any]:
    """The NumPy type that holds a tensor type's values in the graph."""
    if dtype.startswith(("bfloat", "float8")):
        import ml_dtypes

        kind: type[np.generic] = getattr(ml_dtypes, dtype)
        return np.dtype(kind)
    if dtype in OPAQUE_TYPES:
        return np.dtype(np.uint8)
    return np.dtype(np.int8 if dtype in PACKED_BITS else dtype)
