"""Walks an ONNX graph whose inputs have fixed shapes, folding constants and converting the rest.

ONNX's own code checks each node, infers its results' types and shapes, evaluates it if its inputs
are constants, and spells out the ops that the standard defines by others.
"""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.shape_inference import infer_node_outputs

from quant.api.errors import InputError
from quant.importers.onnx import tensors
from quant.importers.onnx.builder import Builder
from quant.importers.onnx.functions import function_body
from quant.importers.onnx.node import Converter, Node, Shared, Value
from quant.importers.onnx.order import needed_nodes
from quant.importers.onnx.refusals import Misfit, Unsupported
from quant.importers.onnx.table import CONVERTERS, SPELLED_OUT, qualified
from quant.ir.graph import Tensor

MAX_NODES = 1_000_000  # converted in all, counting each turn of a loop
MAX_DEPTH = 32
MAX_FOLDED_VALUES = 1 << 30
_MAX_SHAPE_VALUES = 256  # a larger constant decides no shape, so inference is not given it
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_FAULTS = (ValueError, IndexError, KeyError, TypeError, ZeroDivisionError, OverflowError)
_ONNX_FAULTS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


class Unknown(Exception):
    """A graph's results depend on a node that was refused."""


@dataclass
class Walk:
    """`owner` is the node whose function is being spelled out, and gives its nodes their names."""

    shared: Shared
    builder: Builder
    opsets: Mapping[str, int]
    values: MutableMapping[str, Value] = field(default_factory=dict)
    owner: Node | None = None
    suffix: str = ""
    depth: int = 0

    def call(
        self, graph: onnx.GraphProto, arguments: Sequence[Value], builder: Builder, suffix: str = ""
    ) -> list[Value]:
        """The results of a branch or a loop's body, which sees this graph's values."""
        given = dict(zip((value.name for value in graph.input), arguments, strict=True))
        values = ChainMap(given, self.values)
        inner = replace(self, builder=builder, values=values, suffix=self.suffix + suffix)
        return inner.run(graph)

    def run(self, graph: onnx.GraphProto) -> list[Value]:
        for stored in graph.initializer:
            if id(stored) not in self.shared.initializers:  # holding it keeps its id unique
                tensor = tensors.constant(stored.name, self.shared.file.array(stored))
                self.shared.initializers[id(stored)] = stored, tensor
            self.values[stored.name] = self.shared.initializers[id(stored)][1]
        return self._run(graph.node, [value.name for value in graph.output])

    def _run(self, nodes: Iterable[onnx.NodeProto], outputs: Sequence[str]) -> list[Value]:
        ordered, used = needed_nodes(nodes, outputs)
        self.depth += 1
        self.shared.nodes += len(ordered) + 1
        if self.depth > MAX_DEPTH or self.shared.nodes > MAX_NODES:
            raise InputError(
                "too_large",
                f"The model's graphs and functions nest over {MAX_DEPTH} deep, or add up to over "
                f"{MAX_NODES:,} nodes. Export it with shorter loops, and without recursion.",
            )
        for proto in ordered:
            try:
                self._visit(proto, used)
            except (*_FAULTS, *_ONNX_FAULTS) as error:
                raise self._misfit(proto, error) from None
            except Unknown:
                continue
        if not all(name in self.values for name in outputs):
            raise Unknown
        return [self.values[name] for name in outputs]

    def _visit(self, proto: onnx.NodeProto, used: set[str]) -> None:
        kind, name = qualified(proto), next(filter(None, proto.output))
        name = (
            f"{self.builder.scope}/{len(self.builder.ops)}" if self.owner else name
        ) + self.suffix
        converter = CONVERTERS.get(kind)
        if not all(given in self.values for given in proto.input if given):
            if not converter and kind not in SPELLED_OUT and not self.shared.file.function(proto):
                self.shared.refusals.add(kind, "", proto)
            return
        node, outer = self._node(proto, used), self.builder.scope
        self.builder.scope = outer if self.owner else name
        start = len(self.builder.ops)
        try:
            results = self._results(node, converter)
        except Unsupported as cause:
            if self.owner:
                raise
            self.shared.refusals.add(kind, str(cause), proto)
            pairs = zip(node.shapes, node.types, strict=True)
            results = [Tensor(name, s, t) if t and s is not None else None for s, t in pairs]
        fresh = {tensor for op in self.builder.ops[start:] for tensor in op.outputs}
        for output, result in zip(proto.output, results, strict=False):
            if output and result is not None:
                self.values[output] = result
                if not self.owner and isinstance(result, Tensor):
                    self._name(result, output + self.suffix, fresh)
        self.builder.scope = outer

    def _name(self, result: Tensor, name: str, fresh: set[Tensor]) -> None:
        """Users know a layer by its ONNX name, so the op that does the node's work takes that."""
        worker = self.builder.origin(result, "TRANSPOSE", "RESHAPE")
        if result in fresh:
            (worker if worker in fresh else result).name = name

    def _node(self, proto: onnx.NodeProto, used: set[str]) -> Node:
        inputs = [self.values[name] if name else None for name in proto.input]
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        known = onnx.defs.has(proto.op_type, self.opsets[domain], domain)
        schema = onnx.defs.get_schema(proto.op_type, self.opsets[domain], domain) if known else None
        attributes = {attribute.name: attribute for attribute in proto.attribute}
        wanted, count = [name in used for name in proto.output], len(proto.output)
        node = Node(
            self.shared,
            self.call,
            proto,
            schema,
            inputs,
            attributes,
            wanted,
            [None] * count,
            [None] * count,
        )
        has_graphs = any(attribute.HasField("g") for attribute in proto.attribute)
        if schema and not has_graphs and proto.op_type != "Constant":
            self._infer(node, schema)
        return node

    def _infer(self, node: Node, schema: onnx.defs.OpSchema) -> None:
        given = {name: v for name, v in zip(node.proto.input, node.inputs, strict=True) if name}
        types = {name: tensors.type_proto(v) for name, v in given.items() if v is not None}
        data = {
            name: onnx.numpy_helper.from_array(value.values)
            for name, value in given.items()
            if isinstance(value, Tensor) and value.is_constant and value.size <= _MAX_SHAPE_VALUES
        }
        opsets = [onnx.helper.make_opsetid(*pair) for pair in self.opsets.items()]
        infer = partial(infer_node_outputs, schema, node.proto, types, opset_imports=opsets)
        try:
            found = infer(data)
        except _ONNX_FAULTS as error:
            # Inference is stricter than runtimes are, so this counts only if its answer is needed.
            node.fault, found = error, {}
            with contextlib.suppress(*_ONNX_FAULTS):
                found = infer()
        for place, name in enumerate(node.proto.output):
            if name in found and found[name].tensor_type.elem_type:
                node.shapes[place] = tensors.known_shape(found[name])
                node.types[place] = tensors.type_name(found[name].tensor_type.elem_type)

    def _results(self, node: Node, converter: Converter | None) -> Sequence[Value | None]:
        if node.kind.startswith(_RANDOM):
            raise Unsupported("")
        if (converter is None or converter.folds) and (folded := self._folded(node)):
            return folded
        if all(shape and 0 in shape for shape in node.shapes):
            pairs = zip(node.shapes, node.types, strict=True)
            return [self.builder.constant(np.zeros(shape or ()), t or "") for shape, t in pairs]
        if converter and node.fault and not any(node.types):
            raise node.fault
        self._check_types(node, converter)
        if converter is None:
            return self._spelled_out(node)
        if (
            converter.moves
            and len(set(node.types) - {None}) < 2
            and (passed := self._on_codes(node, converter))
        ):
            return passed
        if not converter.own_types:
            node.inputs = [self._widened(value) for value in node.inputs]
        made = converter.convert(self.builder, node)
        results = zip([made] if isinstance(made, Tensor) else made, node.types, strict=False)
        return [
            self.builder.cast(value, dtype) if isinstance(value, Tensor) and dtype else value
            for value, dtype in results
        ]

    def _on_codes(self, node: Node, converter: Converter) -> list[Tensor] | None:
        def move(reals: list[Tensor]) -> list[Tensor]:
            on_reals = replace(node, inputs=[*reals, *node.inputs[len(reals) :]], types=["float32"])
            made = converter.convert(self.builder, on_reals)
            return (
                [made] if isinstance(made, Tensor) else [t for t in made if isinstance(t, Tensor)]
            )

        moving = node.tensors if node.kind == "Concat" else [node.x]
        return self.shared.codes.passed_on(self.builder, moving, move)

    def _widened(self, value: Value | None) -> Value | None:
        """LiteRT's kernels take 8 and 16 bits for codes on a grid, not for plain numbers."""
        if isinstance(value, Tensor) and value.dtype in tensors.SMALL_INTEGERS:
            return self.builder.cast(value, "int32")
        return value

    def _check_types(self, node: Node, converter: Converter | None) -> None:
        given = [value.dtype for value in node.inputs if isinstance(value, Tensor)]
        allowed = tensors.STORED_TYPES + tensors.PACKED_TYPES * bool(
            converter and converter.own_types
        )
        for dtype in (*given, *node.types):
            if dtype and dtype not in allowed:
                raise Unsupported(f"on {dtype}")
        if converter and converter.floats and given[0] != "float32":
            raise Unsupported(f"on {given[0]}")

    def _folded(self, node: Node) -> list[Value] | None:
        given = [value for value in node.inputs if value is not None]
        constants = [value for value in given if isinstance(value, Tensor) and value.is_constant]
        if node.schema is None or len(constants) < len(given):
            return None
        if sum(prod(shape or ()) for shape in node.shapes) > MAX_FOLDED_VALUES:
            raise Unsupported(f"with a constant result of over {MAX_FOLDED_VALUES:,} values")
        names = filter(None, node.proto.input)
        feeds = {name: tensor.values for name, tensor in zip(names, constants, strict=True)}
        try:
            with np.errstate(all="ignore"):
                arrays = ReferenceEvaluator(node.proto, opsets=dict(self.opsets)).run(None, feeds)
        except (*_FAULTS, RuntimeError, ImportError):  # its converter may know better
            return None
        if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            return None
        pairs = zip(node.proto.output, arrays, strict=False)
        return [tensors.constant(name, array) for name, array in pairs]

    def _spelled_out(self, node: Node) -> list[Value | None]:
        if (body := function_body(node, self.shared.file)) is None:
            raise Unsupported("")
        given = zip(body.input, node.inputs, strict=False)
        values = {name: value for name, value in given if value is not None}
        opsets = {**self.opsets, **{opset.domain: opset.version for opset in body.opset_import}}
        wanted = [name for place, name in enumerate(body.output) if node.wants(place)]
        inner = replace(self, opsets=opsets, values=values, owner=node)
        inner._run(body.node, wanted)
        return [inner.values.get(name) for name in body.output]

    def _misfit(self, proto: onnx.NodeProto, error: Exception) -> Misfit:
        given = [self.values.get(name) for name in proto.input]
        shapes = ", ".join(f"{t.dtype}{list(t.shape)}" for t in given if isinstance(t, Tensor))
        cause = " ".join(str(error).split())[:300].rstrip(".")
        return Misfit(
            "bad_model",
            f"The {proto.op_type} node that gives {proto.output[0]!r} cannot run on {shapes}: "
            f"{cause}. Check the sizes of the model's inputs, which come from the recipe's "
            "input_shapes or from the data. If they are right, export the model again.",
        )
