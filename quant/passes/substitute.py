"""Replaces ops whose integer kernel is missing, slow or coarse by ops that compute the same."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from quant.api.report import Finding
from quant.backends.litert.schema import SAME, VALID, options
from quant.ir.edit import Chain, expand
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.roles import fused_activation

_PLUGIN = "Convolution2DTransposeBias"


def replace_transposed_conv_plugin(subgraph: Subgraph) -> list[Finding]:
    """MediaPipe's custom op is TRANSPOSE_CONV with a bias."""
    findings = []

    def rule(op: Op) -> list[Op] | None:
        if op.custom_code != _PLUGIN or len(op.custom_options or b"") < 12 or op.output.open_shape:
            return None
        padding, stride_w, stride_h = struct.unpack_from("<3i", op.custom_options or b"")
        source, weights, bias = op.inputs
        shape = Chain(op.output).constant("shape", op.output.shape, "int32")
        # The options are a TfLiteTransposeConvParams, where padding 1 is SAME.
        opts = options("TransposeConv", strideW=stride_w, strideH=stride_h)
        opts.padding = SAME if padding == 1 else VALID
        findings.append(
            Finding(
                code="op_replaced",
                severity="info",
                tensor=op.name,
                message=f"The custom op {_PLUGIN} has no integer kernel.",
                remedy="It was written as the builtin TRANSPOSE_CONV, which computes the same.",
            )
        )
        return [Op("TRANSPOSE_CONV", [shape, weights, source, bias], op.outputs, opts)]

    expand(subgraph, rule)
    return findings


def affine(chain: Chain, role: str, tensor: Tensor, gain: Any, offset: Any) -> Tensor:
    """gain * x + offset per channel, as a 1x1 depthwise filter, whose one weight is exact."""
    channels = tensor.shape[-1]
    shape = tensor.shape if len(tensor.shape) == 4 else (1, 1, tensor.size // channels, channels)
    inputs = [
        chain.reshape(f"{role}_in", tensor, shape),
        chain.constant(f"{role}_gain", np.broadcast_to(gain, (1, 1, 1, channels))),
        chain.constant(f"{role}_offset", np.broadcast_to(offset, channels)),
    ]
    opts = options("DepthwiseConv2D", padding=VALID, strideW=1, strideH=1, depthMultiplier=1)
    result = chain.add(role, "DEPTHWISE_CONV_2D", inputs, shape, opts)
    return chain.reshape(f"{role}_out", result, tensor.shape)


def is_static(tensor: Tensor) -> bool:
    return tensor.open_shape is None and bool(tensor.shape) and tensor.size > 0


def as_products(op: Op) -> list[Op] | None:
    """SQUARE has no integer kernel, NEG's ignores the zero point, and DIV's is slow."""
    if op.kind not in ("SQUARE", "NEG", "DIV") or not op.output.is_float:
        return None
    chain, first = Chain(op.output), op.input(0)
    if op.kind == "SQUARE":
        second = first
    elif op.kind == "NEG":
        second = chain.constant("sign", -1)
    elif op.input(1).is_constant and op.input(1).values.all():
        second = chain.constant("reciprocal", 1 / op.input(1).values)
    else:
        return None
    opts = options("Mul", fusedActivationFunction=fused_activation(op))
    return [Op("MUL", [first, second], op.outputs, opts)]


def as_sums(op: Op) -> list[Op] | None:
    """ADD_N has no int8 kernel in LiteRT."""
    if op.kind != "ADD_N" or not op.output.is_float or len(op.inputs) < 2:
        return None
    chain, total = Chain(op.output), op.input(0)
    for index, term in enumerate(op.operands[1:]):
        total = chain.add(f"sum{index}", "ADD", [total, term], total.shape, options("Add"))
    return chain.finish()


def as_squared_subtraction(op: Op) -> list[Op] | None:
    """SQUARED_DIFFERENCE has no int16 kernel."""
    if op.kind != "SQUARED_DIFFERENCE" or not op.output.is_float:
        return None
    chain = Chain(op.output)
    difference = chain.add("difference", "SUB", op.inputs, op.output.shape, options("Sub"))
    chain.add("square", "MUL", [difference, difference], op.output.shape, options("Mul"))
    return chain.finish()


def as_free_average(op: Op) -> list[Op] | None:
    """An average pool must keep its input's wide grid. MEAN and a depthwise filter need not."""
    if op.kind != "AVERAGE_POOL_2D" or not op.output.is_float or not is_static(op.input(0)):
        return None
    source, pool, chain = op.input(0), op.options, Chain(op.output)
    window, strides = (pool.filterHeight, pool.filterWidth), (pool.strideH, pool.strideW)
    sizes = zip(op.output.shape[1:3], strides, window, strict=True)
    covered = tuple((count - 1) * stride + taps for count, stride, taps in sizes)
    if covered[0] > source.shape[1] or covered[1] > source.shape[2]:
        return None  # windows at the border average fewer values
    if window == source.shape[1:3] and not fused_activation(op):
        axes = chain.constant("axes", [1, 2], "int32")
        return [Op("MEAN", [source, axes], op.outputs, options("Reducer", keepDims=True))]
    if window[0] * window[1] > 64:
        return None
    channels = source.shape[3]
    weights = chain.constant("mean", np.full((1, *window, channels), 1 / (window[0] * window[1])))
    opts = options("DepthwiseConv2D", padding=VALID, strideH=strides[0], strideW=strides[1])
    opts.depthMultiplier, opts.fusedActivationFunction = 1, fused_activation(op)
    inputs: list[Tensor | None] = [source, weights, chain.constant("zero", np.zeros(channels))]
    return [Op("DEPTHWISE_CONV_2D", inputs, op.outputs, opts)]


def as_gated_hard_swish(op: Op) -> list[Op] | None:
    """x times a gate. XNNPACK runs these ops, and the gate's filter can undo equalization."""
    if op.kind != "HARD_SWISH" or not op.output.is_float or not is_static(op.output):
        return None
    source, chain = op.input(0), Chain(op.output)
    gate = chain.add(
        "gate", "RELU_0_TO_1", [affine(chain, "ramp", source, 1 / 6, 0.5)], source.shape
    )
    chain.add("product", "MUL", [source, gate], source.shape, options("Mul"))
    return chain.finish()


def open_swish_gates(subgraph: Subgraph) -> None:
    """Put a filter before the sigmoid of x * sigmoid(x), where it can undo equalization."""
    readers = subgraph.consumers()

    def rule(op: Op) -> list[Op] | None:
        if op.kind != "LOGISTIC" or not op.output.is_float or not is_static(op.output):
            return None
        source, chain = op.input(0), Chain(op.output)
        if not any(user.kind == "MUL" and source in user.operands for user in readers[op.output]):
            return None
        chain.add("gate", "LOGISTIC", [affine(chain, "plain", source, 1, 0)], source.shape)
        return chain.finish()

    expand(subgraph, rule)


def as_lookup(op: Op) -> list[Op] | None:
    """GATHER of a table's rows as EMBEDDING_LOOKUP, which takes a scale per row."""
    if op.kind != "GATHER" or op.options is None or op.options.axis or op.options.batchDims:
        return None
    table, ids = op.operands
    if not (table.is_constant and table.is_float and len(table.shape) == 2):
        return None
    if ids.dtype != "int32" or ids.open_shape:
        return None
    chain = Chain(op.output)
    flat = chain.reshape("ids", ids, (ids.size,))
    rows = chain.add("rows", "EMBEDDING_LOOKUP", [flat, table], (ids.size, table.shape[1]))
    chain.reshape("shaped", rows, op.output.shape)
    return chain.finish()
