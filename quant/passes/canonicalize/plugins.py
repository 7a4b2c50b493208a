"""Replaces the custom ops that a builtin can stand for."""

from __future__ import annotations

import struct

from quant.api.report import Finding
from quant.ir.edit import expand
from quant.ir.graph import Op, Subgraph
from quant.ir.options import Conv2D
from quant.ops.chain import Chain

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
        opts = Conv2D(
            padding="SAME" if padding == 1 else "VALID", stride_h=stride_h, stride_w=stride_w
        )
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
