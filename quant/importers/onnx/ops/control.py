"""Branches and loops. What is known before the model runs is decided, or unrolled, here."""

from __future__ import annotations

from collections.abc import Sequence

from quant.api.errors import InputError
from quant.api.report import Finding
from quant.importers.onnx.builder import Builder
from quant.importers.onnx.node import Converter, Node, Value
from quant.importers.onnx.ops.calls import branch, repeat, row, scan, traced
from quant.importers.onnx.refusals import Misfit, Unsupported
from quant.ir.graph import Subgraph, Tensor

MAX_TURNS = 4096  # of a Loop that is unrolled, as the longest sequences that are exported so


def _tensors(values: Sequence[Value | None]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) < len(values):
        raise Unsupported("that depends on the input and carries a sequence")
    return tensors


def _if(g: Builder, node: Node) -> Sequence[Value]:
    graphs = node.attribute("then_branch"), node.attribute("else_branch")
    if node.x.is_constant:
        return node.call(graphs[not node.x.values.all()], [], g)
    branches: list[Subgraph] = []
    for place, graph in enumerate(graphs):
        try:
            branches.append(_branch(g, node, place))
        except Misfit as misfit:
            results = node.call(graphs[1 - place], [], g)
            node.shared.findings.append(_dropped(g.scope, graph.name, misfit))
            return results
    return branch(g, node.x, *branches)


def _branch(g: Builder, node: Node, place: int) -> Subgraph:
    role = ("then_branch", "else_branch")[place]
    return traced(g, role, lambda inner, _: _tensors(node.call(node.attribute(role), [], inner)))


def _dropped(tensor: str, name: str, misfit: InputError) -> Finding:
    return Finding(
        code="branch_dropped",
        severity="info",
        tensor=tensor,
        message=f"The branch {name!r} cannot run on inputs of these sizes, so the result always "
        f"takes the other. {misfit.message.partition(': ')[0]}.",
        remedy="For that branch, make another file with input_shapes that suit it.",
    )


def _loop(g: Builder, node: Node) -> Sequence[Value]:
    limit, goes_on = node.optional(0), node.optional(1) or g.constant(True, "bool")
    states = [value for value in node.inputs[2:] if value is not None]
    stacks: list[list[Value]] = [[] for _ in node.wanted[len(states) :]]
    turn = 0
    while goes_on.is_constant and (limit is None or limit.is_constant):
        if not goes_on.values.all() or (limit and turn >= limit.values.item()):
            if stacks and not turn:
                raise Unsupported("that gathers results over no turns")
            return [*states, *(g.stack(_tensors(stack)) for stack in stacks)]
        if turn == MAX_TURNS:
            raise Unsupported(f"of over {MAX_TURNS} turns")
        arguments = [g.constant(turn, "int64"), goes_on, *states]
        again, *results = node.call(node.attribute("body"), arguments, g, f"@{turn}")
        goes_on = _tensors([again])[0] if node.optional(1) else goes_on
        states, turn = results[: len(states)], turn + 1
        for stack, result in zip(stacks, results[len(states) :], strict=True):
            stack.append(result)
    if any(node.wanted[len(states) :]):
        raise Unsupported("that gathers results, and whose count depends on the input")
    return _while(g, node, [g.constant(turn, "int64"), g.reshape(goes_on, ()), *_tensors(states)])


def _while(g: Builder, node: Node, initial: list[Tensor]) -> list[Tensor]:
    limit = node.optional(0)

    def turn(inner: Builder, carried: list[Tensor]) -> list[Tensor]:
        again, *results = _tensors(node.call(node.attribute("body"), carried, inner))
        again = inner.reshape(again, ()) if node.optional(1) else carried[1]
        return [inner.add(carried[0], 1), again, *results[: len(carried) - 2]]

    def goes_on(inner: Builder, carried: list[Tensor]) -> list[Tensor]:
        if limit is None:
            return [carried[1]]
        is_early = inner.apply("LESS", carried[0], inner.reshape(limit, ()))
        return [inner.apply("LOGICAL_AND", is_early, carried[1])]

    return repeat(g, initial, goes_on, traced(g, "body", turn, initial))[2:]


def _scan(g: Builder, node: Node) -> list[Tensor]:
    count = len(node.inputs) - node.attribute("num_scan_inputs")

    def setting(name: str, place: int) -> int:
        return int(node.attribute(name)[place]) if node.attribute(name) else 0

    def ordered(rows: Tensor, backward: int) -> Tensor:
        return g.slice(rows, {0: range(rows.shape[0])[::-1]}) if backward else rows

    sequences = [
        ordered(
            g.move_axis(x, setting("scan_input_axes", i), 0), setting("scan_input_directions", i)
        )
        for i, x in enumerate(node.tensors[count:])
    ]

    def step(
        inner: Builder, number: Tensor, states: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        arguments = [*states, *(row(inner, rows, number) for rows in sequences)]
        results = _tensors(node.call(node.attribute("body"), arguments, inner))
        return results[:count], results[count:]

    states, stacks = scan(g, range(sequences[0].shape[0]), node.tensors[:count], step)
    return states + [
        g.move_axis(
            ordered(x, setting("scan_output_directions", i)), 0, setting("scan_output_axes", i)
        )
        for i, x in enumerate(stacks)
    ]


CONVERTERS = {
    "If": Converter(_if, folds=False),
    "Loop": Converter(_loop, folds=False, own_types=True),
    "Scan": Converter(_scan, folds=False, own_types=True),
}
