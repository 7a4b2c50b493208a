"""The ONNX ops that can be written, from which docs/support.md takes its list."""

from __future__ import annotations

import onnx

from quant.importers.onnx.node import Converter
from quant.importers.onnx.ops import (
    control,
    convolution,
    elementwise,
    indexing,
    linear,
    movement,
    norm,
    pooling,
    quantized,
    recurrent,
    reduction,
    resize,
    sequences,
    signal,
)

CONVERTERS: dict[str, Converter] = {
    **control.CONVERTERS,
    **convolution.CONVERTERS,
    **elementwise.CONVERTERS,
    **indexing.CONVERTERS,
    **linear.CONVERTERS,
    **movement.CONVERTERS,
    **norm.CONVERTERS,
    **pooling.CONVERTERS,
    **quantized.CONVERTERS,
    **recurrent.CONVERTERS,
    **reduction.CONVERTERS,
    **resize.CONVERTERS,
    **sequences.CONVERTERS,
    **signal.CONVERTERS,
}

# The standard defines these by other ops, and that definition is what gets converted.
SPELLED_OUT = (
    *("AffineGrid", "Attention", "CausalConvWithState", "Celu", "CenterCropPad", "GeGLU"),
    *("LinearAttention", "MeanVarianceNormalization", "Mish", "ReduceL1", "ReduceL2"),
    *("ReduceLogSum", "ReduceSumSquare", "RotaryEmbedding", "Shrink", "Softsign", "SwiGLU"),
    *("Swish", "ThresholdedRelu"),
)


def qualified(node: onnx.NodeProto) -> str:
    """An op's name, after its domain if that is not the standard's."""
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")
