"""Writes a plan down as an integer model, with conversions wherever two grids meet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from quant.backends.litert.in_place import with_safe_buffers
from quant.backends.litert.releases import SOURCE_VERSIONS, oldest_runtime
from quant.backends.litert.spellings import delegated, for_xnnpack
from quant.backends.litert.versions import operator_version
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Grid, code_limits
from quant.ir.options import Arithmetic, Options, Weighted
from quant.ops.common import scalar_operand
from quant.ops.lookup import as_table_of_codes
from quant.ops.registry import definition
from quant.ops.roles import (
    clamp_of,
    filter_of,
    has_role,
    integer_kernel,
    only_clamps,
    shares_grid,
    table_of,
)
from quant.plan import Plan, Step
from quant.plan.trained import unclipped
from quant.system.pages import release_pages

_RUNTIME_METADATA, _RUNTIME_BYTES = "min_runtime_version", 16  # as the converter pads it
_MIN_FLOAT16_SIZE = 32  # a smaller constant saves less than its conversion costs


def lower(model: Model, plan: Plan) -> Model:
    subgraphs = []
    for subgraph in model.subgraphs:
        lowering = Lowering(subgraph, plan)
        for op in subgraph.ops:
            lowering.add(op, plan.steps[op])
        subgraphs.append(lowering.finish())
    metadata = {key: value for key, value in model.metadata.items() if key != _RUNTIME_METADATA}
    lowered = replace(model, subgraphs=subgraphs, metadata=metadata, description="fewbits")
    if plan.backend.has_releases:
        version = SOURCE_VERSIONS[oldest_runtime(lowered)[0]]
        metadata[_RUNTIME_METADATA] = version.encode().ljust(_RUNTIME_BYTES, b"\0")
    return lowered


def _is_narrow(grid: Grid) -> bool:
    return (grid.low, grid.high) != code_limits(grid.dtype)


class Lowering:
    """Lowers one subgraph, an op at a time. `ops` is what it has written so far."""

    def __init__(self, subgraph: Subgraph, plan: Plan) -> None:
        self.source = subgraph
        self.backend = plan.backend
        self.ends = plan.ends
        self.is_trained = any(op.trained_grid for op in subgraph.ops)
        self.ops: list[Op] = []
        self.native: dict[Tensor, Tensor] = {}
        self.forms: dict[tuple[Tensor, object], Tensor] = {}
        self.inputs = [self._like(tensor, plan.ends.get(tensor)) for tensor in subgraph.inputs]
        self.native |= zip(subgraph.inputs, self.inputs, strict=True)

    def add(self, op: Op, step: Step) -> None:
        if op.trained_grid or (step.precision.is_integer and only_clamps(op)):
            self.native[op.output] = self._clamp(self.form(op.input(0), step.output), *clamp_of(op))
            return
        if step.precision.is_integer and (source := _needs_no_bound(op, step.outputs)):
            self.native[op.output] = self.form(source, step.output)
            return
        inputs = [self._operand(op, step, index) for index in range(len(op.inputs))]
        keeps_codes = shares_grid(op)
        results = [
            self._like(tensor, unclipped(grid) if grid and not keeps_codes else grid)
            for tensor, grid in zip(op.outputs, step.outputs, strict=True)
        ]
        lowered = replace(op, inputs=inputs, outputs=results, options=_options(op, step))
        for written in self._spelled(lowered, step):
            self._append(written)
        for tensor, result, grid in zip(op.outputs, results, step.outputs, strict=True):
            self.native[tensor] = self._convert(result, grid)

    def finish(self) -> Subgraph:
        outputs = [self.form(tensor, self.ends.get(tensor)) for tensor in self.source.outputs]
        # The ends keep the source's names, and every other tensor gets one of its own.
        names = {new: old.name for old, new in zip(self.source.outputs, outputs, strict=True)}
        names |= {new: old.name for old, new in zip(self.source.inputs, self.inputs, strict=True)}
        subgraph = Subgraph(self.inputs, outputs, self.ops, self.source.name)
        if self.backend.has_releases:
            subgraph.ops = with_safe_buffers(subgraph)
        taken = Counter(names.values())
        for tensor in subgraph.tensors():
            while tensor not in names and (repeats := taken[tensor.name]):
                taken[tensor.name] += 1
                tensor.name += f"/{tensor.dtype}" if repeats == 1 else f"/{repeats}"
            tensor.name = names.get(tensor, tensor.name)
            taken[tensor.name] += 1
        return subgraph

    def form(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        """A source tensor on a grid, or as it is in the source."""
        key = tensor, grid and (grid.key, grid.low, grid.high)
        if key not in self.forms:
            if tensor in self.native:
                self.forms[key] = self._convert(self.native[tensor], grid)
            else:
                self.forms[key] = self._constant(tensor, grid)
        return self.forms[key]

    def forms_of(self, tensors: Collection[Tensor]) -> set[Tensor]:
        """All that has been written so far for these source tensors."""
        forms = {form for (tensor, _), form in self.forms.items() if tensor in tensors}
        return forms | {self.native[tensor] for tensor in tensors if tensor in self.native}

    def _spelled(self, op: Op, step: Step) -> list[Op]:
        if step.precision.is_integer and (function := integer_kernel(op).tabulated):
            return as_table_of_codes(op, function)
        ops = [op] if self.backend.is_device else delegated(op, exact=self.is_trained)
        return for_xnnpack(op) if ops == [op] or any(map(self.backend.refusal, ops)) else ops

    def _operand(self, op: Op, step: Step, index: int) -> Tensor | None:
        tensor, grid, precision = op.inputs[index], step.inputs[index], step.precision
        if tensor is None:
            return None
        if precision.weights == "float16" and tensor.is_constant and tensor.is_float:
            # The GPU delegate looks up only a table that is stored as it is read.
            halves = _is_worth_halving(op, index) and not (self.backend.is_device and table_of(op))
            return self._halved(tensor) if halves else self.form(tensor, None)
        operand = self.form(tensor, grid)
        # Blocks have no DEQUANTIZE, and a lookup would convert its whole table.
        if grid and precision.is_weight_only and not grid.block and not table_of(op):
            if (operand, None) not in self.forms:
                self.forms[operand, None] = self._convert(operand, None)
            return self.forms[operand, None]
        return operand

    def _like(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        like = replace(tensor, trained=None, form_of=tensor.form_of or tensor)
        return replace(like, dtype=grid.dtype, grid=grid) if grid else like

    def _constant(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        constant = self._like(tensor, grid)
        if grid and tensor.is_constant:
            constant = constant.derived((grid.key, grid.low, grid.high), grid.encode)
            release_pages(tensor.size)
        return constant

    def _halved(self, tensor: Tensor) -> Tensor:
        if (tensor, "float16") not in self.forms:
            halved = tensor.derived("float16", lambda values: values.astype(np.float16))
            half = Tensor(tensor.name, tensor.shape, "float16", halved.weight, form_of=tensor)
            self.forms[tensor, "float16"] = self._conversion("DEQUANTIZE", half, None)
        return self.forms[tensor, "float16"]

    def _append(self, op: Op) -> Op:
        op.version = operator_version(op)
        self.ops.append(op)
        return op

    def _conversion(self, kind: str, tensor: Tensor, grid: Grid | None) -> Tensor:
        result = Tensor(
            tensor.name, tensor.shape, open_shape=tensor.open_shape, form_of=tensor.form_of
        )
        return self._append(Op(kind, [tensor], [self._like(result, grid)])).output

    def _convert(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        have = tensor.grid
        if grid is None:
            return self._conversion("DEQUANTIZE", tensor, None) if have else tensor
        if have and have.key == grid.key and grid.low <= have.low and have.high <= grid.high:
            return tensor
        if have and not self._converts(tensor, grid):
            return self._convert(self._convert(tensor, None), grid)
        if not _is_narrow(grid) or (have and _within(have, grid)):
            return self._rescale(tensor, grid)
        # Saturation clips at the bottom of one grid and then at the top of the other.
        tensor = self._convert(tensor, unclipped(grid))
        if grid.dtype == "int8":
            return self._conversion("QUANTIZE", tensor, grid)
        tensor = self._clamp(tensor, *grid.range)
        tensor.grid = grid
        return tensor

    def _converts(self, tensor: Tensor, grid: Grid) -> bool:
        """Whether QUANTIZE goes straight from the tensor's type to the grid's."""
        if {tensor.dtype, grid.dtype} == {"uint8", "int16"}:
            return False
        conversion = Op("QUANTIZE", [tensor], [self._like(tensor, grid)])
        return not (self.backend.has_releases and self.backend.refusal(conversion))

    def _rescale(self, tensor: Tensor, grid: Grid) -> Tensor:
        """QUANTIZE rounds its factor to 1/256 or its result twice, which a trained grid shows."""
        have = tensor.grid
        factor = have.step / grid.step if have and have.dtype == grid.dtype != "uint8" else 1.0
        if not self.is_trained or abs(factor - round(factor)) < 1e-5 * factor or factor > 1e4:
            return self._conversion("QUANTIZE", tensor, grid)
        code = (code_limits(grid.dtype)[1] + 1) // 2
        one = Tensor.constant(f"{tensor.name}/one", code, grid.dtype)
        one.grid = Grid.full(grid.dtype, 1 / code)
        result = self._like(replace(tensor, weight=None), grid)
        return self._append(Op("MUL", [tensor, one], [result], Arithmetic())).output

    def _clamp(self, tensor: Tensor, low: float, high: float) -> Tensor:
        """Clip to real bounds, unless the tensor's grid already ends there."""
        grid = tensor.grid
        assert grid is not None
        if low / grid.step > grid.low - grid.zero + 0.51:
            tensor = self._limit("MAXIMUM", tensor, round(low / grid.step))
        if high / grid.step < grid.high - grid.zero - 0.51:
            tensor = self._limit("MINIMUM", tensor, round(high / grid.step))
        return tensor

    def _limit(self, kind: str, tensor: Tensor, steps: int) -> Tensor:
        """Clip at so many steps from zero."""
        assert tensor.grid is not None
        bound = Tensor.constant(f"{tensor.name}/bound", tensor.grid.zero + steps, tensor.dtype)
        bound.grid = tensor.grid
        return self._append(Op(kind, [tensor, bound], [replace(tensor)])).output


def _is_worth_halving(op: Op, index: int) -> bool:
    """A bias goes with its filter: XNNPACK in LiteRT 1.2 takes both for one type."""
    filter = filter_of(op)
    places = (
        (filter.index, filter.bias) if filter and index in (filter.index, filter.bias) else (index,)
    )
    constants = [t for place in places if (t := op.optional_input(place)) and t.is_constant]
    peak = max(max(t.values.max(initial=0), -t.values.min(initial=0)) for t in constants)
    return constants[0].size >= _MIN_FLOAT16_SIZE and bool(peak <= np.finfo(np.float16).max)


def _needs_no_bound(op: Op, grids: list[Grid | None]) -> Tensor | None:
    """The live operand of a MINIMUM or MAXIMUM whose constant lies beyond the result's grid."""
    found = scalar_operand(op) if has_role(op, "bound") else None
    if found is None or grids[0] is None:
        return None
    low, high = grids[0].range
    return found[0] if (found[1] >= high if op.kind == "MINIMUM" else found[1] <= low) else None


def _within(inner: Grid, outer: Grid) -> bool:
    """Whether every value of one grid rounds to a code of the other, with no clipping."""
    slack = outer.step * 0.49
    return outer.range[0] - slack <= inner.range[0] and inner.range[1] <= outer.range[1] + slack


def _options(op: Op, step: Step) -> Options | None:
    if step.precision.compute == "int16" and definition(op).options is Arithmetic:
        return replace(op.options_as(Arithmetic), pot_scale_int16=False)
    filter, kind = filter_of(op), definition(op).options
    if filter is None or kind is None or not issubclass(kind, Weighted):
        return op.options
    dynamic = step.precision.compute == "dynamic" and step.inputs[filter.index] is not None
    return replace(op.options_as(kind), asymmetric_inputs=dynamic, bias_type="float32")
