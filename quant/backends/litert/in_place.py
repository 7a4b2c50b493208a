"""Keeps LiteRT's own kernels from overwriting a tensor that another op still needs.

`ArenaPlanner::IdentifyInPlaceTensors` lets a chain of ops share one buffer. Before an op may write
into it, the planner counts the readers of the chain's first and last tensor, but of none between.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from quant.backends.litert.versions import operator_version
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.options import Concatenation

# The kernels that register an `inplace_operator`: with their data unmodified, and the others.
_VIEWS = {"BITCAST", "EXPAND_DIMS", "RESHAPE", "SQUEEZE"}
_WRITERS = {"ADD", "DIV", "DYNAMIC_UPDATE_SLICE", "MUL", "SOFTMAX", "SUB"}
_MAX_SLICE_RANK = 5


def with_safe_buffers(subgraph: Subgraph) -> list[Op]:
    """The ops, with a copy before each that might do so. Delegates change the order of ops."""
    readers = Counter(tensor for op in subgraph.ops for tensor in op.operands)
    readers.update(subgraph.outputs)
    made = {tensor for op in subgraph.ops for tensor in op.outputs}
    later_in_chain: set[Tensor] = set()
    endangering: set[Tensor] = set()
    ops: list[Op] = []
    for op in subgraph.ops:
        if op.kind in _VIEWS and (source := op.input(0)) in made:
            if source in later_in_chain or readers[source] == 1:
                later_in_chain.add(op.output)
            if source in endangering or (source in later_in_chain and readers[source] > 1):
                endangering.add(op.output)
        elif op.kind in _WRITERS:
            size = op.output.size
            for taken in [
                t for t in op.operands if t in made and readers[t] == 1 and t.size == size
            ]:
                later_in_chain.add(op.output)
                if taken in endangering:
                    copy = _copy(taken)
                    ops.append(replace(copy, origin=op.layer, version=operator_version(copy)))
                    op = replace(op, inputs=[copy.output if t is taken else t for t in op.inputs])
        ops.append(op)
    return ops


def _copy(tensor: Tensor) -> Op:
    result, rank = replace(tensor, name=f"{tensor.name}/copy"), len(tensor.shape)
    if rank > _MAX_SLICE_RANK:  # XNNPACK takes no concatenation of one, so that comes second
        return Op("CONCATENATION", [tensor], [result], Concatenation(axis=0))
    begin = Tensor.constant(f"{result.name}/begin", [0] * rank, "int32")
    sizes = Tensor.constant(f"{result.name}/sizes", tensor.open_shape or tensor.shape, "int32")
    return Op("SLICE", [tensor, begin, sizes], [result])
