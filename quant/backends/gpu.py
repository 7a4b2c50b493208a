"""What LiteRT's GPU delegate takes and gets right. It computes in float, whatever the types.

benchmarks.forms holds the table to the WebGPU delegate. Past several limits it gives wrong
numbers with no error.
"""

from __future__ import annotations

from dataclasses import replace

from quant.backends.backend import Only, constant, max_rank, never, unless
from quant.backends.litert.releases import since
from quant.backends.litert.table import LITERT
from quant.ir.graph import Op
from quant.ir.options import BatchMatMul, Softmax
from quant.ir.window import Window
from quant.ops.convolution import is_grouped

_SLICE = 4  # channels that one texel holds

_OPS = """
CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL EMBEDDING_LOOKUP GATHER
ADD SUB MUL DIV POW MAXIMUM MINIMUM SQUARED_DIFFERENCE SQUARE NEG ABS EXP LOG SQRT RSQRT SIN COS
FLOOR RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 LEAKY_RELU PRELU ELU GELU HARD_SWISH LOGISTIC TANH SOFTMAX
AVERAGE_POOL_2D MAX_POOL_2D MEAN SUM REDUCE_MAX REDUCE_MIN CUMSUM ARG_MAX
EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL LOGICAL_AND SELECT_V2 CAST
RESHAPE TRANSPOSE PAD PADV2 MIRROR_PAD TILE SLICE STRIDED_SLICE REVERSE_V2 SPLIT SPLIT_V UNPACK PACK
CONCATENATION RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR DEPTH_TO_SPACE SPACE_TO_DEPTH
QUANTIZE DEQUANTIZE
"""


def _whole_slices(op: Op) -> bool:
    channels, _, _, depth = op.input(1).shape
    groups = op.input(0).shape[3] // depth
    return not is_grouped(op) or depth % _SLICE == channels // groups % _SLICE == 0


def _even_padding(op: Op) -> bool:
    window = Window.of(op, op.output.shape)
    return max(window.strides) <= 2 or not window.is_padded


def _plain_product(op: Op) -> bool:
    left, right = op.operands
    if left.is_constant or (right.is_constant and op.options_as(BatchMatMul).adj_y):
        return False
    return left.shape[:-2] == right.shape[:-2]


def _one_rank(op: Op) -> bool:
    return all(t.is_constant or len(t.shape) == len(op.output.shape) for t in op.operands)


def _no_constant_row(op: Op) -> bool:
    return not any(tensor.is_constant and tensor.size > 1 for tensor in op.operands)


def _fixed_shapes(op: Op) -> bool:
    return not any(tensor.open_shape for tensor in (*op.operands, *op.outputs))


def _forwards(op: Op) -> bool:
    return op.input(3).is_constant and op.input(3).values.min() > 0


_LIMITS = (
    (_OPS, max_rank(4)),
    (_OPS, unless(_fixed_shapes, "its tensors need fixed shapes")),
    (_OPS, Only(never("it takes no int16"), compute="int16")),
    (_OPS, Only(never("it takes no 2-bit weights"), weights="int2")),
    (_OPS, Only(never("it takes no scale per block"), scales="block")),
    ("CONV_2D DEPTHWISE_CONV_2D DEQUANTIZE", Only(never("it takes no int4"), weights="int4")),
    (
        "DEQUANTIZE",
        Only(lambda op: "it converts no weights" if op.input(0).is_constant else None, "int8"),
    ),
    ("CONV_2D", unless(_whole_slices, f"its groups need a multiple of {_SLICE} channels")),
    ("TRANSPOSE_CONV", unless(_even_padding, "with padding its stride can be 2 at most")),
    ("BATCH_MATMUL", unless(_plain_product, "it does not broadcast or transpose a constant")),
    ("EMBEDDING_LOOKUP", Only(never("its table needs a scale for each row"), scales="tensor")),
    ("QUANTIZE", unless(lambda op: op.output.dtype != "int16", "it gives no int16")),
    ("TRANSPOSE_CONV", unless(lambda op: op.activation == "NONE", "it does not clamp")),
    ("FULLY_CONNECTED", constant(1, 2)),  # it drops the bias of computed weights
    (
        "ADD SUB MUL MAXIMUM MINIMUM SQUARED_DIFFERENCE",
        Only(unless(_one_rank, "its computed operands need as many axes as its result"), "int8"),
    ),
    (
        "ADD SUB MUL",
        Only(unless(_no_constant_row, "in int32 its constant can only be a number"), "int32"),
    ),
    ("SIN COS", Only(never("it takes only float"), compute="int8")),
    ("SOFTMAX", unless(lambda op: op.options_as(Softmax).beta == 1, "its beta must be 1")),
    ("STRIDED_SLICE", unless(_forwards, "it strides only forwards")),
    ("MEAN SUM REDUCE_MAX REDUCE_MIN PAD PADV2 MIRROR_PAD TILE TRANSPOSE SLICE", constant(1)),
)

# The delegate of earlier releases takes FULLY_CONNECTED up to version 9 (model_builder.cc).
FORMS = (
    since("litert-2.1", "FULLY_CONNECTED", weights="int4"),
    since("litert-2.1", "FULLY_CONNECTED", compute="dynamic", scales="channel"),
)

GPU = replace(
    LITERT,
    name="litert-gpu",
    kernels={label: LITERT.kernels[label] for label in _OPS.split()},
    unlisted=None,
    is_device=True,
    schemes=("w8a8", "w4a8", "dynamic", "float16", "float32"),
    looks_up_codes=False,
    needs_int16=lambda op: False,
).limited(_LIMITS)
