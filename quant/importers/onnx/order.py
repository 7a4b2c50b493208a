"""Finds the nodes that a graph's outputs need, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import onnx

from quant.api.errors import InputError


def needed_nodes(
    nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Also returns the names that are read. Some quantizers write nodes out of order."""
    listed = list(nodes)
    makers = {name: place for place, node in enumerate(listed) for name in node.output if name}
    used, needs = set(outputs), dict[int, list[int]]()
    pending = [makers[name] for name in used if name in makers]
    while pending:
        if (place := pending.pop()) not in needs:
            names = list(_reads(listed[place]))
            used.update(names)
            needs[place] = [makers[name] for name in names if name in makers]
            pending += needs[place]

    done: dict[int, None] = {}
    for first in sorted(needs):
        path = {first: iter(needs[first])}
        while path:
            place = next(reversed(path))
            earlier = next((other for other in path[place] if other not in done), None)
            if earlier is None:
                done[path.popitem()[0]] = None
            elif earlier in path:
                name = listed[earlier].output[0]
                raise InputError(
                    "bad_model",
                    f"The model is damaged: {name!r} depends on itself. Export it again.",
                )
            else:
                path[earlier] = iter(needs[earlier])
    return [listed[place] for place in done], used


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its branches or its body read from outside."""
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in _reads(inner)]
        yield from (n for n in (*read, *(value.name for value in graph.output)) if n not in own)
