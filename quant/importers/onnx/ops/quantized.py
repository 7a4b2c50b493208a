"""Quantizing ops. Each op on codes becomes its float form, between the trained grids."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.codes import CODE_TYPES, Coding
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.ops.convolution import convolution
from quant.importers.onnx.ops.linear import gemm, matmul
from quant.importers.onnx.ops.pooling import average_pool, global_pool
from quant.importers.onnx.ops.reduction import softmax
from quant.importers.onnx.refusals import Unsupported
from quant.importers.onnx.tensors import type_name
from quant.ir.graph import Tensor
from quant.ir.grid import Array
from quant.ir.weights import Weight


def _coding(node: Node, scale_at: int, x: Tensor, dtype: str, axis: int = 0) -> Coding:
    """From the scale at an input's place, and the zero point after it."""
    scale, given = node.constant(scale_at), node.optional(scale_at + 1)
    zero = node.constant(scale_at + 1).astype(np.int64) if given else np.zeros((), np.int64)
    if not (np.isfinite(scale) & (scale > 0)).all() and not x.is_constant:
        raise Unsupported("with a scale that is not a positive number")
    dtype, block = given.dtype if given else dtype, node.attribute("block_size", 0)
    zero = zero.reshape(scale.shape) if zero.size == scale.size else zero + 0 * scale.astype(int)
    if scale.size == 1:
        return Coding(dtype, scale.reshape(1), zero.reshape(1))
    return Coding(dtype, scale, zero, range(len(x.shape))[axis], block)


def _quantize(g: Builder, node: Node) -> Tensor:
    dtype = type_name(code) if (code := node.attribute("output_dtype")) else "uint8"
    coding = _coding(node, 1, node.x, dtype, node.attribute("axis", 1))
    if coding.dtype not in CODE_TYPES:
        raise Unsupported(f"to {coding.dtype}")
    return node.shared.codes.quantize(g, g.cast(node.x, "float32"), coding)


def _real(g: Builder, node: Node, at: int, axis: int = 0) -> Tensor:
    """The values of the codes at an input's place, whose scale and zero point follow them."""
    codes, scope = node.input(at), g.scope
    g.scope = codes.name if codes.is_constant and node.kind != "DequantizeLinear" else scope
    real = node.shared.codes.dequantize(g, codes, _coding(node, at + 1, codes, codes.dtype, axis))
    g.scope = scope
    return real


def _rounded(g: Builder, node: Node, result: Tensor, scale_at: int, dtype: str) -> Tensor:
    g.origin(result, "TRANSPOSE", "RESHAPE").name = f"{g.scope}/unrounded"
    return node.shared.codes.quantize(g, result, _coding(node, scale_at, result, dtype))


def _bias(g: Builder, node: Node, at: int) -> Tensor | None:
    """Its step is the product of the input's and the weights'."""
    codes = node.optional(at)
    return codes and g.mul(g.cast(codes, "float32"), node.constant(1) * node.constant(4))


def _convolution(g: Builder, node: Node) -> Tensor:
    inputs = [_real(g, node, 0), _real(g, node, 3), _bias(g, node, 8)]
    return _rounded(g, node, convolution(g, replace(node, inputs=[*inputs])), 6, node.x.dtype)


def _matmul(g: Builder, node: Node) -> Tensor:
    result = matmul(g, _real(g, node, 0, -2), _real(g, node, 3, -1))
    return _rounded(g, node, result, 6, node.x.dtype)


def _gemm(g: Builder, node: Node) -> Tensor:
    bias, axis = _bias(g, node, 6), 0 if node.attribute("transB") else 1
    bias = bias and g.mul(bias, node.attribute("alpha", 1))
    result = gemm(g, replace(node, inputs=[_real(g, node, 0), _real(g, node, 3, axis), bias]))
    return _rounded(g, node, result, 7, node.x.dtype) if node.optional(7) else result


def _packed_matmul(g: Builder, node: Node) -> Tensor:
    """MatMulNBits has unsigned codes in blocks along each row, packed from the low bits up."""
    bits, block = node.attribute("bits", 4), node.attribute("block_size")
    rows, width, given = node.attribute("N"), node.attribute("K"), node.optional(3)
    if bits not in (2, 4, 8) or node.optional(4) or (given and given.is_float):
        raise Unsupported("with group indices, float zero points, or other than 2, 4 or 8 bits")

    def unpacked(at: int, count: int) -> Array:
        shifted = node.constant(at).reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray(shifted & (2**bits - 1)).reshape(rows, -1)[:, :count]

    scale = node.constant(2).reshape(rows, -1)
    zero = unpacked(3, scale.shape[1]) if given else np.full(scale.shape, 2 ** (bits - 1))
    codes = Tensor(node.input(1).name, (rows, width), f"uint{bits}", Weight(unpacked(1, width)))
    coding = Coding(codes.dtype, scale, zero.astype(np.int64), 1, block)
    return g.dense(node.x, node.shared.codes.dequantize(g, codes, coding), node.optional(5))


def _binary(kind: str, g: Builder, node: Node) -> Tensor:
    return _rounded(g, node, g.apply(kind, _real(g, node, 0), _real(g, node, 3)), 6, node.x.dtype)


def _concat(g: Builder, node: Node) -> Tensor:
    parts = [_real(g, node, at) for at in range(2, len(node.inputs), 3)]
    return _rounded(g, node, g.concat(parts, node.attribute("axis")), 0, node.input(2).dtype)


def _unary(convert: Callable[[Builder, Node], Tensor], g: Builder, node: Node) -> Tensor:
    if node.attribute("channels_last"):
        raise Unsupported("with channels_last")
    result = convert(g, replace(node, inputs=[_real(g, node, 0)]))
    return _rounded(g, node, result, 3, node.x.dtype)


_UNARY: dict[str, Callable[[Builder, Node], Tensor]] = {
    "AveragePool": average_pool,
    "GlobalAveragePool": partial(global_pool, "MEAN"),
    "LeakyRelu": lambda g, node: g.apply("LEAKY_RELU", node.x, alpha=node.attribute("alpha", 0.01)),
    "Sigmoid": lambda g, node: g.apply("LOGISTIC", node.x),
    "Softmax": lambda g, node: softmax(
        g, "SOFTMAX", node.x, node.axis(-1), node.attribute("opset") < 13
    ),
}
_PAIR: dict[str, Callable[[Builder, Node], Tensor]] = {
    "DequantizeLinear": lambda g, node: _real(g, node, 0, node.attribute("axis", 1)),
    "QuantizeLinear": _quantize,
}
# onnxruntime's quantizer writes these in its own domain.
_RUNTIME: dict[str, Callable[[Builder, Node], Tensor]] = {
    **_PAIR,
    **{f"QLinear{name}": partial(_unary, convert) for name, convert in _UNARY.items()},
    "MatMulNBits": _packed_matmul,
    "QGemm": _gemm,
    "QLinearAdd": partial(_binary, "ADD"),
    "QLinearConcat": _concat,
    "QLinearMul": partial(_binary, "MUL"),
}

CONVERTERS = {
    name: Converter(convert, folds=False, own_types=True)
    for name, convert in {
        **_PAIR,
        "QLinearConv": _convolution,
        "QLinearMatMul": _matmul,
        **{f"com.microsoft.{name}": convert for name, convert in _RUNTIME.items()},
    }.items()
}
