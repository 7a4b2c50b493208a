"""Builds the subgraphs of loops and branches."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quant.importers.onnx.builder import Builder
from quant.importers.onnx.refusals import Unsupported
from quant.ir.edit import prune
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ops.chain import identity

Body = Callable[[Builder, list[Tensor]], list[Tensor]]
# From a builder, the step's number and the states: the next states, and this step's results.
Step = Callable[[Builder, Tensor, list[Tensor]], tuple[list[Tensor], list[Tensor]]]


def traced(g: Builder, role: str, body: Body, like: Sequence[Tensor] = ()) -> Subgraph:
    """What a function builds. It may read tensors of the outer graph, until it is `_attached`."""
    inner = Builder(g.subgraphs, f"{g.scope}/{role}")
    inputs = [inner.tensor(f"state{place}_", t.shape, t.dtype) for place, t in enumerate(like)]
    outputs = body(inner, list(inputs))
    subgraph = Subgraph(inputs, outputs, inner.ops, inner.scope)
    prune(subgraph)
    return subgraph


def _captured(subgraphs: Sequence[Subgraph]) -> list[Tensor]:
    captured = []
    for subgraph in subgraphs:
        own = {*subgraph.inputs, *subgraph.producers()}
        captured += [t for t in subgraph.tensors() if t not in own and not t.is_constant]
    return list(dict.fromkeys(captured))


def _attached(g: Builder, subgraph: Subgraph, captured: list[Tensor], carries: bool = False) -> int:
    """Add a subgraph to the model, with further inputs for what it captured. Returns its index."""
    own = {tensor: replace(tensor) for tensor in captured}
    for op in subgraph.ops:
        op.inputs = [tensor and own.get(tensor, tensor) for tensor in op.inputs]
    subgraph.outputs = [own.get(tensor, tensor) for tensor in subgraph.outputs]
    written = set(subgraph.producers())
    for place, tensor in enumerate(subgraph.outputs):
        if tensor not in written and not (carries and tensor is subgraph.inputs[place]):
            subgraph.outputs[place] = Tensor(f"{tensor.name}/copy", tensor.shape, tensor.dtype)
            subgraph.ops += identity(tensor, subgraph.outputs[place])
        written.discard(tensor)
    subgraph.inputs += own.values()
    subgraph.outputs += own.values() if carries else ()
    g.subgraphs.append(subgraph)
    return len(g.subgraphs) - 1


def _results(g: Builder, like: Sequence[Tensor]) -> list[Tensor]:
    return [g.tensor(f"result{place}_", t.shape, t.dtype) for place, t in enumerate(like)]


def _shapes(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in tensors]


def branch(g: Builder, condition: Tensor, chosen: Subgraph, other: Subgraph) -> list[Tensor]:
    if _shapes(chosen.outputs) != _shapes(other.outputs):
        raise Unsupported("whose branches give different shapes")
    captured = _captured([chosen, other])
    callees = _attached(g, chosen, captured), _attached(g, other, captured)
    return g.append(Op("IF", [condition, *captured], _results(g, chosen.outputs), callees=callees))


def repeat(g: Builder, initial: list[Tensor], goes_on: Body, body: Subgraph) -> list[Tensor]:
    """The states after a WHILE loop."""
    if _shapes(body.outputs) != _shapes(initial):
        raise Unsupported("whose state changes shape, and whose count depends on the input")
    test = traced(g, "test", goes_on, initial)
    captured = _captured([test, body])
    callees = _attached(g, test, captured), _attached(g, body, captured, carries=True)
    carried = [*initial, *captured]
    return g.append(Op("WHILE", list(carried), _results(g, carried), callees=callees))[
        : len(initial)
    ]


def scan(
    g: Builder, steps: range, states: list[Tensor], step: Step
) -> tuple[list[Tensor], list[Tensor]]:
    """The last states, and each result stacked by the step's number, as the engine unrolls it."""
    first = g.constant(steps[0], "int32")
    if len(steps) == 1:
        states, results = step(g, first, states)
        return states, [g.stack([result]) for result in results]
    stacks: list[Tensor] = []  # in the body, which finds out how many there are

    def turn(inner: Builder, carried: list[Tensor]) -> list[Tensor]:
        number, *before = carried
        after, results = step(inner, number, before)
        for result in results:
            stack = inner.tensor("stack", (len(steps), *result.shape), result.dtype)
            corner = [number, *[inner.constant(0, "int32")] * len(result.shape)]
            place = inner.op("PACK", corner, [len(corner)], values_count=len(corner))
            inputs = [stack, inner.stack([result]), place]
            after = [*after, inner.op("DYNAMIC_UPDATE_SLICE", inputs, stack.shape)]
            stacks.append(stack)
        return [inner.add(number, steps.step), *after]

    def goes_on(inner: Builder, carried: list[Tensor]) -> list[Tensor]:
        return [inner.apply("NOT_EQUAL", carried[0], steps.stop)]

    body = traced(g, "step", turn, [first, *states])
    body.inputs += stacks
    zeros = [g.constant(np.zeros([1] * len(stack.shape)), stack.dtype) for stack in stacks]
    empty = [g.op("TILE", [z, t.shape], t.shape) for z, t in zip(zeros, stacks, strict=True)]
    _, *final = repeat(g, [first, *states, *empty], goes_on, body)
    return final[: len(states)], final[len(states) :]


def row(g: Builder, rows: Tensor, number: Tensor) -> Tensor:
    return g.take(rows, number.values, 0) if number.is_constant else g.gather(rows, number, 0)
