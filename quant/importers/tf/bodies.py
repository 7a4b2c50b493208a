"""Opens the function of a loop or a branch as a program, so that it is edited like any other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from quant.importers.tf.graphs import Node, Program, output_types, rewrite, split
from quant.importers.tf.inlining import inline
from quant.ir.grid import Array

LOOPS = ("While", "StatelessWhile")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")


class Body:
    """A function that a node of `outer` refers to."""

    def __init__(self, outer: Program, reference: Any) -> None:
        self.outer = outer
        self.reference = reference
        self.function = outer.functions[reference.name]
        self.program = program = Program(outer.key, {}, outer.functions, outer.versions, {}, {})
        self.readers = []  # of each argument; the function's nodes read these
        for argument in self.function.signature.input_arg:
            dtype = tf.as_dtype(argument.type)
            name = program.add(argument.name, "Placeholder", dtype=dtype)
            program.inputs[name] = name
            self.readers.append(program.add(f"{name}/read", "Identity", [name], T=dtype))
        call = program.add("call", "PartitionedCall", self.readers)
        program.nodes[call].attr["f"].func.name = reference.name
        results = enumerate(self.function.signature.output_arg)
        program.outputs = {result.name: f"{call}:{index}" for index, result in results}
        inline(program)

    def unchanged(self) -> set[int]:
        """The positions at which a loop's body returns its own argument."""
        pairs = enumerate(zip(self.program.inputs, self.program.outputs.values(), strict=True))
        return {i for i, (name, result) in pairs if self.program.producer(result)[0].name == name}

    def fix(self, values: Mapping[int, Array]) -> None:
        """Give the nodes constants in place of the arguments at these positions."""
        program = self.program
        sources = {key: program.producer(t)[0].name for key, t in program.outputs.items()}
        # What is only passed on stays an argument, so that the converter drops it from the loop.
        program.outputs |= {key: name for key, name in sources.items() if name in program.inputs}
        for index, value in values.items():
            reader = program.nodes[self.readers[index]]
            rewrite(reader, "Const", dtype=program.type_of(reader.name), value=value)
        program.prune()

    def close(self) -> None:
        """Point the reference at a new function, since other nodes may share the old one."""
        program = self.program

        def in_function(tensor: str) -> str:
            name, index = split(tensor)
            is_argument = name in program.inputs
            return name if is_argument else f"{name}:{output_types(program.nodes[name])[index][0]}"

        self.outer.functions |= program.functions
        function = type(self.function)(signature=self.function.signature)
        del function.signature.control_output[:]
        while function.signature.name in self.outer.functions:
            function.signature.name += f"_{len(self.outer.functions)}"
        for name, node in program.nodes.items():
            if name not in program.inputs:
                inputs = map(in_function, node.input)
                function.node_def.add(name=name, op=node.op, input=inputs, attr=node.attr)
        function.ret.update({key: in_function(t) for key, t in program.outputs.items()})
        self.outer.functions[function.signature.name] = function
        self.reference.name = function.signature.name


def open_bodies(program: Program, node: Node) -> tuple[list[Body], dict[int, str]]:
    """A loop's or a branch's functions, and the tensors that they get on every call."""
    if node.op in LOOPS:
        bodies = [Body(program, node.attr[name].func) for name in ("body", "cond")]
        return bodies, {index: node.input[index] for index in bodies[0].unchanged()}
    values = (node.attr[name] for name in sorted(node.attr))
    references = [f for value in values for f in (value.func, *value.list.func) if f.name]
    return [Body(program, f) for f in references], dict(enumerate(node.input[1:]))
