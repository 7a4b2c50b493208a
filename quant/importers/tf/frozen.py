"""Reads a frozen GraphDef."""

from __future__ import annotations

from pathlib import Path

import tensorflow as tf

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.importers.tf.graphs import Node, Program, output_types, split
from quant.importers.tf.guard import refuse_outside_ops
from quant.ir.inputs import DEFAULT_SIGNATURE

_NOT_OUTPUTS = ("Const", "Placeholder", "PlaceholderWithDefault", "NoOp", "Assert", "Switch")


def read_frozen_graph(path: Path, recipe: Recipe) -> Program:
    """Its inputs are its placeholders, and its outputs the nodes that nothing reads."""
    graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    refuse_outside_ops(node for function in graph.library.function for node in function.node_def)
    inputs = {node.name: node.name for node in graph.node if node.op == "Placeholder"}
    program = Program.of(DEFAULT_SIGNATURE, graph, inputs, {})
    if recipe.outputs:
        program.effects = list(program.nodes)  # all are kept until `cut` has found the outputs
        return program

    if not recipe.inputs:
        refuse_outside_ops(graph.node)
    read = {split(tensor)[0] for node in graph.node for tensor in node.input}
    last = [node for node in graph.node if node.name not in read and node.op not in _NOT_OUTPUTS]
    program.outputs = {tensor: tensor for node in last for tensor in _results(program, node)}
    if not program.outputs:
        raise InputError(
            "bad_model", "The graph has no output. Name one in the recipe's `outputs`."
        )
    return program


def _results(program: Program, node: Node) -> list[str]:
    """A batch norm's further outputs are statistics for training."""
    signature = program.functions[node.op].signature if node.op in program.functions else None
    count = 1 if node.op.startswith("FusedBatchNorm") else len(output_types(node, signature))
    return [f"{node.name}:{index}" if index else node.name for index in range(count)]
