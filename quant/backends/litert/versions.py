"""Operator versions, which make a runtime that is too old refuse a file (op_version.cc)."""

from __future__ import annotations

from quant.ir.graph import Op
from quant.ops.roles import RULES, fused_activation


def operator_version(op: Op) -> int:
    """The version for an op as it will be written; `op.version` is what its float form needed."""
    if op.kind in ("QUANTIZE", "DEQUANTIZE"):
        return _conversion_version(op)
    rule = RULES.get(op.kind)
    types = [tensor.dtype for tensor in op.operands if tensor.grid]
    if rule is None or not types:
        return op.version
    source = op.input(rule.filter.source).dtype if rule.filter else types[0]
    version = {"int8": rule.int8_version, "int16": rule.int16_version}.get(source) or 1
    return max(op.version, version, *(v for v, applies in _features(op, source) if applies))


def _conversion_version(op: Op) -> int:
    source = op.input(0)
    if op.kind == "QUANTIZE":
        return 2 if "int16" in (source.dtype, op.output.dtype) else 1
    version = {"int8": 2, "int16": 3, "float16": 3, "int4": 6, "int2": 7}.get(source.dtype, 1)
    return max(version, 5 if source.grid and source.grid.per_axis else 1)


def _features(op: Op, source: str) -> list[tuple[int, bool]]:
    weights = op.optional_input(1)
    width = weights.dtype if weights else None
    per_axis = bool(weights and weights.grid and weights.grid.per_axis)
    hybrid = source == "float32"
    bias_type = bool(getattr(op.options, "quantizedBiasType", 0))
    match op.kind:
        case "CONV_2D":
            grouped = op.input(0).shape[3] != op.input(1).shape[3]
            hybrid_version = 5 if per_axis else 2
            return [(hybrid_version, hybrid), (6, grouped), (7, width == "int4"), (8, bias_type)]
        case "DEPTHWISE_CONV_2D":
            return [(6, hybrid), (7, width == "int4")]
        case "FULLY_CONNECTED":
            return [
                (5, getattr(op.options, "keepNumDims", False)),
                (6, len(op.inputs) == 2),
                (12 if per_axis else 9, hybrid),
                (13 if source == "int16" else 10, width == "int4"),
                (11, bias_type),
                (14, width == "int2"),
            ]
        case "TRANSPOSE_CONV":
            return [(3, op.optional_input(3) is not None), (4, bool(fused_activation(op)))]
        case "BATCH_MATMUL":
            return [(4, hybrid)]
        case "EMBEDDING_LOOKUP":
            return [(3, True), (4, per_axis or width == "int4"), (5, width == "int2")]
        case "MUL":
            a, b, out = (t.grid.step if t.grid else 1.0 for t in (*op.operands, op.output))
            return [(3, a * b >= out)]
    return []
