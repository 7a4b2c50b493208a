"""Finds what stands around a layer: the gain of the norm before it, and the stream it adds to."""

from __future__ import annotations

from dataclasses import dataclass

from quant.ir.edit import sole_consumers
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ops.roles import has_role


@dataclass(frozen=True)
class Gain:
    """A norm's last ops. Each has its vector as its second operand."""

    product: Op
    offset: Op | None


def norm_gains(model: Model, subgraph: Subgraph) -> dict[Tensor, Gain]:
    gains, sole = dict[Tensor, Gain](), sole_consumers(subgraph)
    for op in subgraph.ops:
        if not _takes_vector(op) or op.output in subgraph.outputs:
            continue
        if op.kind == "MUL" or _ends_in_gain(op, model):
            gains[op.output] = Gain(op, None)
        elif op.kind == "ADD" and op.input(0) in sole:
            before = gains.get(op.input(0))
            if before and not before.offset:
                gains[op.output] = Gain(before.product, op)
    return gains


def skip_inputs(subgraph: Subgraph) -> dict[Op, Tensor]:
    """For an op whose result is only added to a residual stream: the stream as it stands before."""
    sole, skips, known = sole_consumers(subgraph), {}, set(subgraph.inputs)
    for op in subgraph.ops:
        result = op.output if op.outputs and op.activation == "NONE" else None
        while (reader := result and sole.get(result)) and has_role(reader, "reshape"):
            result = reader.output
        if result and reader and reader.kind == "ADD":
            other = reader.input(reader.input(0) is result)
            alike = other.size == result.size == reader.output.size
            if other in known and alike and other.open_shape == result.open_shape:
                skips[op] = other
        known.update(op.outputs)
    return skips


def _takes_vector(op: Op) -> bool:
    vector = op.optional_input(1)
    if len(op.inputs) != 2 or vector is None or not vector.is_constant or not vector.is_float:
        return False
    per_channel = len(op.outputs) == 1 and vector.shape[-1:] == op.output.shape[-1:] == (
        vector.size,
    )
    return per_channel and op.activation == "NONE"


def _ends_in_gain(op: Op, model: Model) -> bool:
    """Whether it is a composite, such as an RMS norm, that only multiplies by its vector."""
    if not has_role(op, "composite"):
        return False
    body = model.subgraphs[op.callees[0]]
    readers = body.consumers()[body.inputs[1]]
    multiplies = [reader.kind == "MUL" and reader.activation == "NONE" for reader in readers]
    return multiplies == [True] and readers[0].outputs == body.outputs
