"""Replaces function calls by their bodies.

TensorFlow's own inliner would also dissolve the functions that the converter must see whole,
such as a detector's post-process, whose body is a stand-in that returns zeros.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Iterable

import tensorflow as tf

from quant.api.errors import InputError
from quant.importers.tf.graphs import (
    Function,
    Node,
    Program,
    ancestors,
    called_functions,
    data_inputs,
    output_types,
    split,
)

MAX_NODES = 1_000_000
MAX_CALL_DEPTH = 100

# Hints about devices, shapes and variables, which stop being true as the graph is edited.
_HINTS = ("_class", "_output_shapes", "_read_only_resource_inputs", "_XlaMustCompile")


def inline(program: Program) -> None:
    """Leaves copies of the nodes in an order in which they can run, with no control inputs.

    Loops and branches keep their functions.
    """
    inliner = _Inliner(program)
    rename = inliner.copy(program.nodes.values(), None, [], 0)
    program.outputs = {name: rename(tensor) for name, tensor in program.outputs.items()}
    program.nodes, program.effects = inliner.nodes, []
    called = called_functions(program.nodes.values(), program.functions)
    program.functions = {name: copy.deepcopy(function) for name, function in called.items()}
    for node in program.all_nodes():
        node.device = ""
        node.ClearField("experimental_type")
        for hint in _HINTS:
            node.attr.pop(hint, None)


class _Inliner:
    def __init__(self, program: Program) -> None:
        self.functions = program.functions
        self.nodes: dict[str, Node] = {}
        self.taken = Counter(iter(program.nodes))
        self.visits = 0
        # In TensorFlow 1's control flow, control inputs say which branch a constant is in.
        self.keeps_control = any(node.op == "Switch" for node in program.nodes.values())

    def copy(
        self, nodes: Iterable[Node], function: Function, arguments: list[str], depth: int
    ) -> Callable[[str], str]:
        """Copy the top level, or a function's body. Returns what its tensors are now called."""
        names: dict[str, str] = {}
        if function:
            parameters = (parameter.name for parameter in function.signature.input_arg)
            names = dict(zip(parameters, arguments, strict=True))

        def rename(tensor: str) -> str:
            return names[tensor] if function else names.get("{}:{}".format(*split(tensor)), tensor)

        for node in nodes:
            self._count(depth)
            inputs = [rename(tensor) for tensor in data_inputs(node)]
            if callee := self._callee(node):
                body = {inner.name: inner for inner in callee.node_def}
                inner_name = self.copy(ancestors(body, body), callee, inputs, depth + 1)
                results = [inner_name(callee.ret[r.name]) for r in callee.signature.output_arg]
            else:
                if self.keeps_control and not function:
                    inputs += [t for t in node.input[len(inputs) :] if t[1:] in self.nodes]
                name = self._free(node.name) if function else node.name
                self.nodes[name] = tf.compat.v1.NodeDef(
                    name=name, op=node.op, input=inputs, attr=node.attr
                )
                results = [f"{name}:{i}" for i in range(len(self._places(node)) if function else 0)]
            places = self._places(node) if function else map(str, range(len(results)))
            names |= zip((f"{node.name}:{place}" for place in places), results, strict=True)
        return rename

    def _places(self, node: Node) -> list[str]:
        signature = self.functions[node.op].signature if node.op in self.functions else None
        return [place for place, _ in output_types(node, signature)]

    def _callee(self, node: Node) -> Function:
        is_call = node.op in ("PartitionedCall", "StatefulPartitionedCall")
        callee = self.functions.get(node.attr["f"].func.name if is_call else node.op)
        return None if callee is None or "_implements" in callee.attr else callee

    def _free(self, name: str) -> str:
        free = name
        while self.taken[free]:
            free = f"{name}_{self.taken[name]}"
            self.taken[name] += 1
        self.taken[free] += 1
        return free

    def _count(self, depth: int) -> None:
        self.visits += 1
        if self.visits > MAX_NODES or depth > MAX_CALL_DEPTH:
            raise InputError(
                "too_large",
                f"The graph has over {MAX_NODES:,} nodes, or calls nested over {MAX_CALL_DEPTH} "
                "deep. Export it without recursion.",
            )
