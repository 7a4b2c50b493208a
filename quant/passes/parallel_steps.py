"""Turns a decode step into a graph that scores a whole row at once, with the same weights.

A prefill cannot serve: it has no logits, and lacks most of the last block. A step depends on the
earlier ones only through the cache, and its mask hides the later slots. So all steps can run
together, once each write to the cache takes all their values.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.data.ports import Ports
from quant.ir.edit import prune, rooted_at
from quant.ir.graph import Model, Op, Signature, Subgraph, Tensor
from quant.ops.chain import Chain
from quant.ops.roles import filter_layout, has_role
from quant.passes.batching import Batcher
from quant.passes.canonicalize.specialize import specialized


class NotParallel(Exception):
    """The model's state is more than a slot for each position."""


def inlined_step(model: Model, decode: Ports) -> Subgraph:
    """The decode step with no composites. Its ends keep their order."""
    return specialized(rooted_at(model, decode.entry.index), {}, 0).subgraphs[0]


def cache_slots(step: Subgraph, decode: Ports) -> int:
    """The fewest positions that any of the caches holds."""
    return min(op.output.shape[axis] for op, axis in _writes(step, decode).items())


def in_parallel(step: Subgraph, decode: Ports, length: int, shorten: bool = True) -> Model:
    """Takes ids [1, length] and gives logits [1, length, vocabulary]."""
    step = _shortened(step, decode, length) if shorten else step
    writes, batcher = _writes(step, decode), Batcher(length)
    assert decode.logits is not None
    logits, old_ids = step.outputs[decode.logits], step.inputs[decode.tokens]
    ids = Tensor(old_ids.name, (1, length), old_ids.dtype)
    chain = Chain(ids)
    batcher.batched[old_ids] = chain.shaped(ids, length, *old_ids.shape)
    batcher.ops += chain.ops
    for place in (*decode.positions, *decode.masks):
        tensor = step.inputs[place]
        values = np.stack([decode.input(place, np.array([at])) for at in range(length)])
        batcher.batched[tensor] = Tensor.constant(tensor.name, values, tensor.dtype)
    for op in step.ops:
        if op in writes:
            batcher.ops += _written_at_once(batcher, op, writes[op])
        else:
            batcher.add(op)
    result = replace(logits, shape=(1, length, logits.shape[-1]))
    graph = Subgraph([ids], [result], batcher.ops + Chain(result).finish(batcher.batched[logits]))
    prune(graph)
    names = decode.entry.input_names[decode.tokens], decode.entry.output_names[decode.logits]
    return Model([graph], [Signature(decode.entry.key, 0, {names[0]: 0}, {names[1]: 0})])


def _writes(step: Subgraph, decode: Ports) -> dict[Op, int]:
    """The op that writes to each cache, and the axis of its slots."""
    writes, readers = {}, step.consumers()
    for name, (place, _) in decode.caches.items():
        ops = readers[step.inputs[place]]
        if not ops:
            continue
        if len(ops) > 1 or not has_role(ops[0], "updates slice"):
            raise NotParallel(f"its state {name} is not only written to, a slot at a time")
        sizes = zip(ops[0].input(0).shape, ops[0].input(1).shape, strict=True)
        axes = [(axis, new) for axis, (old, new) in enumerate(sizes) if old != new]
        if len(axes) != 1 or axes[0][1] != 1:
            raise NotParallel(f"a step does not write to one slot of its cache {name}")
        writes[ops[0]] = axes[0][0]
    if not writes:
        raise NotParallel("it does not use its cache")
    return writes


def _written_at_once(batcher: Batcher, op: Op, axis: int) -> list[Op]:
    chain, update, shape = Chain(op.output), op.input(1), op.output.shape
    outer, inner = int(np.prod(shape[:axis])), int(np.prod(shape[axis + 1 :]))
    slots = chain.transposed(
        chain.shaped(batcher.batched[update], batcher.count, outer, inner), 1, 0, 2
    )
    return chain.finish(chain.padded(slots, [[0, 0], [0, shape[axis] - batcher.count], [0, 0]]))


def _shortened(step: Subgraph, decode: Ports, length: int) -> Subgraph:
    """With no more slots than a row fills. Attending to empty ones would be most of the work.

    The slots' axis is followed by its size, so this fails where another axis has that size too.
    """
    short: dict[Tensor, tuple[Tensor, int]] = {}  # what stands for a tensor, and its old slots

    def shorten(tensor: Tensor, slots: int) -> Tensor:
        if tensor.shape.count(slots) != 1:
            raise NotParallel("the slots of its cache cannot be told from other axes")
        shape = tuple(length if size == slots else size for size in tensor.shape)
        return replace(tensor, shape=shape)

    for op, axis in _writes(step, decode).items():
        slots = op.output.shape[axis]
        short[op.input(0)] = shorten(op.input(0), slots), slots
    ops = []
    for op in step.ops:
        slots = next((short[t][1] for t in op.operands if t in short), 0)
        if not slots:
            ops.append(op)
            continue
        chain, inputs, result = Chain(op.output), list(op.inputs), op.output
        for place, tensor in enumerate(op.inputs):
            if tensor in short:
                inputs[place] = short[tensor][0]
            elif tensor and slots in tensor.shape:  # a mask
                shape = shorten(tensor, slots).shape
                inputs[place] = chain.moved("SLICE", tensor, [[0] * len(shape), shape], shape)
        if slots in result.shape:
            result = shorten(result, slots)
            short[op.output] = result, slots
        elif filter_layout(op) != "batched" and not has_role(op, "sum"):
            raise NotParallel(f"{op.kind} mixes the slots of its cache with another axis")
        if op.kind in ("RESHAPE", "BROADCAST_TO"):
            inputs[1] = chain.constant("sizes", result.shape, "int32")
        ops += [*chain.ops, replace(op, inputs=inputs, outputs=[result, *op.outputs[1:]])]
    ends = [short[t][0] if t in short else t for t in step.inputs]
    return Subgraph(ends, [short[t][0] if t in short else t for t in step.outputs], ops)
