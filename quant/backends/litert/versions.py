"""Operator versions, which make a runtime that is too old refuse a file (op_version.cc)."""

from __future__ import annotations

from quant.ir.graph import Op
from quant.ops.registry import definition
from quant.ops.roles import filter_of, has_role


def operator_version(op: Op) -> int:
    """The version for an op as it will be written; `op.version` is what its float form needed."""
    if has_role(op, "conversion"):
        return _conversion_version(op)
    kernel, filter = definition(op).integer, filter_of(op)
    types = [tensor.dtype for tensor in op.operands if tensor.grid]
    if kernel is None or not types:
        return op.version
    source = op.input(filter.source).dtype if filter else types[0]
    version = {"int8": kernel.int8_version, "int16": kernel.int16_version}.get(source) or 1
    return max(op.version, version, *(later for later, used in kernel.features(op) if used))


def _conversion_version(op: Op) -> int:
    source = op.input(0)
    if op.kind == "QUANTIZE":
        return 2 if "int16" in (source.dtype, op.output.dtype) else 1
    version = {"int8": 2, "int16": 3, "float16": 3, "int4": 6, "int2": 7}.get(source.dtype, 1)
    return max(version, 5 if source.grid and source.grid.per_axis else 1)
