"""Finds the nodes that define an op: in the ONNX standard, or among a model's own functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import onnx

from quant.importers.onnx.files import OnnxFile
from quant.importers.onnx.node import Node
from quant.importers.onnx.table import SPELLED_OUT, qualified
from quant.importers.onnx.tensors import type_proto


def function_body(node: Node, file: OnnxFile) -> onnx.FunctionProto | None:
    """The function with the node's attributes filled in, and its absent inputs left out."""
    body = onnx.FunctionProto()
    if own := file.function(node.proto):
        body.CopyFrom(own)
        defaults = {attribute.name: attribute for attribute in own.attribute_proto}
    elif node.schema and qualified(node.proto) in SPELLED_OUT:
        body.ParseFromString(_standard(node, node.schema))
        defaults = {name: formal.default_value for name, formal in node.schema.attributes.items()}
    else:
        return None
    given = {name for name, v in zip(body.input, node.inputs, strict=False) if v is not None}
    _bind(body.node, {**defaults, **node.attributes}, set(body.input) - given)
    return body if body.node else None


def _standard(node: Node, schema: Any) -> Any:
    """The serialized function. The package's type stubs lack these methods of a schema."""
    if versions := schema.context_dependent_function_opset_versions:
        types = [onnx.TypeProto() if value is None else type_proto(value) for value in node.inputs]
        return schema.get_context_dependent_function_with_opset_version(
            min(versions), node.proto.SerializeToString(), [t.SerializeToString() for t in types]
        )
    versions = schema.function_opset_versions
    return schema.get_function_with_opset_version(min(versions)) if versions else b""


def _bind(
    nodes: Iterable[onnx.NodeProto], attributes: Mapping[str, onnx.AttributeProto], absent: set[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            _bind(attribute.g.node, attributes, absent)
            if attribute.ref_attr_name:
                name, value = attribute.name, attributes.get(attribute.ref_attr_name)
                if value is None or value.type == onnx.AttributeProto.UNDEFINED:
                    node.attribute.remove(attribute)
                else:
                    attribute.CopyFrom(value)
                    attribute.name = name
