"""Centres and rotates a transformer's residual stream, in the weights around it.

The writers subtract the mean, so a layer norm is an RMS norm (SliceGPT, Ashkboos et al., 2024).
An orthogonal matrix passes through that, and spreads a few huge channels over all (QuaRot, the
same authors). Both need norms before the blocks, and cost nothing at run time.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import LayerNorm
from quant.ops.chain import Chain
from quant.passes.recognize.rows import ROW_MOVES, RowFinder, Rows, bias_of, with_filter

_LINEAR = (*ROW_MOVES, "PAD", "ADD", "SUB")
# Where no filter takes the matrix it is a dense layer of its own, a twelfth of a block's work.
_NORMS_PER_ADDED_LAYER = 2


def centre_streams(subgraph: Subgraph, shared: set[Tensor]) -> None:
    for finder, rows in _streams(subgraph, _LINEAR, shared):
        norms = [op for _, op in rows.readers if op and op.kind == "LAYER_NORM"]
        centred = len(norms) == len(rows.readers) and all(
            op.options_as(LayerNorm).centred for op in norms
        )
        if centred and _added_layers(
            finder, replace(rows, readers=[])
        ) * _NORMS_PER_ADDED_LAYER <= len(norms):
            width = norms[0].output.shape[-1]
            moved = _transform(subgraph, finder, rows, np.eye(width) - 1 / width, "centred")
            for op in norms:
                op.inputs = [moved[op.input(0)]]
                op.options = replace(op.options_as(LayerNorm), centred=False)


def rotate_streams(subgraph: Subgraph, shared: set[Tensor]) -> None:
    for finder, rows in _streams(subgraph, (*_LINEAR, "LAYER_NORM"), shared):
        norms = [op for op in rows.inside if op.kind == "LAYER_NORM"]
        # A lone norm has no stream, and equalization serves it better.
        if max(_added_layers(finder, rows), 1) * _NORMS_PER_ADDED_LAYER > len(norms):
            continue
        matrix = rotation(norms[0].output.shape[-1])
        moved = _transform(subgraph, finder, rows, matrix, "rotated")
        # The tensors that nothing writes any more, each with the op that did.
        lost = {
            t: op for t in rows.tensors if (op := finder.producers.get(t)) and t not in op.outputs
        }
        for tensor, reader in rows.readers:
            if reader and finder.can_read(reader):
                with_filter(reader, reader.input(1).values @ matrix.T, bias_of(reader))
                reader.inputs[0] = moved[tensor]
            elif writer := lost.pop(tensor, None):
                _insert_dense(subgraph, moved[tensor], matrix.T, tensor, reader or writer)


def rotation(width: int) -> Array:
    """An orthogonal matrix with entries of about equal size, which keeps a row's mean.

    Hartley's transform is nearly as flat as Hadamard's, and exists at every width.
    """
    angles = 2 * np.pi / width * np.outer(np.arange(width), np.arange(width))
    signs = np.random.default_rng(0).choice([-1, 1], width)
    matrix = (np.cos(angles) + np.sin(angles)) * signs / width**0.5
    normal = matrix.sum(axis=1) - 1  # of the reflection that takes the ones back to themselves
    return np.asarray(matrix - 2 * np.outer(normal, normal @ matrix) / (normal @ normal))


def _streams(
    subgraph: Subgraph, kinds: Collection[str], shared: set[Tensor]
) -> Iterator[tuple[RowFinder, Rows]]:
    """The rows around each norm's input. The caller may edit the graph between two."""
    finder, seen = RowFinder(subgraph, kinds, shared), set[Op]()
    for norm in [op for op in subgraph.ops if op.kind == "LAYER_NORM"]:
        if norm not in seen:
            rows = finder.around(start := norm.input(0))
            seen.update(rows.inside, (op for _, op in rows.readers if op))
            yield finder, rows
            if norm.input(0) is not start:
                finder = RowFinder(subgraph, kinds, shared)


def _added_layers(finder: RowFinder, rows: Rows) -> int:
    written = sum(not finder.can_write(op) for _, op in rows.writers)
    return written + len({tensor for tensor, op in rows.readers if not finder.can_read(op)})


def _transform(
    subgraph: Subgraph, finder: RowFinder, rows: Rows, matrix: Array, role: str
) -> dict[Tensor, Tensor]:
    """Have the writers apply a matrix to each row. Gives the tensors that hold the new rows."""
    moved = {tensor: replace(tensor, name=f"{tensor.name}/{role}") for tensor in rows.tensors}

    def applied(tensor: Tensor) -> Tensor:
        if not (tensor.is_constant and tensor.is_float):
            return moved.get(tensor, tensor)
        values = np.broadcast_to(tensor.values, (*tensor.shape[:-1], len(matrix)))
        return tensor.with_values((values @ matrix.T).astype(np.float32))

    for tensor, op in rows.writers:
        if op and finder.can_write(op):
            with_filter(op, np.tensordot(matrix, op.input(1).values, 1), matrix @ bias_of(op))
            op.origin, op.outputs = op.layer, [moved[tensor]]
        else:
            _insert_dense(subgraph, tensor, matrix, moved[tensor], finder.consumers[tensor][0])
    for op in rows.inside:
        op.origin, op.outputs = op.layer, [moved[op.output]]
        op.inputs = [tensor and applied(tensor) for tensor in op.inputs]
    return moved


def _insert_dense(
    subgraph: Subgraph, source: Tensor, matrix: Array, result: Tensor, owner: Op
) -> None:
    """It counts as a part of the owner's layer."""
    chain = Chain(result)
    chain.dense("product", source, chain.constant("matrix", np.ascontiguousarray(matrix)))
    place = next((i + 1 for i, op in enumerate(subgraph.ops) if source in op.outputs), 0)
    subgraph.ops[place:place] = [replace(op, origin=owner.layer) for op in chain.finish()]
