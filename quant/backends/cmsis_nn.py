"""Where CMSIS-NN, which Cortex-M firmware links in, takes less than Micro's reference kernels.

Past most of these limits it gives wrong numbers with no error. The sources are
micro/kernels/cmsis_nn in tflite-micro and CMSIS-NN itself; benchmarks.forms holds them to a build.
"""

from __future__ import annotations

from quant.backends.backend import Limit, Only, max_rank, never, unless
from quant.ir.graph import Op
from quant.ir.window import Window
from quant.ops.convolution import is_grouped

# With more input channels and short strides, arm_transpose_conv_wrapper_s8 runs a convolution.
_REVERSED_DEPTH, _REVERSED_STRIDE = 16, 2


def _rolls_rightly(op: Op) -> bool:
    """The rolling buffer of arm_transpose_conv_s8 loses rows to padding and to narrow filters."""
    window = Window.of(op, op.output.shape)
    if op.input(2).shape[3] > _REVERSED_DEPTH and max(window.strides) <= _REVERSED_STRIDE:
        return True
    return not window.padding[0][0] and window.taps[1] >= window.strides[1]


def _broadcasts_simply(op: Op) -> bool:
    """arm_maximum_s8 and arm_minimum_s8 lose their place in any other broadcast."""
    result = op.output
    return any(tensor.size == result.size for tensor in op.operands) and all(
        tensor.size in (1, result.size) or tensor.size == tensor.shape[-1] == result.shape[-1]
        for tensor in op.operands
    )


def _ranks(*allowed: int) -> Limit:
    reason = f"its result must have {', '.join(map(str, allowed))} axes"
    return unless(lambda op: len(op.output.shape) in allowed, reason)


def _swaps(op: Op) -> bool:
    """arm_transpose_s8 swaps the axes of any matrix."""
    order = op.input(1)
    return order.size != 2 or not order.is_constant or order.values[0] % 2 == 1


def _in_cmsis_nn(labels: str, limit: Limit, **form: str) -> tuple[str, Only]:
    return labels, Only(lambda op: (fault := limit(op)) and f"with CMSIS-NN {fault}", **form)


_UNGROUPED = unless(lambda op: not is_grouped(op), "it takes groups only in int8, with a bias")

LIMITS = (
    _in_cmsis_nn("CONV_2D", _UNGROUPED, compute="int16"),
    _in_cmsis_nn("CONV_2D", _UNGROUPED, weights="int4"),
    _in_cmsis_nn("CONV_2D", lambda op: None if op.optional_input(2) else _UNGROUPED(op)),
    _in_cmsis_nn(
        "DEPTHWISE_CONV_2D",
        unless(lambda op: op.input(0).shape[3] % 2 == 0, "int4 needs an even number of channels"),
        weights="int4",
    ),
    _in_cmsis_nn("TRANSPOSE_CONV", unless(lambda op: op.activation == "NONE", "it does not clamp")),
    _in_cmsis_nn(
        "TRANSPOSE_CONV",
        unless(lambda op: op.optional_input(3), "it needs a bias"),
        compute="int16",
    ),
    _in_cmsis_nn(
        "TRANSPOSE_CONV",
        unless(_rolls_rightly, "it takes no padding, and no filter narrower than its stride"),
        compute="int8",
    ),
    _in_cmsis_nn("FULLY_CONNECTED", _ranks(2, 3, 4)),
    _in_cmsis_nn("FULLY_CONNECTED", never("it takes one scale"), compute="int16", scales="channel"),
    # An assertion on a scratch buffer's index (cmsis_nn/fully_connected.cc) stops debug builds.
    _in_cmsis_nn("FULLY_CONNECTED", _ranks(2), compute="int8", weights="int8", scales="tensor"),
    _in_cmsis_nn("BATCH_MATMUL MAXIMUM MINIMUM", max_rank(4)),
    _in_cmsis_nn("ADD MUL", max_rank(6)),
    _in_cmsis_nn("PAD PADV2 TRANSPOSE", max_rank(4), compute="int8"),
    _in_cmsis_nn("TRANSPOSE", unless(_swaps, "it must swap two axes"), compute="int8"),
    _in_cmsis_nn(
        "MAXIMUM MINIMUM",
        unless(_broadcasts_simply, "it broadcasts only a number, or one for each channel"),
        compute="int8",
    ),
)
