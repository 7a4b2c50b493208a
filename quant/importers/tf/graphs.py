"""TensorFlow graphs as data. Nothing here runs an op."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from quant.api.errors import InputError
from quant.api.report import Finding
from quant.ir.grid import Array

Node = Any  # a NodeDef
Function = Any  # a FunctionDef

DETECTION_OP = "TFLite_Detection_PostProcess"  # known to the converter, but not to TensorFlow


@dataclass
class Program:
    """One signature. `inputs` and `outputs` map its names, in order, to the graph's tensors."""

    key: str
    nodes: dict[str, Node]
    functions: dict[str, Function]
    versions: Any
    inputs: dict[str, str]
    outputs: dict[str, str]
    values: Mapping[str, Array] = field(default_factory=dict)  # of variables, by node
    effects: list[str] = field(default_factory=list)  # nodes that run though no output needs them
    labels: dict[str, str] = field(default_factory=dict)  # what the file calls an end's tensor
    findings: list[Finding] = field(default_factory=list)

    @classmethod
    def of(
        cls, key: str, graph: Any, inputs: dict[str, str], outputs: dict[str, str], **fields: Any
    ) -> Program:
        nodes = {node.name: node for node in graph.node}
        functions = {function.signature.name: function for function in graph.library.function}
        return cls(key, nodes, functions, graph.versions, inputs, outputs, **fields)

    def prune(self, keep_order: bool = False) -> None:
        """Keep what the ends and effects need, each node after its inputs or else where it was."""
        roots = [*self.inputs.values(), *self.effects, *self.outputs.values()]
        needed = {node.name: node for node in ancestors(self.nodes, roots)}
        self.nodes = {n: needed[n] for n in self.nodes if n in needed} if keep_order else needed
        self.functions = called_functions(self.nodes.values(), self.functions)

    def graph_def(self) -> Any:
        library = {"function": self.functions.values()}
        return tf.compat.v1.GraphDef(
            node=self.nodes.values(), library=library, versions=self.versions
        )

    def digest(self) -> bytes:
        """Equal for pruned programs that have the same ends and do the same."""
        places = {name: index for index, name in enumerate(self.nodes)}

        def sources(tensors: Iterable[str]) -> list[tuple[int, int]]:
            return [(places[name], index) for name, index in map(split, tensors)]

        ends = [(list(ends), sources(ends.values())) for ends in (self.inputs, self.outputs)]
        digest = hashlib.sha256(repr(ends).encode())
        for name, node in self.nodes.items():
            variable = name if name in self.values else ""
            bare = type(node)(op=node.op, attr=node.attr).SerializeToString(deterministic=True)
            digest.update(repr((variable, sources(node.input), len(bare))).encode() + bare)
        return digest.digest()

    def all_nodes(self) -> Iterator[Node]:
        yield from self.nodes.values()
        for function in self.functions.values():
            yield from function.node_def

    def add(self, name: str, op: str, inputs: Iterable[str] = (), **attributes: Any) -> str:
        """Add a node under a name that is free, and return that name."""
        while name in self.nodes:
            name += "_"
        self.nodes[name] = tf.compat.v1.NodeDef(name=name)
        rewrite(self.nodes[name], op, inputs, **attributes)
        return name

    def producer(self, tensor: str) -> tuple[Node, int]:
        """The node and the output that a tensor comes from, seen through Identity nodes."""
        for _ in self.nodes:
            name, index = split(tensor)
            if self.nodes[name].op != "Identity":
                break
            tensor = self.nodes[name].input[0]
        return self.nodes[name], index

    def type_of(self, tensor: str) -> Any:
        name, index = split(tensor)
        return tf.as_dtype(output_types(self.nodes[name])[index][1])


def split(tensor: str) -> tuple[str, int]:
    """The node and the output's index of `node`, `node:1` or `^node`."""
    name, *place = tensor.lstrip("^").split(":")
    return name, int(place[-1]) if place else 0


def data_inputs(node: Node) -> list[str]:
    return [tensor for tensor in node.input if not tensor.startswith("^")]


def rewrite(node: Node, op: str, inputs: Iterable[str] = (), **attributes: Any) -> None:
    """Turn a node into another op. An attribute is a type, a shape, an array or text."""
    fresh = tf.compat.v1.NodeDef(name=node.name, op=op, input=inputs)
    for key, value in attributes.items():
        if isinstance(value, tf.DType):
            fresh.attr[key].type = value.as_datatype_enum
        elif isinstance(value, tf.TensorShape):
            fresh.attr[key].shape.CopyFrom(value.as_proto())
        elif isinstance(value, str):
            fresh.attr[key].s = value.encode()
        else:
            fresh.attr[key].tensor.CopyFrom(tf.make_tensor_proto(value))
    node.CopyFrom(fresh)


def attribute(node: Node, name: str) -> Any:
    """An attribute, or its default: SavedModels leave those out."""
    if name in node.attr:
        return node.attr[name]
    return next(a.default_value for a in op_def_registry.get(node.op).attr if a.name == name)


def is_stateful(node: Node) -> bool:
    definition = op_def_registry.get(node.op)
    return definition is None or bool(definition.is_stateful)


def output_types(node: Node, signature: Any = None) -> list[tuple[str, int]]:
    """Each output's place, as a function's body writes it (`output:0`), and its type."""
    if node.op == DETECTION_OP:
        return [(f"output:{index}", tf.float32.as_datatype_enum) for index in range(4)]
    if (signature := signature or op_def_registry.get(node.op)) is None:
        raise InputError(
            "unsupported_model",
            f"Node {node.name} has the op {node.op}, which is not part of TensorFlow. Replace "
            "it with standard ops, or convert the model to a float .tflite and give that.",
        )
    outputs = []
    for argument in signature.output_arg:
        if argument.type_list_attr:
            types = attribute(node, argument.type_list_attr).list.type
        else:
            count = attribute(node, argument.number_attr).i if argument.number_attr else 1
            types = [argument.type or attribute(node, argument.type_attr).type] * min(
                count, 1 << 20
            )
        outputs += [(f"{argument.name}:{index}", dtype) for index, dtype in enumerate(types)]
    return outputs


def ancestors(nodes: Mapping[str, Node], roots: Iterable[str]) -> list[Node]:
    """The nodes that the roots need, each after its inputs. Other names are passed over."""
    order: list[Node] = []
    seen: set[str] = set()
    stack: list[tuple[Node, Iterator[str]]] = [(None, iter(roots))]
    while stack:
        for tensor in stack[-1][1]:
            name = split(tensor)[0]
            if name in nodes and name not in seen:
                seen.add(name)
                stack.append((nodes[name], iter(nodes[name].input)))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def called_functions(nodes: Iterable[Node], library: Mapping[str, Function]) -> dict[str, Function]:
    called: dict[str, Function] = {}
    pending = list(nodes) if library else []
    while pending:
        node = pending.pop()
        references = [f for value in node.attr.values() for f in (value.func, *value.list.func)]
        for name in (node.op, *(reference.name for reference in references)):
            if name in library and name not in called:
                called[name] = library[name]
                pending += library[name].node_def
    return dict(sorted(called.items()))
