"""The graph type. Tensors and ops are compared by identity, so they serve as dictionary keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, TypeVar

import numpy as np

from quant.api.report import Finding
from quant.ir.grid import Array, Grid, TrainedGrid, TrainedWeights
from quant.ir.options import Activation, Fused, Options
from quant.ir.weights import Weight

Shape = tuple[int, ...]
Original = Callable[[Sequence[Array]], list[Array]]
LayerKey = tuple[str, str]  # the name and the type by which users know an op
_Options = TypeVar("_Options", bound=Options)


@dataclass(eq=False, repr=False)
class Tensor:
    """`dtype` is the schema's type name in lower case."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    weight: Weight | None = None  # int4 and int2 codes are unpacked to int8; strings are raw bytes
    grid: Grid | None = None
    trained: TrainedWeights | None = None
    open_shape: tuple[int, ...] | None = None  # the shape, with -1 where a size may change
    is_variable: bool = False
    sparsity: Any = None
    step_of: Tensor | None = None  # in an unrolled loop, the tensor of the body that this repeats
    form_of: Tensor | None = None  # in a lowered model, the float tensor that this stands for

    @classmethod
    def constant(cls, name: str, values: Any, dtype: str = "float32") -> Tensor:
        data = np.asarray(values, dtype)
        return cls(name, data.shape, dtype, Weight(data))

    def with_values(self, values: Array) -> Tensor:
        """A constant in this one's place, with a buffer of its own."""
        return replace(self, shape=values.shape, weight=Weight(values))

    @property
    def values(self) -> Array:
        assert self.weight is not None, f"{self.name} is not a constant"
        return self.weight.values

    @property
    def is_constant(self) -> bool:
        return self.weight is not None

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    def derived(self, key: Hashable, compute: Callable[[Array], Array]) -> Tensor:
        """Like `with_values`, and those who derive a constant with one key share the result."""
        assert self.weight is not None, f"{self.name} is not a constant"
        weight = self.weight.derived(key, compute)
        return replace(self, shape=weight.values.shape, weight=weight)

    @property
    def per_axis(self) -> bool:
        return self.grid is not None and self.grid.per_axis

    @property
    def is_static(self) -> bool:
        """Whether it has axes, all of a known size above zero."""
        return self.open_shape is None and bool(self.shape) and self.size > 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    def __repr__(self) -> str:
        return f"<{self.name} {self.dtype}{list(self.shape)}>"


@dataclass(eq=False)
class Op:
    """`kind` is the builtin's name or CUSTOM. `quant.ops` has all that is known of each kind.

    An op with a `trained_grid` marks where a fake-quant node stood. It is never written to a file.
    """

    kind: str
    inputs: list[Tensor | None]  # None is an optional operand that is left out
    outputs: list[Tensor]
    options: Options | None = None
    custom_code: str | None = None
    custom_options: bytes | None = None
    intermediates: list[Tensor] = field(default_factory=list)
    version: int = 1
    origin: LayerKey | None = None  # the `layer` of the source op that a rewrite replaced
    callees: tuple[int, ...] = ()  # a loop's condition and body, or a branch's two sides
    trained_grid: TrainedGrid | None = None

    @classmethod
    def marker(cls, source: Tensor, result: Tensor, grid: TrainedGrid) -> Op:
        return cls("FAKE_QUANT", [source], [result], trained_grid=grid)

    def options_as(self, kind: type[_Options]) -> _Options:
        """The options, or the defaults if the op has none of this kind."""
        return self.options if isinstance(self.options, kind) else kind()

    @property
    def layer(self) -> LayerKey:
        return self.origin or (self.name, self.label)

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for copies of an op."""
        return self.kind, self.options, self.callees, *self.inputs, *self.outputs

    @property
    def name(self) -> str:
        return self.outputs[0].name if self.outputs else self.kind

    @property
    def label(self) -> str:
        return self.custom_code or self.kind

    @property
    def activation(self) -> Activation:
        """The one that is fused into the op."""
        return self.options.activation if isinstance(self.options, Fused) else "NONE"

    @property
    def output(self) -> Tensor:
        return self.outputs[0]

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    def input(self, index: int) -> Tensor:
        tensor = self.inputs[index]
        assert tensor is not None, f"{self.kind} {self.name} lacks input {index}"
        return tensor

    def optional_input(self, index: int | None) -> Tensor | None:
        return self.inputs[index] if index is not None and index < len(self.inputs) else None


@dataclass(eq=False)
class Subgraph:
    """Ops in the order in which they run. It holds the tensors that they and its ends name."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    ops: list[Op]
    name: str = "main"

    def tensors(self) -> list[Tensor]:
        used = (t for op in self.ops for t in (*op.operands, *op.intermediates, *op.outputs))
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs]))

    def producers(self) -> dict[Tensor, Op]:
        return {tensor: op for op in self.ops for tensor in op.outputs}

    def consumers(self) -> defaultdict[Tensor, list[Op]]:
        consumers: defaultdict[Tensor, list[Op]] = defaultdict(list)
        for op in self.ops:
            for tensor in dict.fromkeys(op.operands):
                consumers[tensor].append(op)
        return consumers


@dataclass
class Signature:
    """Names for a subgraph's ends, each mapped to a position in its inputs or outputs."""

    key: str | None
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


@dataclass(frozen=True, eq=False)
class Entry:
    """A way to call a model. The names are in the order of the subgraph's inputs and outputs."""

    key: str | None
    index: int
    subgraph: Subgraph
    input_names: list[str]
    output_names: list[str]


@dataclass(eq=False)
class Model:
    """A .tflite model in memory."""

    subgraphs: list[Subgraph]
    signatures: list[Signature] = field(default_factory=list)
    metadata: dict[str, bytes] = field(default_factory=dict)
    description: str = ""
    appended: bytes = b""  # a zip archive after the flatbuffer: labels, vocabularies

    def ops(self) -> Iterator[Op]:
        return (op for subgraph in self.subgraphs for op in subgraph.ops)

    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(t for subgraph in self.subgraphs for t in subgraph.tensors()))

    def entries(self) -> list[Entry]:
        """One entry per subgraph that users call: the first, and those with a signature."""
        named = {0: Signature(None, 0, {}, {})}
        named |= {signature.subgraph: signature for signature in reversed(self.signatures)}
        return [self._entry(named[index]) for index in sorted(named)]

    def _entry(self, signature: Signature) -> Entry:
        def names(positions: dict[str, int], tensors: list[Tensor]) -> list[str]:
            by_position = {position: name for name, position in positions.items()}
            return [by_position.get(index, tensor.name) for index, tensor in enumerate(tensors)]

        subgraph = self.subgraphs[signature.subgraph]
        inputs = names(signature.inputs, subgraph.inputs)
        outputs = names(signature.outputs, subgraph.outputs)
        return Entry(signature.key, signature.subgraph, subgraph, inputs, outputs)


@dataclass(eq=False)
class Source:
    """A user's model as a graph, whatever format it came in."""

    model: Model
    format: str
    tflite_bytes: int
    trained_grids: list[TrainedGrid] = field(default_factory=list)  # attached to the graph or not
    findings: list[Finding] = field(default_factory=list)
    # Runs the user's file on its own runtime, with the ends of the first entry. Results are then
    # judged against that, so that a fault in the import shows.
    original: Original | None = None
