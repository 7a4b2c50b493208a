"""Float graphs of one op each, on both sides of every limit in the targets' tables."""

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ir.grid import Grid
from quant.ir.options import (
    Arithmetic,
    BatchMatMul,
    Blocks,
    Concatenation,
    Conv2D,
    Cumsum,
    DepthwiseConv2D,
    FullyConnected,
    Fused,
    Gather,
    Gelu,
    IndexType,
    LeakyRelu,
    MirrorPad,
    Pack,
    Pool2D,
    Reducer,
    Resize,
    Softmax,
    Split,
    Squeeze,
    StridedSlice,
    Unpack,
)
from quant.ir.weights import Weight
from quant.ops.roles import constant_filter, integer_kernel, scale_rule
from testkit.builder import Builder

IMAGE = (1, 6, 6, 4)
QUANTIZED = ("int8", "uint8", "int16")
CASES = {}


def case(name, build, *arguments, **keywords):
    CASES[name] = lambda net: build(net, *arguments, **keywords)


def build(*names):
    """A model with the cases side by side. Their inputs' names tell `samples` what to draw."""
    net, outputs = Builder(), []
    for name in names:
        outputs += np.ravel(CASES[name](net)).tolist()
        net.ops[-1].output.name = name
    return net.model(*outputs)


def samples(model, count=8):
    random = np.random.default_rng(0)

    def draw(tensor):
        shape = (count, *tensor.shape)
        if not tensor.is_float and not tensor.grid:
            return random.integers(0, 2, shape).astype(tensor.dtype)
        positive = tensor.name.startswith("positive")
        values = random.uniform(0.5, 4, shape) if positive else random.normal(0, 2, shape)
        return values.astype(np.float32)

    return {tensor.name: draw(tensor) for tensor in model.subgraphs[0].inputs}


def retyped(model, dtype):
    """The same ops on another type, with grids as plain as any tool might write them."""

    def store(tensor, dtype, grid):
        tensor.dtype, tensor.grid = dtype, grid
        if tensor.is_constant:
            tensor.weight = Weight(
                grid.encode(tensor.values) if grid else tensor.values.astype(dtype)
            )

    step = 2.0**-12 if dtype == "int16" else 2.0**-5
    grid = Grid.full(dtype, step, 128 * (dtype == "uint8")) if dtype in QUANTIZED else None
    for op in model.ops():
        if grid and (filter := constant_filter(op)) and op.kind != "EMBEDDING_LOOKUP":
            width = "uint8" if dtype == "uint8" else "int8"
            store(op.input(1), width, Grid.full(width, 2.0**-5, grid.zero))
            if bias := op.optional_input(filter.bias):
                width = "int64" if dtype == "int16" else "int32"
                store(bias, width, Grid.full(width, step * 2.0**-5))
    for tensor in model.tensors():
        if tensor.is_float:
            store(tensor, dtype, grid)
    for op in model.ops():
        if grid and scale_rule(op) == "fixed":
            fixed = integer_kernel(op).output_grid("int16" if dtype == "int16" else "int8")
            op.output.grid = Grid.full(dtype, fixed.step, fixed.zero + grid.zero)
        if op.kind in ("ADD", "SUB"):
            op.options = Arithmetic(pot_scale_int16=False)
    return model


def live(net, shape=IMAGE, role="x", dtype="float32"):
    return net.input(shape, f"{role}{len(net.inputs)}", dtype)


def simple(net, kind, shape=IMAGE, constants=(), result=None, opts=None, role="x", dtype="float32"):
    return net.op(kind, [live(net, shape, role), *constants], result, opts, dtype)


def binary(net, kind, left=IMAGE, right=IMAGE, types=("float32", "float32")):
    opts = Arithmetic() if kind in ("ADD", "SUB", "MUL", "DIV") else None
    role = "positive" if kind in ("DIV", "POW") else "x"
    inputs = [live(net, shape, role, types[0]) for shape in (left, right)]
    return net.op(kind, inputs, np.broadcast_shapes(left, right), opts, types[1])


def window(net, kind, size, stride, padding, dilation=1, side=12, groups=1, batch=1, multiplier=1):
    reach = (size - 1) * dilation + 1 if padding == "VALID" else 1
    shape = (batch, *[(side - reach) // stride + 1] * 2, 4 * multiplier)
    common = {"padding": padding, "stride_h": stride, "stride_w": stride}
    x = live(net, (batch, side, side, 4))
    if "POOL" in kind:
        opts = Pool2D(filter_height=size, filter_width=size, **common)
        return net.op(kind, [x], shape, opts)
    common |= {"dilation_h": dilation, "dilation_w": dilation}
    if kind == "CONV_2D":
        weights, opts = net.weights(4, size, size, 4 // groups), Conv2D(**common)
    else:
        weights = net.weights(1, size, size, shape[3])
        opts = DepthwiseConv2D(depth_multiplier=multiplier, **common)
    return net.op(kind, [x, weights, net.weights(shape[3])], shape, opts)


def padded_conv(net):
    x = pad(net, "PAD", [[0, 0], [3, 3], [3, 3], [0, 0]])
    opts = Conv2D(padding="VALID", stride_h=4, stride_w=4)
    return net.op("CONV_2D", [x, net.weights(4, 4, 4, 4), net.weights(4)], (1, 3, 3, 4), opts)


def transposed_conv(net, stride, padding="SAME", size=4, bias=True, activation="NONE", depth=4):
    side = 4 * stride + (size - stride if padding == "VALID" else 0)
    shape = (1, side, side, 3)
    inputs = [list(shape), net.weights(3, size, size, depth), live(net, (1, 4, 4, depth))]
    inputs += [net.weights(3)] * bias
    opts = Conv2D(padding=padding, stride_h=stride, stride_w=stride, activation=activation)
    return net.op("TRANSPOSE_CONV", inputs, shape, opts)


def product(net, left, right, constant=False, adjoint=False):
    second = net.weights(*right) if constant else live(net, right)
    shape = (np.zeros(left) @ (np.zeros(right).mT if adjoint else np.zeros(right))).shape
    opts = BatchMatMul(adj_y=adjoint)
    return net.op("BATCH_MATMUL", [live(net, left), second], shape, opts)


def dense_of_two(net):
    inputs = [live(net, (3, 8)), live(net, (5, 8)), None]
    return net.op("FULLY_CONNECTED", inputs, (3, 5), FullyConnected())


def reduce(net, kind, shape, axes, keep=False):
    result = np.zeros(shape).sum(tuple(axes), keepdims=keep).shape
    return simple(net, kind, shape, [list(axes)], result, Reducer(keep_dims=keep))


def resize(net, kind, size, corners=False, centres=False):
    opts = Resize(align_corners=corners, half_pixel_centers=centres)
    return simple(net, kind, (1, 4, 4, 2), [list(size)], (1, *size, 2), opts)


def strided(net, strides, shape=IMAGE):
    begin = [0 if stride > 0 else size - 1 for stride, size in zip(strides, shape, strict=True)]
    end = [size if stride > 0 else 0 for stride, size in zip(strides, shape, strict=True)]
    result = np.zeros(shape)[tuple(map(slice, begin, end, strides))].shape
    constants = [begin, end, list(strides)]
    return simple(net, "STRIDED_SLICE", shape, constants, result, StridedSlice())


def transpose(net, shape, order):
    return simple(net, "TRANSPOSE", shape, [list(order)], [shape[axis] for axis in order])


def pad(net, kind, amounts, shape=IMAGE):
    result = [size + sum(pair) for size, pair in zip(shape, amounts, strict=True)]
    constants = [amounts, net.constant(-1.0)] if kind == "PADV2" else [amounts]
    opts = MirrorPad() if kind == "MIRROR_PAD" else None
    return simple(net, kind, shape, constants, result, opts)


def join(net, kind, count, shape=(2, 3)):
    x = [live(net, shape) for _ in range(2)]
    inputs = [x[index % 2] for index in range(count)]
    if kind == "PACK":
        return net.op(kind, inputs, (count, *shape), Pack(values_count=count))
    opts = Concatenation() if kind == "CONCATENATION" else None
    return net.op(kind, inputs, (count * shape[0], *shape[1:]) if opts else shape, opts)


def split(net, kind):
    x, axis = live(net, (2, 6)), net.constant(0, "int32")
    inputs, shape, opts = {
        "SPLIT": ([axis, x], (1, 6), Split(num_splits=2)),
        "SPLIT_V": ([x, net.constant([1, 1], "int32"), axis], (1, 6), Split(num_splits=2)),
        "UNPACK": ([x], (6,), Unpack(num=2)),
    }[kind]
    outputs = [Tensor(f"part{len(net.ops)}_{index}", shape) for index in range(2)]
    net.ops.append(Op(kind, inputs, outputs, opts))
    return outputs


def gather(net, axis, ids=None):
    shape = [4, 5, 6]
    x, picked = live(net, shape), ids or live(net, (3,), dtype="int32")
    shape[axis] = 3
    return net.op("GATHER", [x, picked], shape, Gather(axis=axis))


def table(net, kind, ids, result):
    inputs = [net.weights(6, 8), live(net, ids, dtype="int32")]
    return net.op(kind, inputs[:: -1 if kind == "EMBEDDING_LOOKUP" else 1], result)


def select(net, kind, dtype="float32"):
    inputs = [live(net, dtype=each) for each in ("bool", dtype, dtype)]
    return net.op(kind, inputs, IMAGE, dtype=dtype)


def index_of(net, kind, shape, axis):
    opts = IndexType()
    return simple(net, kind, shape, [axis], np.zeros(shape).sum(axis).shape, opts, dtype="int32")


def cast(net, source, result):
    return net.op("CAST", [live(net, dtype=source)], dtype=result)


for kind in (
    *("ABS", "EXP", "ELU", "HARD_SWISH", "LOGISTIC", "TANH", "NEG", "SQUARE", "SIN", "FLOOR"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "LOG_SOFTMAX"),
):
    case(kind, simple, kind)
for kind in ("LOG", "SQRT", "RSQRT"):
    case(kind, simple, kind, role="positive")
for kind, opts in {
    "GELU": Gelu(),
    "LEAKY_RELU": LeakyRelu(alpha=0.2),
    "SOFTMAX": Softmax(beta=1.0),
    "L2_NORMALIZATION": Fused(),
}.items():
    case(kind, simple, kind, opts=opts)
case("PRELU", lambda net: simple(net, "PRELU", constants=[net.weights(1, 1, 4)]))
for power in (3, 0.5, 1.5):
    CASES[f"POW {power}"] = lambda net, power=power: simple(
        net, "POW", constants=[net.constant(power)], role="positive"
    )

for kind in ("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE"):
    case(kind, binary, kind)
    case(f"{kind} broadcast", binary, kind, (2, 1, 6, 4), (3, 1, 4))
    case(f"{kind} rank 5", binary, kind, (2, 2, 3, 1, 4), (2, 1, 3, 2, 4))
for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    case(kind, binary, kind, types=("float32", "bool"))
for kind in ("ADD", "SUB", "MUL", "MAXIMUM"):
    case(f"{kind} int32", binary, kind, types=("int32", "int32"))
case("LESS int32", binary, "LESS", types=("int32", "bool"))
case("LOGICAL_AND", binary, "LOGICAL_AND", types=("bool", "bool"))
for types in (("int32", "float32"), ("bool", "float32"), ("bool", "int32"), ("int8", "int32")):
    case("CAST {} {}".format(*types), cast, *types)

for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"):
    case(kind, window, kind, 3, 2, "SAME")
    case(f"{kind} batch", window, kind, 3, 1, "SAME", batch=2)
    case(f"{kind} stride 4 valid", window, kind, 4, 4, "VALID")
    case(f"{kind} stride 4 same", window, kind, 5, 4, "SAME")
    case(f"{kind} stride 4 unpadded", window, kind, 4, 4, "SAME")
    case(f"{kind} 9x9", window, kind, 9, 1, "SAME")
    case(f"{kind} global", window, kind, 12, 12, "VALID")
for kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
    case(f"{kind} dilated", window, kind, 3, 1, "SAME", dilation=3)
case("CONV_2D grouped", window, "CONV_2D", 3, 1, "SAME", groups=2)
case("DEPTHWISE_CONV_2D multiplier", window, "DEPTHWISE_CONV_2D", 3, 1, "SAME", multiplier=2)
for stride in (1, 2, 3):
    case(f"TRANSPOSE_CONV stride {stride}", transposed_conv, stride)
    case(f"TRANSPOSE_CONV stride {stride} valid", transposed_conv, stride, "VALID")
case("FULLY_CONNECTED", lambda net: net.dense(live(net, (1, 16)), 6))
case("FULLY_CONNECTED rank 3", lambda net: net.dense(live(net, (2, 3, 7)), 5))
case("FULLY_CONNECTED live", dense_of_two)
case("BATCH_MATMUL", product, (2, 3, 8), (2, 8, 5))
case("BATCH_MATMUL broadcast", product, (2, 2, 3, 8), (1, 2, 8, 5))
case("BATCH_MATMUL constant", product, (2, 3, 8), (2, 8, 5), constant=True)
case("BATCH_MATMUL adjoint", product, (2, 3, 8), (2, 5, 8), constant=True, adjoint=True)

for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"):
    case(kind, reduce, kind, IMAGE, (1, 2))
    case(f"{kind} depth", reduce, kind, IMAGE, (3,), keep=True)
    case(f"{kind} rows", reduce, kind, (8, 16), (-1,))
    case(f"{kind} columns", reduce, kind, (8, 16), (0,))
    case(f"{kind} batch", reduce, kind, (2, 6, 6, 4), (1, 2), keep=True)
    case(f"{kind} rank 3", reduce, kind, (2, 6, 4), (2,))
    case(f"{kind} apart", reduce, kind, (1, 3, 4, 5), (1, 3))
    case(f"{kind} rank 5", reduce, kind, (1, 3, 4, 2, 5), (1, 2, 4))
case("MEAN keep", reduce, "MEAN", (1, 6, 1, 4), (3,), keep=True)
case("MEAN of batch", reduce, "MEAN", (2, 3, 3, 4), (0,))
case("MEAN 4096", reduce, "MEAN", (1, 4096, 2), (1,))
case("MEAN 4097", reduce, "MEAN", (1, 4097, 2), (1,))
for kind in ("ARG_MAX", "ARG_MIN"):
    case(kind, index_of, kind, (3, 10), 1)
case("ARG_MAX deep", index_of, "ARG_MAX", (1, 200), 1)
case("ARG_MAX columns", index_of, "ARG_MAX", (5, 10), 0)

for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
    for size in ((8, 8), (16, 16), (64, 64), (12, 12), (8, 16), (5, 7), (2, 2)):
        case(f"{kind} {size}", resize, kind, size)
        case(f"{kind} {size} centres", resize, kind, size, centres=True)
    for size in ((7, 7), (8, 8)):
        case(f"{kind} {size} corners", resize, kind, size, corners=True)

case("RESHAPE", simple, "RESHAPE", IMAGE, [[6, 24]], (6, 24))
case("SQUEEZE", simple, "SQUEEZE", IMAGE, [], IMAGE[1:], Squeeze(squeeze_dims=[0]))
case("EXPAND_DIMS", simple, "EXPAND_DIMS", (3, 4), [0], (1, 3, 4))
case("SLICE", simple, "SLICE", IMAGE, [[0, 1, 2, 1], [1, 3, 3, 2]], (1, 3, 3, 2))
case("TILE", simple, "TILE", IMAGE, [[1, 2, 1, 3]], (1, 12, 6, 12))
case("BROADCAST_TO", simple, "BROADCAST_TO", (3, 1), [[2, 3, 4]], (2, 3, 4))
case("CUMSUM", simple, "CUMSUM", (3, 5), [1], opts=Cumsum())
for axis in (1, 3):
    case(f"REVERSE_V2 {axis}", simple, "REVERSE_V2", IMAGE, [[axis]])
for kind, shape in (("SPACE_TO_DEPTH", (1, 3, 3, 16)), ("DEPTH_TO_SPACE", (1, 12, 12, 1))):
    case(kind, simple, kind, IMAGE, [], shape, Blocks(block_size=2))
blocks = [[2, 2], [[0, 0], [0, 0]]]
case("SPACE_TO_BATCH_ND", simple, "SPACE_TO_BATCH_ND", IMAGE, blocks, (4, 3, 3, 4))
case("BATCH_TO_SPACE_ND", simple, "BATCH_TO_SPACE_ND", (4, 3, 3, 4), blocks, IMAGE)
for strides in ((1, 2, 3, 1), (1, 1, 1, 2), (1, -1, 1, 1)):
    case(f"STRIDED_SLICE {strides}", strided, strides)
case("STRIDED_SLICE rank 2", strided, (2, 1), (6, 4))
case("TRANSPOSE", transpose, IMAGE, (0, 3, 1, 2))
case("TRANSPOSE batch", transpose, (2, 3, 4, 5), (3, 1, 0, 2))
case("TRANSPOSE rank 5", transpose, (2, 3, 4, 5, 2), (3, 1, 4, 0, 2))
case("TRANSPOSE rank 6", transpose, (2, 3, 2, 2, 3, 2), (0, 1, 3, 2, 5, 4))
for kind in ("PAD", "PADV2", "MIRROR_PAD"):
    case(kind, pad, kind, [[0, 0], [1, 2], [2, 1], [0, 0]])
    case(f"{kind} all", pad, kind, [[1, 0], [1, 2], [2, 1], [1, 1]], (2, 4, 4, 3))
    case(f"{kind} rank 5", pad, kind, [[0, 0], [1, 1], [1, 1], [1, 1], [0, 0]], (1, 3, 3, 3, 2))
for kind in ("CONCATENATION", "PACK", "ADD_N"):
    case(kind, join, kind, 2)
    case(f"{kind} of 12", join, kind, 12)
for kind in ("SPLIT", "SPLIT_V", "UNPACK"):
    case(kind, split, kind)
for axis in (0, 1):
    case(f"GATHER axis {axis}", gather, axis)
    case(f"GATHER axis {axis} constant", gather, axis, [3, 0, 1])
case("GATHER_ND rows", table, "GATHER_ND", (3, 1), (3, 8))
case("GATHER_ND values", table, "GATHER_ND", (3, 2), (3,))
case("EMBEDDING_LOOKUP", table, "EMBEDDING_LOOKUP", (3,), (3, 8))
for kind in ("SELECT", "SELECT_V2"):
    case(kind, select, kind)
    case(f"{kind} int32", select, kind, "int32")
case("MIRROR_PAD rank 6", pad, "MIRROR_PAD", [[1, 0]] * 6, (2,) * 6)
case("SLICE rank 6", simple, "SLICE", (2,) * 6, [[0] * 6, [1, 2] * 3], (1, 2) * 3)
case("STRIDED_SLICE rank 5", strided, (1, 1, 2, 1, 1), (2, 2, 4, 2, 2))
case("STRIDED_SLICE batch", strided, (2, 1, 1, 1), (4, 2, 2, 2))
case("STRIDED_SLICE rank 6", strided, (1, 1, 1, 2, 1, 1), (2, 2, 2, 4, 2, 2))
case("SOFTMAX wide", simple, "SOFTMAX", (1, 257, 256, 2), opts=Softmax(beta=1.0))
case("SOFTMAX rows", simple, "SOFTMAX", (2, 3, 4, 5, 6), opts=Softmax(beta=1.0))
case("MAX_POOL_2D 257", window, "MAX_POOL_2D", 257, 1, "VALID", side=257)
case("AVERAGE_POOL_2D 257", window, "AVERAGE_POOL_2D", 257, 1, "VALID", side=257)
case("CONV_2D stride 4 dilated", window, "CONV_2D", 3, 4, "VALID", dilation=2)
case("FULLY_CONNECTED 70000", lambda net: net.dense(live(net, (1, 70_000)), 2))
case("CONV_2D stride 4 after PAD", padded_conv)
case("ADD long", binary, "ADD", (1, 70_000), (1, 70_000))
case("MUL rank 7", binary, "MUL", (2, 1) * 3 + (2,), (1, 2) * 3 + (2,))
case("ADD rank 6", binary, "ADD", (2, 1) * 3, (1, 2) * 3)
case("TRANSPOSE long", transpose, (2, 300, 300, 2), (3, 1, 0, 2))
case("TRANSPOSE_CONV narrow", transposed_conv, 2, "VALID", 1)
case("PRELU rank 2", lambda net: simple(net, "PRELU", (2, 8), [net.weights(8)]))
case("SUM long", reduce, "SUM", (1, 70_000), (1,))
case("TRANSPOSE_CONV no bias", transposed_conv, 2, size=2, bias=False)
case("TRANSPOSE_CONV clamped", transposed_conv, 2, size=2, activation="RELU")
case("TRANSPOSE_CONV deep", transposed_conv, 2, depth=20)
case("FULLY_CONNECTED rank 5", lambda net: net.dense(live(net, (1, 2, 2, 3, 8)), 5))
case("BATCH_MATMUL rank 5", product, (2, 1, 2, 3, 8), (2, 3, 2, 8, 5))
case("MAXIMUM columns", binary, "MAXIMUM", (2, 3, 3, 3), (1, 3, 1, 1))
case("MINIMUM channels", binary, "MINIMUM", IMAGE, (4,))
case("TRANSPOSE in order", transpose, (3, 5), (0, 1))
