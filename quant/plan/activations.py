"""Gives each activation a grid. Tensors that kernels tie together share one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from quant.analysis.ranges import Ranges, fits_a_grid, hull
from quant.ir.edit import Groups, sole_consumers
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Grid, Range
from quant.ir.moved_grids import MovedGrids
from quant.ir.precision import Precision
from quant.ops.roles import (
    filter_layout,
    has_role,
    integer_kernel,
    only_clamps,
    real_operands,
    real_results,
    rounds,
)
from quant.plan.trained import covering_grid, in_type, trained_activation_grid, unclipped

# A tensor in one integer type. Ops of different widths read different forms of it.
TypedTensor = tuple[Tensor, str]


class ActivationGrids:
    """The grids of one subgraph's activations, for one choice of precisions."""

    def __init__(
        self,
        subgraph: Subgraph,
        precisions: Mapping[Op, Precision],
        ranges: Ranges,
        moves: MovedGrids,
        narrow: bool,
        on_device: bool,
        pinned: Mapping[Tensor, Grid],
    ) -> None:
        self.on_device = on_device
        self.ranges = ranges
        self.narrow = narrow
        self.groups = Groups()
        # By the root of a group, like the next two.
        self.fixed = {(tensor, grid.dtype): grid for tensor, grid in pinned.items()}
        self.chosen: dict[TypedTensor, Grid | None] = {}
        self.members: defaultdict[TypedTensor, list[Tensor]] = defaultdict(list)
        self.bits: dict[TypedTensor, int] = {}
        self.symmetric: set[TypedTensor] = set()
        self.sole = sole_consumers(subgraph)
        self.written: dict[Tensor, str] = {}
        self.feeders: defaultdict[Tensor, list[TypedTensor]] = defaultdict(list)

        integer = [op for op in subgraph.ops if precisions[op].is_integer]
        self.trained = {
            op: trained_activation_grid(op.trained_grid, op.name, moves)
            for op in integer
            if op.trained_grid
        }
        self.wanted = self._wanted_by_markers(subgraph)
        for op in integer:
            self._tie(op, precisions[op])
        for output, fed in ranges.fed_back.items():
            self._close_loop(output, fed)
        for form in list(self.groups):
            self.members[self.groups.find(form)].append(form[0])

    def _wanted_by_markers(self, subgraph: Subgraph) -> dict[Tensor, Grid]:
        """The trained grid that a tensor is bound for, where nothing else sees its values."""
        wanted: dict[Tensor, Grid] = {}
        for op in reversed(subgraph.ops):
            grid = self.trained.get(op)
            if not rounds(op) and len(op.outputs) == 1:
                grid = wanted.get(op.output)
            if grid:
                wanted |= {t: grid for t in real_operands(op) if self.sole.get(t) is op}
        return wanted

    def _tie(self, op: Op, precision: Precision) -> None:
        dtype = precision.dtype
        inputs = [(tensor, dtype) for tensor in real_operands(op) if not tensor.is_constant]
        outputs = [(tensor, dtype) for tensor in real_results(op)]
        self.written |= dict(outputs)
        if op.trained_grid:
            self.fixed[self.groups.find(outputs[0])] = self.trained[op]
            return
        for form in (*inputs, *outputs):
            self.groups.find(form)
            self.bits[form] = max(self.bits.get(form, 0), precision.activation_bits)
        for form in inputs:
            if (grid := self._exact_in(form)) is not None:
                self.fixed.setdefault(self.groups.find(form), grid)
        rule = integer_kernel(op)
        if (grid := rule.output_grid(dtype)) is not None and not self._is_faint(op, dtype):
            self.fixed[self.groups.find(outputs[0])] = grid
        elif rule.shares_grid:
            self._share(op, inputs, outputs)
        elif (
            only_clamps(op)
            and inputs
            and op.input(0) in self.sole
            and not self._is_fixed(inputs[0])
        ):
            self.groups.join(inputs[0], outputs[0])
        elif has_role(op, "equality") and self.on_device and len(inputs) == 2:
            if not any(map(self._is_fixed, inputs)):  # one grid keeps equal values equal
                self.groups.join(*inputs)
        elif filter_layout(op) == "dense" and not op.input(1).is_constant:
            self.symmetric.add((op.input(1), dtype))

    def _is_faint(self, op: Op, dtype: str) -> bool:
        """Results near zero need a finer grid than the usual one, if the kernel takes any."""
        if not integer_kernel(op).any_int8_output or dtype != "int8" or self.on_device:
            return False
        span = self.ranges.of(op.output)
        return span is not None and max(-span[0], span[1]) < 0.5

    def _exact_in(self, form: TypedTensor) -> Grid | None:
        """A fixed grid that the tensor has in the other type, if this type can hold it too."""
        tensor, dtype = form
        written = self.written.get(tensor, dtype)
        grid = self.fixed.get(self.groups.find((tensor, written)))
        return in_type(grid, dtype) if grid and written != dtype else None

    def _close_loop(self, output: Tensor, fed: Tensor) -> None:
        """State that a caller feeds back is read on the grid that it was written on."""
        dtype = self.written.get(output)
        if dtype and (fed, dtype) in self.groups and not self._is_fixed((fed, dtype)):
            self.groups.join((output, dtype), (fed, dtype))

    def _is_fixed(self, form: TypedTensor) -> bool:
        return self.groups.find(form) in self.fixed

    def _share(self, op: Op, inputs: list[TypedTensor], outputs: list[TypedTensor]) -> None:
        """Join the results with each operand that loses nothing by it; the rest get converted."""
        for form in outputs[1:]:
            self.groups.join(outputs[0], form)
        constants = [(t, outputs[0][1]) for t in real_operands(op) if t.is_constant]
        fixed = [self.fixed.get(self.groups.find(form)) for form in inputs]
        one_grid = len({grid and grid.key for grid in fixed}) == 1 and not constants
        for form, grid in zip(inputs, fixed, strict=True):
            if (one_grid and grid) or len(inputs + constants) == 1:
                self.groups.join(form, outputs[0])
            elif grid is None and (form[0] in self.sole or self._spans_half(form[0], op.output)):
                self.groups.join(outputs[0], form)
            else:
                self.feeders[op.output].append(form)
        self.feeders[op.output] += constants

    def _spans_half(self, part: Tensor, whole: Tensor) -> bool:
        small, large = self.ranges.of(part), self.ranges.of(whole)
        return bool(small and large and 2 * (small[1] - small[0]) >= large[1] - large[0])

    def grid(self, tensor: Tensor, dtype: str) -> Grid | None:
        """None if neither data nor a trained grid tells the tensor's range."""
        root = self.groups.find((tensor, dtype))
        if root in self.fixed:
            return self.fixed[root]
        if root not in self.chosen:
            self.chosen[root] = None  # ends the walk, should feeders lead back here
            self.chosen[root] = self._choose(self.members[root] or [tensor], dtype)
        return self.chosen[root]

    def _choose(self, tensors: list[Tensor], dtype: str) -> Grid | None:
        wanted = [self.wanted.get(tensor) for tensor in tensors]
        if wanted[0] and all(grid is wanted[0] for grid in wanted):
            exact = in_type(wanted[0], dtype)
            if exact is not None:
                return unclipped(exact)
        spans = [span for tensor in tensors if (span := self.ranges.of(tensor))]
        spans = spans or self._fed_spans(tensors)
        if not spans or not fits_a_grid(whole := hull(*spans)):
            return None
        forms = [(tensor, dtype) for tensor in tensors]
        bits = max(self.bits.get(form, 0) for form in forms) or (8 if dtype == "int8" else 16)
        if self.ranges.choose:
            whole = self.ranges.choose(tensors, whole, 2**bits - 1)
        symmetric = not self.symmetric.isdisjoint(forms)
        return covering_grid(dtype, whole, bits, narrow=self.narrow, symmetric=symmetric)

    def _fed_spans(self, tensors: list[Tensor]) -> list[Range]:
        """With no data, moved values still lie within the grids and constants they came from."""
        spans = []
        if any(tensor not in self.written for tensor in tensors):
            return []
        for feeder, dtype in (form for tensor in tensors for form in self.feeders[tensor]):
            grid = None if feeder.is_constant else self.grid(feeder, dtype)
            span = grid.range if grid else self.ranges.of(feeder)
            if span is None:
                return []
            spans.append(span)
        return spans

    def coarsen(self, tensor: Tensor, dtype: str, step: float) -> bool:
        """Widen a tensor's grid to this step. A fixed or trained grid cannot be."""
        root, grid = self.groups.find((tensor, dtype)), self.grid(tensor, dtype)
        if root in self.fixed or grid is None or tensor in self.wanted:
            return False
        self.chosen[root] = grid.with_step(step)
        return True
