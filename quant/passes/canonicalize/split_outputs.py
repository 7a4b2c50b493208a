"""Gives each part of a joined output an output of its own, and so a grid of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from quant.ir.edit import clone
from quant.ir.graph import Model, Op, Shape, Source, Tensor
from quant.ir.grid import Array
from quant.ops.chain import Chain
from quant.passes.canonicalize.joins import (
    hoist_over_joins,
    joined_axes,
    joins_along,
    seams,
    shallow_producers,
)
from quant.passes.verify import Verifier

Cut = tuple[int, list[int]]  # an axis, and the places along it


def cut_of(producers: Mapping[Tensor, Op], output: Tensor) -> Cut | None:
    """Where the pieces are unlike: made by different ops, or else side by side in each row."""
    for axis in sorted(range(len(output.shape)), key=output.shape.__getitem__):
        if not (output.is_float and (places := seams(producers, output, axis))):
            continue
        makers = [_maker(producers, output, axis, place) for place in [0, *places]]
        unlike = [at for at, (a, b) in zip(places, pairwise(makers), strict=True) if a != b]
        # The heads of several scales are joined along the rows, of which there are the most.
        along_rows = output.size > output.shape[axis] == max(output.shape) and len(output.shape) > 2
        if unlike or not along_rows:
            return axis, unlike or places
    return None


def _maker(producers: Mapping[Tensor, Op], tensor: Tensor, axis: int, place: int) -> str | None:
    op = producers.get(tensor)
    for operand, inner in joined_axes(op, axis):
        if not (op and joins_along(op, axis)) or place < operand.shape[inner]:
            return _maker(producers, operand, inner, place)
        place -= operand.shape[inner]
    return op.kind if op else None


def split_outputs(source: Source, model: Model) -> tuple[Source, Model]:
    """The source and its canonical form, both with output `y` as `y_0`, `y_1` and so on."""
    cuts = {
        (entry.key, place): cut
        for entry in model.entries()
        for place, output in enumerate(entry.subgraph.outputs)
        if (cut := cut_of(shallow_producers(entry.subgraph), output))
    }
    if not cuts:
        return source, model
    first, original = model.entries()[0].key, source.original

    def run_original(inputs: Sequence[Array]) -> list[Array]:
        assert original
        results = [(cuts.get((first, place)), y) for place, y in enumerate(original(inputs))]
        return [
            part for cut, y in results for part in (np.split(y, cut[1], cut[0]) if cut else [y])
        ]

    shapes = {e.key: [output.shape for output in e.subgraph.outputs] for e in model.entries()}
    source = replace(
        source, model=_cut(source.model, cuts, shapes), original=original and run_original
    )
    model = _cut(model, cuts, shapes)
    Verifier(model).run(model, hoist_over_joins)
    return source, model


def _cut(
    model: Model,
    cuts: Mapping[tuple[str | None, int], Cut],
    shapes: Mapping[str | None, list[Shape]],
) -> Model:
    model, names = clone(model), {}
    for entry in model.entries():
        subgraph, outputs = entry.subgraph, list[tuple[str, Tensor]]()
        for place, (name, output) in enumerate(
            zip(entry.output_names, subgraph.outputs, strict=True)
        ):
            if (entry.key, place) not in cuts:
                outputs.append((name, output))
                continue
            (axis, places), shape = cuts[entry.key, place], shapes[entry.key][place]
            for number, (start, end) in enumerate(pairwise([0, *places, shape[axis]])):
                part = Tensor(
                    f"{output.name}_{number}", (*shape[:axis], end - start, *shape[axis + 1 :])
                )
                chain, along = Chain(part), np.arange(len(shape)) == axis
                chain.moved(
                    "SLICE", output, [along * start, np.where(along, end - start, -1)], part.shape
                )
                subgraph.ops += chain.finish()
                outputs.append((f"{name}_{number}", part))
        subgraph.outputs = [tensor for _, tensor in outputs]
        names[entry.index] = {name: place for place, (name, _) in enumerate(outputs)}
    signatures = [replace(s, outputs=names[s.subgraph]) for s in model.signatures]
    # The metadata describes the outputs one by one, and no longer fits.
    metadata = {key: value for key, value in model.metadata.items() if key != "TFLITE_METADATA"}
    return replace(model, signatures=signatures, metadata=metadata)
