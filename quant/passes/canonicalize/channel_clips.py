"""Spells out the clipping of per-channel fake-quant nodes, since an activation gets one scale."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.ir.edit import expand
from quant.ir.graph import Op, Subgraph
from quant.ir.grid import along
from quant.ops.chain import Chain


def spell_channel_clips(subgraph: Subgraph) -> None:
    expand(subgraph, _with_clips)


def _with_clips(op: Op) -> list[Op] | None:
    if (node := op.trained_grid) is None or node.scale.size < 2:
        return None
    chain, value = Chain(op.output), op.input(0)
    for kind, codes in (("MAXIMUM", node.low), ("MINIMUM", node.high)):
        if np.ptp(bounds := codes * node.scale):
            bound = chain.constant(
                f"{kind.lower()}_bound", along(bounds, node.axis or 0, len(value.shape))
            )
            value = chain.add(kind.lower(), kind, [value, bound], value.shape)
            value.open_shape = op.output.open_shape
    return [*chain.ops, replace(op, inputs=[value])]
