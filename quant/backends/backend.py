"""The form of a backend's table. The same rows steer a plan, and judge a written file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from quant.api.recipe import INTEGER_SCHEMES, LayerScheme, TargetName
from quant.ir.graph import Op, Tensor
from quant.ops.control import DETECTOR
from quant.ops.registry import definition
from quant.ops.roles import (
    constant_filter,
    filter_layout,
    filter_of,
    real_operands,
    real_results,
    scale_rule,
    weights_of,
)

# Says what is wrong with an op, if anything. It is asked of float ops too, which have no grids.
Limit = Callable[[Op], str | None]
Scales = Literal["tensor", "channel", "block"]

_TYPED_BY_INPUT = ("CAST", "QUANTIZE", "DEQUANTIZE", "SHAPE", DETECTOR)


class Form(NamedTuple):
    """One of an op's kernels. `weights` is the type in which its filter is stored."""

    compute: str  # the activations' type, or "dynamic"
    weights: str = ""
    scales: Scales = "tensor"

    @classmethod
    def written(cls, op: Op) -> Form:
        """The form of an op in a file."""
        tensor, filter = typed_tensor(op), filter_of(op)
        dtype = tensor.dtype if tensor else ""
        # DEQUANTIZE has no filter, but its kernels differ by the weights that it converts.
        weights = op.input(filter.index) if filter else tensor
        if weights is None or weights.grid is None:
            return cls(dtype, weights.dtype if weights else "")
        scales: Scales = (
            "block" if weights.grid.block else "channel" if weights.per_axis else "tensor"
        )
        return cls("dynamic" if dtype == "float32" else dtype, weights.dtype, scales)

    @property
    def dtype(self) -> str:
        return "float32" if self.compute == "dynamic" else self.compute


@dataclass(frozen=True)
class Only:
    """A limit on some forms of a kernel. Each field lists words, and an empty one means any."""

    limit: Limit
    compute: str = ""
    weights: str = ""
    scales: str = ""

    def fault(self, op: Op, form: Form) -> str | None:
        lists = self.compute, self.weights, self.scales
        covered = all(
            not words or word in words.split() for word, words in zip(form, lists, strict=True)
        )
        return self.limit(op) if covered else None


@dataclass(frozen=True)
class Kernel:
    """`weights` has, by the activations' type, the types that the op's filter may have.

    A star after one of those allows a scale per channel. No types means any but `lacks`.
    """

    types: tuple[str, ...]
    limits: tuple[Only, ...] = ()
    weights: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    lacks: tuple[str, ...] = ()

    def takes_weights(self, dtype: str, storage: str, per_axis: bool = False) -> bool:
        allowed = self.weights.get(dtype, ())
        return f"{storage}*" in allowed or (storage in allowed and not per_axis)

    def limited(self, *limits: Limit | Only) -> Kernel:
        added = (limit if isinstance(limit, Only) else Only(limit) for limit in limits)
        return replace(self, limits=(*self.limits, *added))


def rows(labels: str, types: str, *limits: Limit | Only, **weights: str) -> dict[str, Kernel]:
    """One kernel for several ops. Every list is given as words."""
    storages = {dtype: tuple(words.split()) for dtype, words in weights.items()}
    kernel = Kernel(tuple(types.split()), weights=storages).limited(*limits)
    return dict.fromkeys(labels.split(), kernel)


def typed_tensor(op: Op) -> Tensor | None:
    """The tensor by whose type a kernel is chosen."""
    if op.label in _TYPED_BY_INPUT or scale_rule(op) == "index":
        return op.input(0)
    if (filter := filter_of(op)) and filter.layout != "table":
        return op.input(filter.source)
    return next(iter(op.outputs or op.operands[::-1]), None)


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """The planner asks about ops of the float graph, with the type of their activations."""

    name: TargetName
    kernels: Mapping[str, Kernel]
    unlisted: Kernel | None = None  # for any other op
    is_device: bool = True  # every op must run on it, at fixed shapes
    schemes: tuple[str, ...] = (*INTEGER_SCHEMES, "float32")
    has_releases: bool = False  # a recipe's `runtime` names one
    default_io: Literal["float32", "integer"] = "integer"  # integer: the activations' type
    wide_scheme: LayerScheme = "w8a16"  # what a layer that 8 bits ruin is widened to
    looks_up_codes: bool = False  # it runs the ops that stand for a tabulated function
    is_slow: Callable[[Op], bool] = lambda op: False  # it runs, but a fallback is far faster
    needs_int16: Callable[[Op], bool] = lambda op: False  # since its int8 kernel would be wrong

    def limited(self, limits: Iterable[tuple[str, Limit | Only]]) -> Backend:
        """The same table with more limits, each after the ops that it is for."""
        kernels = dict(self.kernels)
        for labels, limit in limits:
            for label in kernels.keys() & labels.split():
                kernels[label] = kernels[label].limited(limit)
        return replace(self, kernels=kernels)

    def runs(self, op: Op, dtype: str) -> bool:
        """Whether the op has a sound kernel for this type."""
        return self.objection(op, dtype) is None

    def objection(self, op: Op, dtype: str) -> str | None:
        """Why an op of the float graph would not run with activations of this type."""
        if not real_operands(op) and not real_results(op):
            return self.refusal(op)
        kernel = definition(op).integer
        if dtype == "int8" and kernel and kernel.tabulated and self.looks_up_codes:
            return None
        if not constant_filter(op):
            return self._fault(op, Form(dtype, dtype))
        compute, storage = ("dynamic", dtype) if dtype == "float32" else (dtype, "int8")
        allowed = dtype != "float32" or self.runs_scheme("dynamic")
        per_axis = allowed and self.takes(op, Form(compute, "int8", "channel"))
        return None if per_axis else self._fault(op, Form(dtype, storage))

    def refusal(self, op: Op) -> str | None:
        """Why an op of a written file would not run."""
        return self._fault(op, Form.written(op))

    def takes(self, op: Op, form: Form) -> bool:
        """Whether an op of the float graph may be written in this form."""
        if form.compute == "float32" and form.weights.startswith("int"):
            weights = weights_of(op) or op.input(1)
            conversion = Op("DEQUANTIZE", [weights], [weights])
            converts = self._fault(conversion, form._replace(compute=form.weights)) is None
            return converts and self.runs(op, "float32")
        return self._fault(op, form) is None

    def _fault(self, op: Op, form: Form) -> str | None:
        dtype, storage = form.dtype, form.weights
        if (kernel := self.kernels.get(op.label, self.unlisted)) is None:
            return f"it has no kernel on {self.name}"
        if dtype in kernel.lacks or (kernel.types and dtype not in kernel.types):
            return f"it has no {dtype} kernel on {self.name}"
        if kernel.weights and not kernel.takes_weights(dtype, storage, form.scales != "tensor"):
            scales = " with a scale per channel" if kernel.takes_weights(dtype, storage) else ""
            return f"its {dtype} kernel on {self.name} takes no {storage} weights{scales}"
        fault = next(filter(None, (limit.fault(op, form) for limit in kernel.limits)), None)
        return fault and f"on {self.name} {fault}"

    def runs_scheme(self, scheme: str) -> bool:
        return scheme in self.schemes

    def per_axis(self, op: Op, compute: str, storage: str) -> bool:
        """Whether the op's weights, stored as `storage`, may have a scale per output channel."""
        return self.takes(op, Form(compute, storage, "channel"))

    def packs(self, op: Op, compute: str, storage: str) -> bool:
        """Whether the op's weights may be stored as int4 or int2."""
        if not (self.per_axis(op, compute, storage) or self.takes(op, Form(compute, storage))):
            return False
        # XNNPACK, which measures every file, takes a dense layer only if its rows end on a byte.
        per_byte = 2 if storage == "int4" else 4
        return filter_layout(op) != "dense" or op.input(1).shape[-1] % per_byte == 0


def never(reason: str) -> Limit:
    return lambda op: reason


def unless(test: Callable[[Op], object], reason: str) -> Limit:
    return lambda op: None if test(op) else reason


def constant(*places: int) -> Limit:
    def limit(op: Op) -> str | None:
        operands = (op.optional_input(place) for place in places)
        live = [tensor for tensor in operands if tensor and not tensor.is_constant]
        return f"{live[0].name} must be a constant" if live else None

    return limit


def max_rank(most: int) -> Limit:
    def limit(op: Op) -> str | None:
        rank = max(len(tensor.shape) for tensor in (*op.operands, *op.outputs))
        return f"it takes {most} axes at most, not {rank}" if rank > most else None

    return limit


def gives(**results: str) -> Limit:
    """For a conversion: by the operand's type, the types that the result may have."""

    def limit(op: Op) -> str | None:
        source, result = op.input(0).dtype, op.output.dtype
        allowed = source not in results or result in results[source].split()
        return None if allowed else f"it cannot turn {source} into {result}"

    return limit


def one_grid(op: Op) -> str | None:
    grids = {tensor.grid.key for tensor in (*op.operands, *op.outputs) if tensor.grid}
    return "its operands and result need one scale and zero point" if len(grids) > 1 else None
