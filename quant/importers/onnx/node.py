"""An ONNX node as its converter sees it, and the row of the table that says how it is written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from quant.api.report import Finding
from quant.importers.onnx.builder import Builder
from quant.importers.onnx.codes import Codes
from quant.importers.onnx.files import OnnxFile
from quant.importers.onnx.refusals import Refusals, Unsupported
from quant.ir.graph import Tensor
from quant.ir.grid import Array

Value = Tensor | list[Tensor]  # a list is one of ONNX's sequences
Results = Tensor | Sequence[Value | None]


@dataclass(frozen=True)
class Converter:
    """`floats` refuses integers. `folds` leaves a node of constants to ONNX's own evaluator.

    `moves` marks ops whose results are some of their first input's values, so that they can pass
    quantized values on. `own_types` ones get inputs of 8 and 16 bits as they are, not as int32.
    """

    convert: Callable[[Builder, Node], Results]
    floats: bool = False
    folds: bool = True
    moves: bool = False
    own_types: bool = False


@dataclass
class Shared:
    """What the walks through all of a model's graphs have in common."""

    file: OnnxFile
    codes: Codes = field(default_factory=Codes)
    refusals: Refusals = field(default_factory=Refusals)
    findings: list[Finding] = field(default_factory=list)
    initializers: dict[int, tuple[object, Tensor]] = field(default_factory=dict)
    nodes: int = 0


@dataclass
class Node:
    """`shapes` and `types` are the outputs' as ONNX infers them, or None where it cannot."""

    shared: Shared
    call: Callable[..., list[Value]]  # `Walk.call`, for the graphs among its attributes
    proto: onnx.NodeProto
    schema: onnx.defs.OpSchema | None
    inputs: list[Value | None]
    attributes: Mapping[str, onnx.AttributeProto]
    wanted: list[bool]
    shapes: list[tuple[int, ...] | None]
    types: list[str | None]
    fault: Exception | None = None  # why inference failed

    @property
    def kind(self) -> str:
        return str(self.proto.op_type)

    @property
    def version(self) -> int:
        return self.schema.since_version if self.schema else 1

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self.inputs))]

    @property
    def shape(self) -> tuple[int, ...]:
        if self.shapes[0] is None:
            raise self.fault or Unsupported("whose result's shape depends on the input's values")
        return self.shapes[0]

    @property
    def dtype(self) -> str:
        return self.types[0] or self.x.dtype

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def optional(self, index: int) -> Tensor | None:
        value = self.inputs[index] if index < len(self.inputs) else None
        if isinstance(value, list):
            raise Unsupported("on a sequence")
        return value

    def input(self, index: int) -> Tensor:
        if (tensor := self.optional(index)) is None:
            raise ValueError(f"it lacks input {index}")
        return tensor

    def sequence(self, index: int = 0) -> list[Tensor]:
        if not isinstance(value := self.inputs[index], list):
            raise ValueError(f"input {index} is no sequence")
        return value

    def constant(self, index: int) -> Array:
        if not self.input(index).is_constant:
            inputs = self.schema.inputs if self.schema else []
            name = f"`{inputs[index].name}`" if index < len(inputs) else f"input {index}"
            raise Unsupported(f"whose {name} is computed as the model runs")
        return self.input(index).values

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute's value, or the default that the node's opset gives it."""
        found = self.attributes.get(name)
        if found is None and self.schema and name in self.schema.attributes:
            found = self.schema.attributes[name].default_value
        if found is None or found.type == onnx.AttributeProto.UNDEFINED:
            return default
        value = onnx.helper.get_attribute_value(found)
        if found.type == onnx.AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if isinstance(value, bytes) else value

    def numbers(self, name: str) -> list[Any]:
        """A list, maybe empty, that is an input in some opsets and an attribute in others."""
        names = [formal.name for formal in self.schema.inputs] if self.schema else []
        if name in names and self.optional(names.index(name)):
            return list(self.constant(names.index(name)).ravel().tolist())
        return list(np.ravel(self.attribute(name, [])).tolist())

    def axis(self, default: int = 0) -> int:
        return int(range(len(self.x.shape))[self.attribute("axis", default)])

    def axes(self) -> list[int]:
        return [range(len(self.x.shape))[axis] for axis in self.numbers("axes")]
