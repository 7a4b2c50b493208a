"""Takes fake-quant nodes out of a frozen graph, since the converter would change their grids.

One on a constant becomes its result. One on an activation becomes a marker: a stateful identity
op, which the converter passes on as a custom op and fuses nothing across.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from quant.errors import InputError
from quant.grid import Array, TrainedGrid
from quant.importers.tf.graphs import (
    Node,
    Program,
    attribute,
    data_inputs,
    is_stateful,
    rewrite,
    split,
)
from quant.trained.nodes import (
    FAKE_QUANT_OPS,
    ROUND_TRIP_OPS,
    fake_quant_grid,
    moving_grid,
    round_trip_grid,
)
from quant.trained.replay import snap

MARKER = "DebugIdentityV2"

_OPS = (*FAKE_QUANT_OPS, *ROUND_TRIP_OPS)


@dataclass
class Marks:
    """The fake-quant nodes of a program, in running order. A marker holds its node's position."""

    grids: list[TrainedGrid] = field(default_factory=list)
    weights: dict[TrainedGrid, Array] = field(default_factory=dict)  # results that ops read


def mark(program: Program) -> Marks:
    """The program must be pruned, so that each node comes after its inputs."""
    for function in program.functions.values():
        for node in (node for node in function.node_def if node.op in _OPS):
            raise InputError(
                "unsupported_model",
                f"Fake-quant node {node.name} is inside a loop or a branch. Export the model "
                "without it: a Keras recurrent layer takes `unroll=True`.",
            )
    nodes = [node for node in program.nodes.values() if node.op in _OPS]
    live = _live_nodes(program)
    fixed = {t for node in nodes for t in data_inputs(node) if split(t)[0] not in live}
    values = _evaluate(program, sorted(fixed))

    marks = Marks()
    for node in nodes:
        source, *settings = (values.get(tensor) for tensor in data_inputs(node))
        grid = _grid(node, source, settings)
        if not grid.scale.size:
            rewrite(node, "Identity", node.input[:1], T=tf.float32)
        elif source is None:
            rewrite(node, MARKER, node.input[:1], T=tf.float32, op_name=str(len(marks.grids)))
        else:
            grid = grid if grid.axis is None else replace(grid, axis=grid.axis % source.ndim)
            marks.weights[grid] = snap(grid, source)
            rewrite(node, "Const", dtype=tf.float32, value=marks.weights[grid])
        marks.grids.append(grid)
    program.prune()
    marks.weights = {g: values for g, values in marks.weights.items() if g.name in program.nodes}
    return marks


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
