"""Tidies an unrolled loop, so that each step does only what depends on the step before."""

from __future__ import annotations

from dataclasses import replace

from quant.ir.edit import prune, sole_consumers
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.options import Concatenation, FullyConnected, Pack, Unpack
from quant.ops.roles import constant_filter, filter_layout, has_role


def fold_gate_biases(subgraph: Subgraph) -> None:
    """(W x + U h) + b becomes (W x + b) + U h, which rounds once less."""
    sole, producers = sole_consumers(subgraph), subgraph.producers()
    folded = set()
    for op in subgraph.ops:
        if op.kind != "ADD" or not op.input(1).is_constant or op.input(0) not in sole:
            continue
        total, bias = producers.get(op.input(0)), op.input(1)
        if not total or total.kind != "ADD" or total.activation != "NONE":
            continue
        dense = producers.get(total.input(0)) if total.input(0) in sole else None
        if not dense or not _is_plain_dense(dense) or total.input(0) is total.input(1):
            continue
        if bias.shape == dense.input(1).shape[:1] and not dense.optional_input(2):
            dense.inputs = [*dense.inputs[:2], bias]
            op.inputs = list(total.inputs)
            folded.add(total)
    subgraph.ops = [op for op in subgraph.ops if op not in folded]


def hoist_projections(subgraph: Subgraph) -> None:
    """One dense layer over all steps, in place of the same one on each."""
    sole, ops, hoisted = sole_consumers(subgraph), [], set()
    for op in subgraph.ops:
        readers = [sole[row] for row in op.outputs if row in sole] if op.kind == "UNPACK" else []
        if (
            len(readers) == len(op.outputs) > 1
            and not op.options_as(Unpack).axis
            and _same_dense(readers)
        ):
            first = readers[0]
            whole = Tensor(f"{first.name}/all", (len(readers), *first.output.shape))
            opts = replace(first.options_as(FullyConnected), keep_num_dims=True)
            inputs = [op.input(0), *first.inputs[1:]]
            ops.append(replace(first, inputs=inputs, outputs=[whole], options=opts))
            ops.append(replace(op, inputs=[whole], outputs=[reader.output for reader in readers]))
            hoisted.update(readers)
        elif op not in hoisted:
            ops.append(op)
    subgraph.ops = ops


def pack_rows(subgraph: Subgraph) -> None:
    """Joining rows that were each given a first axis is one PACK."""
    producers = subgraph.producers()
    for op in subgraph.ops:
        if op.kind != "CONCATENATION" or op.options_as(Concatenation) != Concatenation():
            continue
        makers = [maker for t in op.operands if (maker := producers.get(t))]
        if len(makers) == len(op.inputs) and all(map(_adds_first_axis, makers)):
            op.origin, op.kind = op.layer, "PACK"
            op.inputs = [maker.input(0) for maker in makers]
            op.options = Pack(values_count=len(makers))
    prune(subgraph)


def _adds_first_axis(op: Op) -> bool:
    reshapes = has_role(op, "reshape") and not op.output.open_shape
    return reshapes and op.output.shape == (1, *op.input(0).shape)


def _is_plain_dense(op: Op) -> bool:
    return filter_layout(op) == "dense" and bool(constant_filter(op)) and op.activation == "NONE"


def _same_dense(ops: list[Op]) -> bool:
    return all(
        _is_plain_dense(op)
        and op.inputs[1:] == ops[0].inputs[1:]
        and op.input(0).shape[:-1] == op.output.shape[:-1]
        and not op.output.open_shape
        for op in ops
    )
