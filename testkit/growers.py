"""For every op, a way to add it to a random graph."""

from testkit.drawing import need

ACTIVATIONS = ["NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
GROWERS = {}


def grows(kinds, *types):
    """Register how to add ops of these kinds after a tensor of one of these types."""

    def register(grow):
        GROWERS.update(dict.fromkeys(kinds.split(), (grow, types or ("float32",))))
        return grow

    return register


ANY = "float32", "int32"


@grows("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 ELU HARD_SWISH LOGISTIC TANH ABS SIN COS ZEROS_LIKE")
@grows("LOG_SOFTMAX GELU")
@grows("NEG", *ANY)
def _plain(net, kind, x):
    return net.make(kind, [x])


@grows("EXP SQUARE")
def _growing(net, kind, x):
    return net.make(kind, [net.bounded(x)])


@grows("LOG SQRT RSQRT")
def _on_positive(net, kind, x):
    return net.make(kind, [net.positive(x)])


@grows("CEIL FLOOR ROUND SIGN L2_NORMALIZATION")
def _stepwise(net, kind, x):
    return net.make(kind, [net.untied(x)])


@grows("LEAKY_RELU SOFTMAX LOCAL_RESPONSE_NORMALIZATION")
def _with_attributes(net, kind, x):
    if kind == "LOCAL_RESPONSE_NORMALIZATION":
        return net.make(kind, [net.image(x)], radius=1, bias=1.0, alpha=0.2, beta=0.5)
    return net.make(kind, [x], **({"alpha": 0.2} if kind == "LEAKY_RELU" else {"beta": 1.5}))


@grows("PRELU")
def _prelu(net, kind, x):
    return net.make(kind, [x, net.weights(x.shape[-1], spread=0.3)])


@grows("ADD SUB MUL", *ANY)
def _arithmetic(net, kind, x):
    operands = [x, net.partner(x)][:: net.pick([1, -1])]
    return net.make(kind, operands, activation=net.pick(ACTIVATIONS) if x.is_float else "NONE")


@grows("MAXIMUM MINIMUM", *ANY)
@grows("SQUARED_DIFFERENCE")
def _pairwise(net, kind, x):
    return net.make(kind, [x, net.partner(x)])


@grows("ADD_N")
def _many(net, kind, x):
    return net.make(kind, [x, net.twin(x), net.twin(x)])


@grows("DIV")
def quotient(net, kind, x):
    whole = [t for t in net.pool if t.dtype == "int32" and t.size == x.shape[-1]]
    if whole:  # odd numbers of either sign, moved on their way
        odd = net.make("ADD", [net.make("MUL", [net.pick(whole), 2]), 1])
        return net.make(kind, [x, net.make("CAST", [net.make("RESHAPE", [odd, [-1]])], "float32")])
    divisor = net.positive(net.twin(x))
    return net.make(kind, [x, net.make("SQRT", [divisor]) if net.size(0, 1) else divisor])


@grows("FLOOR_DIV FLOOR_MOD", "int32")
def _whole_quotient(net, kind, x):
    return net.make(kind, [x, net.pick([-3, 2])])


@grows("POW")
def _power(net, kind, x):
    return net.make(
        kind, [net.positive(net.bounded(x)), net.constant(net.pick([-0.5, 0.5, 1.5, 2, 3]))]
    )


@grows("EQUAL NOT_EQUAL", "int32")
@grows("LESS LESS_EQUAL GREATER GREATER_EQUAL", *ANY)
def _comparison(net, kind, x):
    return net.make(kind, [net.untied(x), net.partner(x)], "bool")


@grows("LOGICAL_AND LOGICAL_OR LOGICAL_NOT", "bool")
def _logic(net, kind, x):
    return net.make(kind, [x] if kind == "LOGICAL_NOT" else [x, net.twin(x)])


@grows("SELECT SELECT_V2", *ANY)
def _choice(net, kind, x):
    return net.make(kind, [_comparison(net, "LESS", x), x, net.twin(x)], x.dtype)


@grows("CAST", *ANY, "bool")
def _cast(net, kind, x):
    if x.is_float:
        return net.make(
            kind, [net.untied(net.make("MUL", [net.bounded(x), net.constant(4)]))], "int32"
        )
    return net.make(kind, [x], "float32")


@grows("CONV_2D DEPTHWISE_CONV_2D")
def convolution(net, kind, x):
    taps, depth = net.pick([1, 3]), net.image(x).shape[3]
    if net.size(0, 3) == 0:
        x = net.make("PAD", [x, [[0, 0], [1, 1], [net.size(0, 1), 1], [0, 0]]])
    count = net.size(2, 8) if kind == "CONV_2D" else depth
    shape = (count, taps, taps, depth) if kind == "CONV_2D" else (1, taps, taps, depth)
    inputs = [x, net.filter(*shape), net.weights(count)]
    return net.make(kind, inputs, activation=net.pick(ACTIVATIONS), **net.window(x, taps))


@grows("TRANSPOSE_CONV")
def _transposed_convolution(net, kind, x):
    (batch, height, width, depth), stride = net.image(x).shape, net.size(1, 2)
    inputs = [
        [batch, height * stride, width * stride, 3],
        net.filter(3, 3, 3, depth),
        x,
        net.weights(3),
    ]
    return net.make(kind, inputs, "float32", stride_h=stride, stride_w=stride)


@grows("CONV_3D CONV_3D_TRANSPOSE")
def _volume_convolution(net, kind, x):
    volume, depth = net.make("EXPAND_DIMS", [net.image(x), 3]), x.shape[3]
    if kind == "CONV_3D":
        inputs = [volume, net.weights(3, 2, 1, depth, 3, spread=0.3), net.weights(3)]
        result = net.make(kind, inputs, stride_d=net.size(1, 2))
    else:
        inputs = [[*volume.shape[:4], 3], net.weights(3, 2, 1, 3, depth, spread=0.3), volume]
        result = net.make(kind, inputs, "float32")
    return net.make("SQUEEZE", [result], squeeze_dims=(3,))


@grows("FULLY_CONNECTED")
def dense(net, kind, x):
    units = net.size(2, 8)
    live = [t for t in net.pool if t.is_float and t.shape[1:] == x.shape[-1:]]
    weights = net.pick([net.filter(units, x.shape[-1]), *live[:1]])
    inputs = [x, weights, net.pick([net.weights(weights.shape[0]), None])]
    return net.make(
        kind, inputs, activation=net.pick(ACTIVATIONS), keep_num_dims=bool(net.size(0, 2))
    )


@grows("BATCH_MATMUL")
def _product(net, kind, x):
    need(2 <= len(x.shape) <= 4)
    if net.size(0, 1):
        return net.make(kind, [x, net.filter(x.shape[-1], 4)])
    return net.make(kind, [net.bounded(x), net.twin(x)], **{net.pick(["adj_x", "adj_y"]): True})


@grows("AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D")
def _pool(net, kind, x):
    taps = net.pick([2, 3, net.image(x).shape[1]])
    return net.make(kind, [x], filter_height=taps, filter_width=taps, **net.window(x, taps))


@grows("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR")
def _resize(net, kind, x):
    mode = net.pick([{}, {"align_corners": True}, {"half_pixel_centers": True}])
    return net.make(kind, [net.image(x), [net.size(2, 9), net.size(2, 9)]], **mode)


@grows("MEAN REDUCE_PROD")
@grows("SUM REDUCE_MAX REDUCE_MIN", *ANY)
@grows("REDUCE_ALL REDUCE_ANY", "bool")
def reduction(net, kind, x):
    x = net.bounded(x) if kind == "REDUCE_PROD" else x
    axes = list({net.axis(x) % len(x.shape) for _ in range(2)})
    return net.make(kind, [x, axes], keep_dims=len(axes) == len(x.shape) or bool(net.size(0, 1)))


@grows("CUMSUM", *ANY)
def _running_sum(net, kind, x):
    return net.make(
        kind, [x, net.axis(x)], exclusive=net.pick([False, True]), reverse=net.pick([False, True])
    )


@grows("ARG_MAX ARG_MIN")
def _position(net, kind, x):
    need(len(x.shape) > 1)
    return net.make(kind, [net.untied(x), net.axis(x)], "int32")


@grows("TOPK_V2")
def _top(net, kind, x):
    values, places = net.several(kind, [net.untied(x), net.size(1, x.shape[-1])], 2, x)
    places.dtype = "int32"
    return [values, places]


@grows("RESHAPE", *ANY, "bool")
def _reshape(net, kind, x):
    shapes = [
        [-1],
        [-1, x.shape[-1]],
        [1, 1, -1, x.shape[-1]],
        [1, x.shape[0], -1, 1],
        [*x.shape[::-1]],
    ]
    return net.make(kind, [x, net.pick(shapes)])


@grows("SQUEEZE EXPAND_DIMS", *ANY)
def _unit_axis(net, kind, x):
    need(len(x.shape) < 4 if kind == "EXPAND_DIMS" else 1 in x.shape and x.size > 1)
    return net.make(kind, [x, net.axis(x)] if kind == "EXPAND_DIMS" else [x])


@grows("TRANSPOSE", *ANY)
def _transpose(net, kind, x):
    return net.make(kind, [x, net.random.permutation(len(x.shape)).tolist()])


@grows("PAD PADV2", *ANY)
@grows("MIRROR_PAD")
def _pad(net, kind, x):
    amounts = [[net.size(0, min(side - 1, 1)) for _ in range(2)] for side in x.shape]
    return net.make(kind, [x, amounts, *[net.constant(-2, x.dtype)] * (kind == "PADV2")])


@grows("TILE BROADCAST_TO", *ANY)
def _repeat(net, kind, x):
    times = [net.size(1, 2) for _ in x.shape]
    wider = [count if side == 1 else side for side, count in zip(x.shape, times, strict=True)]
    return net.make(kind, [x, times if kind == "TILE" else wider])


@grows("FILL")
def _fill(net, kind, x):
    return net.make(kind, [[2, 3], net.make("REDUCE_MAX", [x, [*range(len(x.shape))]])])


@grows("REVERSE_V2", *ANY)
def _reverse(net, kind, x):
    return net.make(kind, [x, [net.axis(x) % len(x.shape)]])


@grows("DEPTH_TO_SPACE SPACE_TO_DEPTH")
def _blocks(net, kind, x):
    _, height, width, depth = net.image(x).shape
    need(depth % 4 == 0 if kind == "DEPTH_TO_SPACE" else height % 2 == width % 2 == 0)
    return net.make(kind, [x], block_size=2)


@grows("SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND")
def _batches(net, kind, x):
    edges = [[0, side % 2] for side in net.image(x).shape[1:3]]
    split = net.make("SPACE_TO_BATCH_ND", [x, [2, 2], edges])
    return net.make(kind, [net.bounded(split), [2, 2], edges]) if kind[0] == "B" else split


@grows("SHAPE", *ANY)
def _sizes(net, kind, x):
    return net.make(kind, [x], "int32")


@grows("SLICE STRIDED_SLICE", *ANY)
def _slice(net, kind, x):
    starts = [net.size(0, side // 2) for side in x.shape]
    if kind == "SLICE":
        return net.make(kind, [x, starts, [net.pick([-1, 1]) if n else -1 for n in starts]])
    strides = [net.pick([1, 1, 2, -1]) for _ in x.shape]
    shrunk = len(x.shape) > 1 and strides[0] > 0 and net.size(0, 3) == 0
    masks = {"end_mask": 2 ** len(x.shape) - 1, "shrink_axis_mask": int(shrunk)}
    return net.make(kind, [x, starts, starts, strides], **masks)


@grows("SPLIT SPLIT_V UNPACK", *ANY)
def _split(net, kind, x):
    side = x.shape[axis := net.axis(x)]
    if kind == "UNPACK":
        need(len(x.shape) > 1 and side <= 4)
        return net.several(kind, [x], side, x, num=side, axis=axis)
    need(side % 2 == 0)
    return net.several(
        kind, [axis, x] if kind == "SPLIT" else [x, [1, -1], axis], 2, x, num_splits=2
    )


@grows("CONCATENATION PACK", *ANY)
def _join(net, kind, x):
    need(kind != "PACK" or len(x.shape) < 4)
    count = {"values_count": 2} if kind == "PACK" else {}
    return net.make(kind, [x, net.twin(x)], axis=net.axis(x), **count)


@grows("DYNAMIC_UPDATE_SLICE")
def _update(net, kind, x):
    starts = [x.shape[0] - 1] + [0] * (len(x.shape) - 1)
    return net.make(kind, [x, net.weights(1, *x.shape[1:]), starts])


@grows("GATHER GATHER_ND", *ANY)
def _gather(net, kind, x):
    if kind == "GATHER":
        return net.make(kind, [x, net.indices(x.shape[(axis := net.axis(x))])], axis=axis)
    return net.make(kind, [x, net.make("RESHAPE", [net.indices(x.shape[0]), [-1, 1]])])


@grows("EMBEDDING_LOOKUP ONE_HOT", "int32")
def _rows(net, kind, x):
    ids = net.make("FLOOR_MOD", [net.make("RESHAPE", [x, [-1]]), 6])
    if kind == "ONE_HOT":
        return net.make(kind, [ids, 6, net.constant(1), net.constant(0)], "float32", axis=-1)
    return net.make(kind, [ids, net.weights(6, 8)], "float32")
