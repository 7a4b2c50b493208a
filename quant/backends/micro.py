"""What TFLite Micro runs and gets right, with its reference kernels and with CMSIS-NN."""

from __future__ import annotations

from quant.backends import cmsis_nn
from quant.backends.backend import Backend, constant, gives, max_rank, one_grid, rows
from quant.ir.graph import Op
from quant.ops.control import DETECTOR
from quant.ops.slicing import MAX_JOINED


def _few_operands(op: Op) -> str | None:
    return f"it joins {MAX_JOINED} tensors at most" if len(op.inputs) > MAX_JOINED else None


def _one_scale(op: Op) -> str | None:
    grid = op.input(0).grid
    return "it reads only the first of its scales" if grid and grid.per_axis else None


def _unit_result(op: Op) -> str | None:
    """LiteRT's int8 kernel is a table for any grid. Micro's assumes the usual one."""
    grid = op.output.grid
    other = grid and grid.dtype == "int8" and (abs(grid.step * 128 - 1) > 1e-3 or grid.zero)
    return "its result needs scale 1/128 and zero point 0" if other else None


def _sized_results(op: Op) -> str | None:
    return None if op.output.shape else "its results need shapes, or it writes past their ends"


def _wide_bias(op: Op) -> str | None:
    bias = op.optional_input(3 if op.kind == "TRANSPOSE_CONV" else 2)
    narrow = op.output.dtype == "int16" and bias is not None and bias.dtype == "int32"
    return "it reads an int32 bias as int64" if narrow else None


_REAL = "float32 int8 int16"
_FILTERS = {"float32": "float32", "int8": "int8* int4*", "int16": "int8*"}

_KERNELS = {
    **rows("CONV_2D", _REAL, **_FILTERS),
    **rows("DEPTHWISE_CONV_2D", _REAL, _wide_bias, **_FILTERS),
    **rows("TRANSPOSE_CONV", _REAL, _wide_bias, **_FILTERS | {"int8": "int8*"}),
    **rows("FULLY_CONNECTED", _REAL, **_FILTERS | {"int8": "int8* int4"}),
    **rows("BATCH_MATMUL", _REAL, max_rank(5), float32="float32", int8="int8", int16="int16"),
    **rows("EMBEDDING_LOOKUP", "float32 int8", float32="float32 int8", int8="int8"),
    **rows("UNIDIRECTIONAL_SEQUENCE_LSTM", _REAL),
    **rows("SVDF", "float32 int8"),
    # Arithmetic
    **rows("ADD SUB MUL", f"{_REAL} int32"),
    **rows("MAXIMUM MINIMUM", f"{_REAL} int32 int64"),
    **rows("ABS RSQRT SQUARED_DIFFERENCE LEAKY_RELU LOGISTIC SOFTMAX RELU", _REAL),
    **rows("TANH", _REAL, _unit_result),
    **rows("RELU6", _REAL, one_grid),
    **rows("AVERAGE_POOL_2D MAX_POOL_2D", _REAL),
    **rows("MEAN SUM", _REAL, constant(1)),
    **rows("REDUCE_MAX REDUCE_MIN ARG_MAX ARG_MIN", "float32 int8", constant(1)),
    **rows("ADD_N CUMSUM DIV ELU HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX PRELU", "float32 int8"),
    **rows("CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD LOG NEG ROUND SIN SQRT SQUARE", "float32"),
    **rows("L2_POOL_2D", "float32"),
    **rows(DETECTOR, "float32", _sized_results),
    **rows("EQUAL NOT_EQUAL", "float32 int8 int32 int64 bool"),
    **rows("LESS LESS_EQUAL GREATER GREATER_EQUAL", "float32 int8 int32 int64"),
    **rows("LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ALL", "bool"),
    # Conversions
    **rows(
        "QUANTIZE",
        f"{_REAL} uint8 int32",
        gives(float32="int8 int16", int16="int8 int16 int32", uint8="int8", int32="int8 int16"),
    ),
    **rows("DEQUANTIZE", "int8 uint8 int16", _one_scale),
    **rows("CAST", f"{_REAL} int32 uint32 bool"),
    # Movement
    **rows("RESHAPE SQUEEZE SHAPE BROADCAST_ARGS", ""),
    **rows("REVERSE_V2", "", constant(1)),
    **rows("BROADCAST_TO", "", constant(1), max_rank(5)),
    **rows("EXPAND_DIMS RESIZE_NEAREST_NEIGHBOR", _REAL, constant(1)),
    **rows("TRANSPOSE", _REAL, constant(1), max_rank(5)),
    **rows("PAD PADV2", f"{_REAL} int32", constant(1), max_rank(5)),
    **rows("MIRROR_PAD RESIZE_BILINEAR", "float32 int8", constant(1)),
    **rows("SLICE", f"{_REAL} int32 bool", constant(2), max_rank(5)),
    **rows("STRIDED_SLICE", f"{_REAL} int32 bool", constant(1, 2, 3), max_rank(4)),
    **rows("CONCATENATION", f"{_REAL} int32 int64 bool", _few_operands, max_rank(6)),
    **rows("PACK", f"{_REAL} int32 int64"),
    **rows("SPLIT SPLIT_V UNPACK DYNAMIC_UPDATE_SLICE", f"{_REAL} int32"),
    **rows("SELECT_V2", _REAL),
    **rows("FILL", "float32 int8 int32", constant(0)),
    **rows("ZEROS_LIKE", "float32 int8 int32 int64"),
    **rows("GATHER GATHER_ND SPACE_TO_DEPTH DEPTH_TO_SPACE", "float32 int8"),
    **rows("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND", "float32 int8"),
    # Control and state
    **rows("IF WHILE CALL_ONCE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE", ""),
}

REFERENCE_KERNELS = Backend(name="tflite-micro", kernels=_KERNELS, looks_up_codes=True)
MICRO = REFERENCE_KERNELS.limited(cmsis_nn.LIMITS)

# The methods of MicroMutableOpResolver that are not named after their op in the usual way.
_METHODS = {
    "BATCH_MATMUL": "AddBatchMatMul",
    "CUMSUM": "AddCumSum",
    "PADV2": "AddPadV2",
    DETECTOR: "AddDetectionPostprocess",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "AddUnidirectionalSequenceLSTM",
    "ethos-u": "AddEthosU",
}


def resolver_method(label: str) -> str | None:
    usual = "Add" + label.title().replace("_", "") if label in _KERNELS else None
    return _METHODS.get(label, usual)
