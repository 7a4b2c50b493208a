"""Dense layers and matrix products."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.ir.graph import Op, Shape
from quant.ir.grid import Array
from quant.ir.options import BatchMatMul, FullyConnected, Weighted
from quant.ops.chain import Chain
from quant.ops.common import in_integers, is_static_float
from quant.ops.convolution import convolved
from quant.ops.definition import Filter, IntegerKernel, OpDef, Rewrite
from quant.ops.piecewise import as_dense_rows, as_one_batch

_WIDTHS = (2, 4, 8)
_DENSE = Filter(layout="dense", rank=2, axis=0, bias=2, int8=_WIDTHS, int16=_WIDTHS, hybrid=_WIDTHS)


def _dense_shape(op: Op) -> list[Shape]:
    source, (units, width) = op.input(0), op.input(1).shape
    kept = op.options_as(FullyConnected).keep_num_dims
    return [(*source.shape[:-1], units) if kept else (source.size // width, units)]


def _product_shape(op: Op) -> list[Shape]:
    left, right, options = op.input(0).shape, op.input(1).shape, op.options_as(BatchMatMul)
    batch = np.broadcast_shapes(left[:-2], right[:-2])
    return [(*batch, left[-1 if options.adj_x else -2], right[-2 if options.adj_y else -1])]


def _dense(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    rows = g.reshape(-1, len(xs[1]))
    of_weights = None if op.input(1).is_constant else rows.T @ xs[0].reshape(len(rows), -1)
    return [(rows @ xs[1]).reshape(xs[0].shape), of_weights]


def _matrix_product(op: Op, g: Array, y: Array, xs: list[Array]) -> list[Array | None]:
    def flipped(matrix: Array, flip: bool) -> Array:
        return matrix.mT if flip else matrix

    options = op.options_as(BatchMatMul)
    left, right = flipped(xs[0], options.adj_x), flipped(xs[1], options.adj_y)
    return [flipped(g @ right.mT, options.adj_x), flipped(left.mT @ g, options.adj_y)]


def _dense_features(op: Op) -> list[tuple[int, bool]]:
    source, weights, options = op.input(0), op.input(1), op.options_as(FullyConnected)
    return [
        (5, options.keep_num_dims),
        (6, len(op.inputs) == 2),
        (12 if weights.per_axis else 9, source.is_float),
        (13 if source.dtype == "int16" else 10, weights.dtype == "int4"),
        (11, options.bias_type != "float32"),
        (14, weights.dtype == "int2"),
    ]


def _as_live_product(op: Op) -> list[Op] | None:
    """A dense layer whose weights are computed is sound only in int8, and only with no bias."""
    source, weights, chain = op.input(0), op.input(1), Chain(op.output)
    if not is_static_float(op) or weights.is_constant or op.activation != "NONE":
        return None
    units, width = weights.shape
    inputs = [chain.reshape("rows", source, (source.size // width, width)), weights]
    shape = (source.size // width, units)
    result = chain.add("product", "BATCH_MATMUL", inputs, shape, BatchMatMul(adj_y=True))
    if bias := op.optional_input(2):
        result = chain.apply("ADD", result, bias)
    chain.reshape("shaped", result, op.output.shape)
    return chain.finish()


def as_pointwise_convolution(op: Op) -> list[Op] | None:
    """For a device whose convolution takes weights that its dense kernel does not."""
    chain, weights, (units, width) = Chain(op.output), op.input(1), op.input(1).shape
    across = weights.trained and not weights.trained.varies_only_along(0)
    if across or not _DENSE.is_constant_in(op):
        return None
    rows = op.input(0).size // width
    weights = weights.derived("pointwise", lambda values: values.reshape(units, 1, 1, width))
    source, bias = chain.shaped(op.input(0), 1, 1, rows, width), op.optional_input(2)
    return chain.finish(convolved(chain, op, source, weights, bias, (1, 1, rows, units)))


def as_dense_layer(pointwise: Op) -> Op:
    """A CONV_2D of one tap, one group and stride 1, whether its weights are floats or codes."""
    weights = pointwise.input(1).derived("dense", lambda values: values.reshape(len(values), -1))
    options = FullyConnected(
        activation=pointwise.activation,
        keep_num_dims=True,
        asymmetric_inputs=pointwise.options_as(Weighted).asymmetric_inputs,
    )
    inputs = [pointwise.input(0), weights, *pointwise.inputs[2:]]
    return replace(pointwise, kind="FULLY_CONNECTED", inputs=inputs, options=options, version=1)


DEFINITIONS = {
    "FULLY_CONNECTED": OpDef(
        options=FullyConnected,
        roles=("fuses", "bulk weights", "quick when dynamic"),
        shape=_dense_shape,
        gradient=_dense,
        filter=_DENSE,
        integer=IntegerKernel(
            scale="free",
            int8_version=4,
            int16_version=7,
            rescale="product",
            features=_dense_features,
        ),
        rewrites=(Rewrite(_as_live_product, in_integers),),
        fallbacks=(as_dense_rows, _as_live_product),
    ),
    "BATCH_MATMUL": OpDef(
        options=BatchMatMul,
        roles=("linear",),
        shape=_product_shape,
        gradient=_matrix_product,
        filter=Filter(layout="batched", axis=-1, int8=(8,), int16=(8,), hybrid=(8,)),
        integer=IntegerKernel(
            scale="free",
            int16_version=3,
            rescale="product",
            features=lambda op: [(4, op.input(0).is_float)],
        ),
        fallbacks=(as_one_batch,),
    ),
}
