"""Takes fake-quant nodes out of a frozen graph, since the converter would change their grids.

One on a constant becomes its result. One on an activation becomes a marker: a stateful identity
op, which the converter passes on as a custom op and fuses nothing across.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from quant.api.errors import InputError
from quant.importers.tf.bodies import BRANCHES, LOOPS, open_bodies
from quant.importers.tf.graphs import (
    Node,
    Program,
    attribute,
    called_functions,
    data_inputs,
    is_stateful,
    rewrite,
    split,
)
from quant.importers.trained.nodes import (
    FAKE_QUANT_OPS,
    ROUND_TRIP_OPS,
    fake_quant_grid,
    moving_grid,
    round_trip_grid,
)
from quant.ir.grid import Array, TrainedGrid
from quant.ops.fake_quant import snap

MARKER = "DebugIdentityV2"

_OPS = (*FAKE_QUANT_OPS, *ROUND_TRIP_OPS)


@dataclass
class Marks:
    """A program's fake-quant nodes. A marker holds its node's position in `grids`."""

    grids: list[TrainedGrid] = field(default_factory=list)
    weights: dict[TrainedGrid, Array] = field(default_factory=dict)  # results that ops read


def mark(program: Program, marks: Marks) -> None:
    """The program must be pruned, so that each node comes after its inputs."""
    live = _live_nodes(program)
    nodes = [node for node in program.nodes.values() if node.op in _OPS]
    fixed = {t for node in nodes for t in data_inputs(node) if split(t)[0] not in live}
    values = _evaluate(program, sorted(fixed))

    weights = {}
    for node in nodes:
        source, *settings = (values.get(tensor) for tensor in data_inputs(node))
        grid = _grid(node, source, settings)
        if not grid.scale.size:
            rewrite(node, "Identity", node.input[:1], T=tf.float32)
        elif source is None:
            rewrite(node, MARKER, node.input[:1], T=tf.float32, op_name=str(len(marks.grids)))
        else:
            grid = grid if grid.axis is None else replace(grid, axis=grid.axis % source.ndim)
            weights[grid] = snap(grid, source)
            rewrite(node, "Const", dtype=tf.float32, value=weights[grid])
        marks.grids.append(grid)
    for node in program.nodes.values():
        _mark_functions(program, node, live, marks)
    program.prune()
    marks.weights |= {
        grid: values for grid, values in weights.items() if grid.name in program.nodes
    }


def _mark_functions(program: Program, node: Node, live: set[str], marks: Marks) -> None:
    functions = called_functions([node], program.functions).values()
    inside = [inner for function in functions for inner in function.node_def if inner.op in _OPS]
    if not inside:
        return
    if node.op not in (*LOOPS, *BRANCHES):
        raise InputError(
            "unsupported_model",
            f"Fake-quant node {inside[0].name} is inside {node.name}, which is converted as a "
            "whole. Move it out of that function.",
        )
    bodies, arguments = open_bodies(program, node)
    floats = {i: t for i, t in arguments.items() if program.type_of(t) == tf.float32}
    fixed = {index: tensor for index, tensor in floats.items() if split(tensor)[0] not in live}
    values = _evaluate(program, sorted(fixed.values()))
    for body in bodies:
        body.fix({index: values[tensor] for index, tensor in fixed.items()})
        mark(body.program, marks)
        body.close()


def _live_nodes(program: Program) -> set[str]:
    """The nodes whose value can change from run to run."""
    live: set[str] = set()
    for name, node in program.nodes.items():
        varies = node.op in ("Placeholder", "Enter") or is_stateful(node)
        if varies or any(split(tensor)[0] in live for tensor in node.input):
            live.add(name)
    return live


def _evaluate(program: Program, tensors: list[str]) -> dict[str, Array]:
    producers = {tensor: program.producer(tensor)[0] for tensor in tensors}
    values = {
        t: tf.make_ndarray(n.attr["value"].tensor) for t, n in producers.items() if n.op == "Const"
    }
    computed = {t: "{}:{}".format(*split(t)) for t in tensors if t not in values}
    if computed:
        part = replace(program, inputs={}, outputs=computed)
        part.prune()
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
            tf.import_graph_def(part.graph_def(), name="")
            values |= {tensor: np.asarray(v) for tensor, v in session.run(computed).items()}
    return values


def _grid(node: Node, source: Array | None, settings: list[Array | None]) -> TrainedGrid:
    """`source` and the range in `settings` are None where they change from run to run."""

    def setting(name: str) -> Any:
        value = attribute(node, name)
        return getattr(value, value.WhichOneof("value"))

    is_first_version = node.op == "QuantizeAndDequantize"
    narrow = not is_first_version and setting("narrow_range")
    bits = settings.pop() if node.op == "QuantizeAndDequantizeV3" else setting("num_bits")
    if bits is None:
        raise InputError(
            "unsupported_model", f"Fake-quant node {node.name} has no fixed num_bits. Give it one."
        )
    if node.op in FAKE_QUANT_OPS:
        axis = -1 if node.op.endswith("PerChannel") else None
        low, high = settings or (setting("min"), setting("max"))
    else:
        axis = None if is_first_version or setting("axis") == -1 else setting("axis")
        low, high = settings or (setting("input_min"), setting("input_max"))
        if not setting("range_given"):
            low, high = (None, None) if source is None else _extremes(source, axis)
    if low is None or high is None:
        return moving_grid(node.name, node.op, int(bits), narrow)
    if node.op in FAKE_QUANT_OPS:
        return fake_quant_grid(node.name, node.op, low, high, int(bits), narrow, axis)
    half_up = "round_mode" in node.attr and setting("round_mode") == b"HALF_UP"
    signed = setting("signed_input")
    return round_trip_grid(
        node.name, node.op, low, high, int(bits), narrow, axis, signed, "up" if half_up else "even"
    )


def _extremes(values: Array, axis: int | None) -> tuple[Array, Array]:
    others = tuple(index for index in range(values.ndim) if index != axis)
    return values.min(axis=others), values.max(axis=others)
