"""Every op's definition, by its kind."""

from __future__ import annotations

from quant.ir.graph import Op
from quant.ops import (
    activations,
    arithmetic,
    blocks,
    control,
    convolution,
    fake_quant,
    logic,
    lookup,
    matmul,
    movement,
    norm,
    pooling,
    reduction,
    slicing,
)
from quant.ops.definition import OpDef

_FAMILIES = (
    activations,
    arithmetic,
    blocks,
    control,
    convolution,
    fake_quant,
    logic,
    lookup,
    matmul,
    movement,
    norm,
    pooling,
    reduction,
    slicing,
)
OPS: dict[str, OpDef] = {
    kind: row for family in _FAMILIES for kind, row in family.DEFINITIONS.items()
}
# Any other op runs in float as it is, and LiteRT is asked for its shapes.
_UNKNOWN = OpDef(shape=None, gradient=None)


def definition(op: Op) -> OpDef:
    return OPS.get(op.kind, _UNKNOWN)


def layer_definition(op: Op) -> OpDef:
    """That of the source's op, for which this one may stand."""
    return OPS.get(op.layer[1], _UNKNOWN)
