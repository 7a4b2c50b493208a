"""What an ONNX file declares. It needs no sizes, and no op to be supported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from math import prod

import onnx

from quant.api.errors import InputError
from quant.api.report import Finding
from quant.importers.onnx.files import OnnxFile
from quant.importers.onnx.pipeline import fed_inputs
from quant.importers.onnx.sizes import declared
from quant.importers.onnx.table import qualified
from quant.ir.graph import Model, Signature, Subgraph
from quant.ir.inputs import DEFAULT_SIGNATURE

_NOT_WEIGHTS = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL)  # these are shapes and masks


def declared_ends(file: OnnxFile) -> Model:
    """A model with the file's inputs and outputs, and no ops."""
    graph = file.model.graph
    inputs, outputs = (list(map(declared, ends)) for ends in (fed_inputs(graph), graph.output))
    return Model([Subgraph(inputs, outputs, [])], [Signature(DEFAULT_SIGNATURE, 0, {}, {})])


def op_counts(file: OnnxFile) -> Counter[str]:
    return Counter(qualified(node) for graph in _graphs(file.model.graph) for node in graph.node)


def parameter_count(file: OnnxFile) -> int:
    """Some exporters write weights as Constant nodes."""
    tensors = []
    for graph in _graphs(file.model.graph):
        tensors += graph.initializer
        tensors += [a.t for node in graph.node for a in node.attribute if a.HasField("t")]
    return sum(prod(t.dims) for t in tensors if t.dims and t.data_type not in _NOT_WEIGHTS)


def not_imported(error: InputError) -> Finding:
    needs_sizes = error.field == "input_shapes"
    return Finding(
        code="open_sizes" if needs_sizes else error.code,
        severity="info" if needs_sizes else "error",
        message="Its ops are checked once its open sizes are known."
        if needs_sizes
        else error.message,
        remedy="A job takes them from its data, or from the recipe's input_shapes."
        if needs_sizes
        else "A job fails so too, unless its recipe's input_shapes, inputs or outputs avoid that.",
    )


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)
