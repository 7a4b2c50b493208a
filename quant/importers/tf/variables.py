"""Variables become constants. Those that inference assigns become an extra input and output."""

from __future__ import annotations

import re

import tensorflow as tf
from tensorflow.python.framework import convert_to_constants

from quant.api.errors import InputError
from quant.importers.tf.graphs import Node, Program, called_functions, data_inputs, rewrite, split

_UPDATES = {
    "AssignVariableOp": "Identity",
    "AssignAddVariableOp": "AddV2",
    "AssignSubVariableOp": "Sub",
}
_CHANGES_A_VARIABLE = re.compile(r"Assign.*|Resource(?!Gather).*|Scatter(Add|Sub|Update)")


def updates(program: Program) -> list[str]:
    """The nodes that change a variable, themselves or in a loop or a branch."""

    def changes(node: Node) -> bool:
        bodies = called_functions([node], program.functions).values()
        inner = (inner for function in bodies for inner in function.node_def)
        return any(_CHANGES_A_VARIABLE.fullmatch(each.op) for each in (node, *inner))

    return [name for name, node in program.nodes.items() if changes(node)]


def assigned_variables(program: Program) -> set[str]:
    nodes = (node for node in program.nodes.values() if node.op in _UPDATES)
    return {program.producer(node.input[0])[0].name for node in nodes}


def expose_state(program: Program, variables: set[str]) -> dict[str, tuple[str, str]]:
    """Returns each variable's tensors before and after a run. Nodes must be in running order."""
    state: dict[str, tuple[str, str]] = {}
    for node in list(program.nodes.values()):
        handles = [program.producer(tensor)[0].name for tensor in data_inputs(node)]
        if node.op == "Identity" or variables.isdisjoint(handles):
            continue
        if node.op not in (*_UPDATES, "ReadVariableOp") or handles[0] not in program.values:
            raise _unsupported_update(node)
        initial = program.values[handles[0]]
        dtype = tf.as_dtype(initial.dtype)
        if handles[0] not in state:
            shape = tf.TensorShape(initial.shape)
            before = program.add(f"{handles[0]}/state", "Placeholder", dtype=dtype, shape=shape)
            state[handles[0]] = before, before
        before, current = state[handles[0]]
        op = _UPDATES.get(node.op, "Identity")
        if node.op in _UPDATES:
            state[handles[0]] = before, node.name
        operands = [*([] if node.op == "AssignVariableOp" else [current]), *data_inputs(node)[1:]]
        rewrite(node, op, operands, T=dtype)
    return state


def refuse_other_updates(program: Program) -> None:
    for node in program.all_nodes():
        if _CHANGES_A_VARIABLE.fullmatch(node.op):
            raise _unsupported_update(node)


def freeze(program: Program) -> None:
    """Replace the variables by their values, inside loops and branches too."""
    inputs = {split(tensor)[0] for tensor in program.inputs.values()}
    values = {}
    for name, node in program.nodes.items():
        if name in program.values:
            value = program.values[name]
            dtype = tf.as_dtype(value.dtype).as_datatype_enum
            values[name] = convert_to_constants._TensorData(value, dtype, None)
        elif node.op == "PlaceholderWithDefault":
            rewrite(node, "Identity", node.input, T=program.type_of(name))
        elif node.op in ("VarHandleOp", "VariableV2", "Placeholder") and name not in inputs:
            raise InputError(
                "unsupported_model",
                f"Node {name} is a variable, a table or a placeholder whose value is not in the "
                "file. Export the model as a SavedModel without lookup tables, or freeze it.",
            )
    if values:
        # The public functions want a live session or function, and rebuild the graph twice.
        data = convert_to_constants._ConverterData(program.graph_def())
        data.tensor_data.update(values)
        graph, _ = convert_to_constants._replace_variables_by_constants(data)
        frozen = Program.of(program.key, graph, {}, {})
        program.nodes, program.functions = frozen.nodes, frozen.functions


def _unsupported_update(node: Node) -> InputError:
    return InputError(
        "unsupported_model",
        f"Node {node.name} ({node.op}) changes or passes on a variable in a way that cannot be "
        "imported. Read and assign state whole, outside loops and branches, or convert the "
        "model to a float .tflite and give that.",
    )
