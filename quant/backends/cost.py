"""How long an op takes on a backend, from its sizes and a table that benchmarks.costs fits.

No job consults a clock, so the same inputs give the same file on a busy machine.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib import resources
from math import prod

import msgspec

from quant.backends.backend import Backend, Form
from quant.ir.graph import Model, Op, Tensor
from quant.ir.options import Pool2D, Reducer
from quant.ops.common import axes_of
from quant.ops.roles import (
    filter_of,
    has_role,
    is_elementwise,
    multiplications,
    only_clamps,
    only_moves,
    weight_axis,
    weights_of,
)

# What `work` counts. A table has the microseconds that one of each takes.
WORK = ("calls", "multiplications", "values", "weights", "rows")
# Kernels work on whole tiles of output and input channels (XNNPACK's nr and kr).
_OUTPUT_TILE, _INPUT_TILE = 16, 4
_ANY_OP = "*"
LOOP_TURNS = 32  # taken for any loop: about the length of a short sequence
SPELLED = "spelled"  # after an op's name: as lowering writes it for XNNPACK


class Rates(msgspec.Struct, frozen=True):
    """A kernel's microseconds for each kind of work, and whether XNNPACK runs it."""

    microseconds: tuple[float, ...]
    delegated: bool = True


class Table(msgspec.Struct, frozen=True):
    """`kernels` is by `kernel_name`. An op outside the delegate also costs a `handover`."""

    measured_on: str
    handover: float
    kernels: dict[str, Rates]


def work(op: Op) -> tuple[int, ...]:
    """The op's amount of each kind in WORK."""
    results = sum(tensor.size for tensor in op.outputs)
    if not all(tensor.size for tensor in (*op.operands, op.output)):
        return 1, 0, 0, 0, 0
    filter, width = filter_of(op), max(op.output.shape[-1:], default=1)
    live = [tensor.size for tensor in op.operands if not tensor.is_constant]
    if filter is None or filter.layout == "table":
        picks = only_moves(op) and not isinstance(op.options, Reducer | Pool2D)
        read = min(sum(live), results) if picks else sum(live)
        # A broadcast starts its loop anew for each row.
        broadcasts = is_elementwise(op) and any(1 < t.size < results for t in op.operands)
        rows = results // width * (broadcasts or has_role(op, "softmax"))
        return 1, 0, read + results, 0, results if _reduces_rows(op) else rows
    weights = op.input(filter.index)
    channels = weights.shape[weight_axis(op, filter)]
    depth = _INPUT_TILE if filter.layout == "depthwise" else op.input(filter.source).shape[-1]
    products = multiplications(op) * _waste(channels, _OUTPUT_TILE) * _waste(depth, _INPUT_TILE)
    if filter.layout == "transposed":  # most taps of a spread input meet zeros
        products *= prod(op.input(filter.source).shape[1:3]) / prod(op.output.shape[1:3])
    return 1, int(products), sum(live) + results, weights.size, results // width


def _reduces_rows(op: Op) -> bool:
    reduces = isinstance(op.options, Reducer) and op.input(1).is_constant
    return reduces and len(op.input(0).shape) - 1 in axes_of(op)


def _waste(count: int, tile: int) -> float:
    return -(-count // tile) * tile / max(count, 1)


def kernel_name(label: str, form: Form) -> str:
    packed = form.weights in ("int4", "int2") and form.compute != "float32"
    return f"{label} {form.compute}{' int4' * packed}"


@dataclass(frozen=True)
class CostModel:
    """All costs are in microseconds."""

    table: Table
    in_float: bool = False  # every op computes in float, and an integer one rounds its result too

    def rates(self, label: str, form: Form) -> Rates:
        """A kernel that was not measured is taken for a typical one of its type."""
        plain = form._replace(weights="")
        wanted = (label, form), (label, plain), (_ANY_OP, plain)
        found = (self.table.kernels.get(kernel_name(*kernel)) for kernel in wanted)
        return next(filter(None, found), self.table.kernels[f"{_ANY_OP} int8"])

    def of(self, op: Op, form: Form) -> float:
        if self.in_float and not has_role(op, "conversion"):
            rounding = 2 * self.conversion(op.output, "int8") if form.dtype != "float32" else 0.0
            return self._priced(self.rates(op.label, Form("float32")), work(op)) + rounding
        return self._priced(self.rates(op.label, form), work(op))

    def planned(self, op: Op, form: Form) -> float:
        """An op of the float graph, as lowering would write it in this form."""
        if form.compute == "dynamic" and not weights_of(op):
            form = Form("float32")
        if only_clamps(op) and form.dtype != "float32":
            return self.conversion(op.output, form.dtype)
        spelled = self.table.kernels.get(kernel_name(f"{op.label} {SPELLED}", Form(form.compute)))
        return (
            self._priced(spelled, work(op)) if spelled and not self.in_float else self.of(op, form)
        )

    def conversion(self, tensor: Tensor, dtype: str) -> float:
        """Between this integer type and a wider one, either way."""
        amounts, form = (1, 0, 2 * tensor.size, 0, 0), Form(dtype)
        return (
            sum(self._priced(self.rates(k, form), amounts) for k in ("QUANTIZE", "DEQUANTIZE")) / 2
        )

    def _priced(self, rates: Rates, amounts: tuple[int, ...]) -> float:
        kernel = sum(
            rate * amount for rate, amount in zip(rates.microseconds, amounts, strict=True)
        )
        return kernel + self.table.handover * (not rates.delegated)

    def by_op(self, model: Model, index: int = 0) -> Counter[str]:
        """One call of a file's subgraph, by the type of op. A branch counts as taken."""
        costs: Counter[str] = Counter()
        for op in model.subgraphs[index].ops:
            for callee in op.callees:
                turns = LOOP_TURNS if has_role(op, "loop") else 1
                costs.update({key: turns * n for key, n in self.by_op(model, callee).items()})
            if (
                op.outputs
                and not op.callees
                and not all(tensor.is_constant for tensor in op.operands)
            ):
                costs[op.label] += self.of(op, written_form(op))  # type: ignore[assignment]
        return costs


def written_form(op: Op) -> Form:
    """A conversion goes by its wider integer type."""
    if not has_role(op, "conversion"):
        return Form.written(op)
    return Form("int16" if "int16" in (op.input(0).dtype, op.output.dtype) else "int8")


@cache
def cost_for(backend: Backend) -> CostModel:
    """No GPU could be timed, so its ops cost what they do in float on a CPU."""
    on_gpu = backend.name == "litert-gpu"
    name = "litert" if on_gpu else backend.name
    content = resources.files(__package__).joinpath("costs", f"{name}.json").read_bytes()
    return CostModel(msgspec.json.decode(content, type=Table), on_gpu)
