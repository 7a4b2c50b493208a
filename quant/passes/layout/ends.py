"""The recipe's `layout`: image inputs and outputs become channels-last."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from quant.api.report import Finding
from quant.ir.graph import Model, Op, Source, Subgraph, Tensor
from quant.ir.grid import Array
from quant.passes.layout.orders import CHANNELS_LAST, Order, inverse, permuted
from quant.passes.layout.transposes import Rewriter

_COLOURS = (1, 3, 4)


def make_ends_channels_last(source: Source) -> None:
    """Put transposes at the ends, which cancel those that the graph has there."""
    names = []
    for entry in source.model.entries():
        inputs, outputs = _images(entry.subgraph)
        _turn_ends(entry.subgraph, inputs, outputs)
        names += [entry.input_names[p] for p in inputs] + [entry.output_names[p] for p in outputs]
        if source.original:
            _turn_original(source, inputs, outputs)
    message = f"These ends are now NHWC: {', '.join(dict.fromkeys(names))}."
    source.findings.append(
        Finding(
            code="layout_changed",
            severity="info",
            message=message if names else "No input or output is a channels-first image.",
            remedy="Feed and read the result so." if names else "The recipe's `layout` can go.",
        )
    )


def has_turned_images(source: Model, made: Model) -> bool:
    """Whether a file made from a source has an end channels-last that the source has not."""
    ours, theirs = (
        {t.shape for e in model.entries() for t in (*e.subgraph.inputs, *e.subgraph.outputs)}
        for model in (source, made)
    )
    return any(len(s) == 4 and permuted(s, CHANNELS_LAST) in theirs - ours for s in ours - theirs)


def _images(subgraph: Subgraph) -> tuple[list[int], list[int]]:
    """The places of the ends that convolutions have channels-first, or that are pictures so."""
    rewriter = Rewriter(subgraph)
    inputs = [
        place
        for place, tensor in enumerate(subgraph.inputs)
        if len(tensor.shape) == 4
        and (CHANNELS_LAST in rewriter.wishes.orders[tensor] or _is_picture(tensor, subgraph))
    ]
    outputs = [
        place
        for place, tensor in enumerate(subgraph.outputs)
        if (view := rewriter.views.get(tensor)) and view.order == CHANNELS_LAST
    ]
    return inputs, outputs


def _is_picture(tensor: Tensor, subgraph: Subgraph) -> bool:
    """As a vision transformer takes that cuts its patches by reshaping."""
    _, channels, *sides = tensor.open_shape or tensor.shape
    is_direct = any(op.kind.endswith("CONV_2D") for op in subgraph.consumers()[tensor])
    return channels == 3 and not is_direct and all(side not in _COLOURS for side in sides)


def _turn_ends(subgraph: Subgraph, inputs: list[int], outputs: list[int]) -> None:
    for place in outputs:
        old = subgraph.outputs[place]
        subgraph.outputs[place] = _turned(old)
        subgraph.ops.append(_transpose(old, subgraph.outputs[place], CHANNELS_LAST))
    for place in inputs:
        old = subgraph.inputs[place]
        subgraph.inputs[place] = _turned(old)
        subgraph.ops.insert(0, _transpose(subgraph.inputs[place], old, inverse(CHANNELS_LAST)))


def _turned(tensor: Tensor) -> Tensor:
    """It takes over the tensor's name."""
    open_shape = tensor.open_shape and permuted(tensor.open_shape, CHANNELS_LAST)
    turned = replace(tensor, shape=permuted(tensor.shape, CHANNELS_LAST), open_shape=open_shape)
    tensor.name += "/channels_first"
    return turned


def _transpose(source: Tensor, result: Tensor, axes: Order) -> Op:
    return Op(
        "TRANSPOSE", [source, Tensor.constant(f"{result.name}/axes", axes, "int32")], [result]
    )


def _turn_original(source: Source, inputs: list[int], outputs: list[int]) -> None:
    original = source.original
    assert original

    def turned(arrays: Sequence[Array], places: list[int], axes: Order) -> list[Array]:
        pairs = enumerate(arrays)
        return [np.transpose(a, axes).copy() if place in places else a for place, a in pairs]

    source.original = lambda arrays: turned(
        original(turned(arrays, inputs, inverse(CHANNELS_LAST))), outputs, CHANNELS_LAST
    )
