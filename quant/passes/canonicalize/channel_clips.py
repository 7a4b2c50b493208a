"""Spells out the clipping of per-channel fake-quant nodes, since an activation gets one scale."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.ir.edit import Chain
from quant.ir.graph import Op
from quant.ir.grid import along


def with_channel_clips(op: Op) -> list[Op] | None:
    if op.kind != "FAKE_QUANT" or op.options.scale.size < 2:
        return None
    node, chain, value = op.options, Chain(op.output), op.input(0)
    for kind, codes in (("MAXIMUM", node.low), ("MINIMUM", node.high)):
        if np.ptp(bounds := codes * node.scale):
            bound = chain.constant(
                f"{kind.lower()}_bound", along(bounds, node.axis, len(value.shape))
            )
            value = chain.add(kind.lower(), kind, [value, bound], value.shape)
            value.open_shape = op.output.open_shape
    return [*chain.ops, replace(op, inputs=[value])]
