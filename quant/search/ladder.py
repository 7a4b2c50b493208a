"""Orders the ways to spend bytes and time on accuracy, best value first."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from quant.analysis.budget import op_cost
from quant.api.recipe import LayerScheme, Override, Recipe, name_pattern
from quant.backends.backend import Backend
from quant.evaluate.diagnosis.sources import ErrorSource
from quant.ir.graph import LayerKey, Op, Tensor
from quant.ops.registry import OPS, definition, layer_definition
from quant.ops.roles import constant_filter, filter_of, gives_probabilities, has_role, table_of
from quant.plan import Plan
from quant.plan.widening import ops_around, wide_scheme

_FOUR_BIT_ERROR = 200.0  # (127 / 7)^2, less what clipping the largest weights wins back
_BYTES_OVER_TIME = 3.0  # a percent of the file weighs as much as this many of the run time
_BODY_ERROR = 10.0


@dataclass(frozen=True)
class Rung:
    """Each layer's scheme and weight bits where they differ from the recipe's, and estimates."""

    changes: dict[LayerKey, tuple[LayerScheme, int | None]]
    error: float
    weight_bytes: float

    def overrides(self) -> tuple[Override, ...]:
        return tuple(
            Override(match=name_pattern(name), op=kind, scheme=scheme, num_bits=bits)
            for (name, kind), (scheme, bits) in self.changes.items()
        )


def build_ladder(
    plan: Plan, sources: list[ErrorSource], recipe: Recipe, target: Backend, narrow: bool
) -> list[Rung]:
    """Rungs from the smallest file to the most exact. Without `narrow`, the first is the plan."""
    ladder = _Ladder(plan, sources, recipe, target)
    if narrow:
        ladder.climb_from_four_bits()
    ladder.widen()
    return ladder.rungs


class _Ladder:
    def __init__(
        self, plan: Plan, sources: list[ErrorSource], recipe: Recipe, target: Backend
    ) -> None:
        self.plan = plan
        self.recipe = recipe
        self.target = target
        settled = {op.layer for op in plan.steps if any(o.fits(op.layer) for o in recipe.overrides)}
        self.free = [op for op in plan.steps if op.layer not in settled]
        self.weight_errors = {s.op: s.error for s in sources if s.kind == "weights"}
        self.tensor_errors: defaultdict[Tensor, float] = defaultdict(float)
        for source in sources:
            if source.kind != "weights":
                self.tensor_errors[source.tensor] += source.error
        self.sizes = {op: op.input(1).size for op in plan.steps if constant_filter(op)}
        self.bits = {op: g.num_bits for op in self.sizes if (g := plan.steps[op].inputs[1])}
        self.changes: dict[LayerKey, tuple[LayerScheme, int | None]] = {}
        self.error = sum(source.error for source in sources)
        # Nothing is estimated inside a loop or a branch, which likely does most of the work.
        self.unrated = self._in_bodies()
        self.body_error = _BODY_ERROR * max(self.error, 1e-9) if self.unrated else 0.0
        self.error += self.body_error
        self.bytes = sum(size * self.bits.get(op, 32) / 8 for op, size in self.sizes.items())
        self.bytes += sum(
            table.size for op in plan.steps if not filter_of(op) and (table := table_of(op))
        )
        self.rungs: list[Rung] = []

    def _in_bodies(self) -> dict[Op, None]:
        if not any(has_role(op, "loop", "branch") for op in self.plan.steps):
            return {}
        return {
            op: None
            for op in self.free
            if self.plan.steps[op].precision.dtype == "int8"
            and self.tensor_errors.keys().isdisjoint((*op.operands, *op.outputs))
        }

    def _mark(self) -> None:
        self.rungs.append(Rung(dict(self.changes), max(self.error, 1e-12), self.bytes))

    def _set_bits(self, op: Op, bits: int) -> None:
        error = self.weight_errors[op] * _FOUR_BIT_ERROR ** ((self.bits[op] - bits) / 4)
        self.error += error - self.weight_errors[op]
        self.bytes += self.sizes[op] * (bits - self.bits[op]) / 8
        self.weight_errors[op], self.bits[op] = error, bits

    def climb_from_four_bits(self) -> None:
        def choose(op: Op, bits: int) -> None:
            self._set_bits(op, bits)
            scheme = self.recipe.scheme
            if scheme in ("w8a8", "w4a8"):
                scheme = "w4a8" if bits == 4 else "w8a8"
            self.changes[op.layer] = scheme, None if scheme in ("w8a8", "w4a8") else bits  # type: ignore[assignment]
            if bits == planned[op]:
                del self.changes[op.layer]

        ops = [op for op in self.free if self._narrows(op)]
        planned = {op: self.bits[op] for op in ops}
        for op in ops:
            choose(op, 4)
        for op in sorted(ops, key=lambda op: -self.weight_errors[op] / self.sizes[op]):
            self._mark()
            choose(op, 8)

    def _narrows(self, op: Op) -> bool:
        source = layer_definition(op)
        own = has_role(op, "bulk weights") and (
            source is definition(op) or source.table is not None
        )
        dtype = self.plan.steps[op].precision.dtype
        return (
            own
            and op in self.weight_errors
            and not op.input(1).trained
            and self.target.packs(op, dtype, "int4")
        )

    def widen(self) -> None:
        self._mark()
        costs: Counter[LayerKey] = Counter()
        for op in self.plan.steps:
            costs[op.layer] += op_cost(op)
        time = costs.total()
        moves: list[tuple[float, float, list[Op], Op | None]] = []
        activations = self._activation_moves()
        if self._is_faster_dynamic(costs):
            everything = [op for _, ops in activations for op in ops]
            moves.append((float("inf"), sum(error for error, _ in activations), everything, None))
            activations = []
        for error, ops in activations:
            cost = sum(costs[layer] for layer in {op.layer for op in ops}) / time
            moves.append((error / (cost + 0.002), error, ops, None))
        if self.target.runs_scheme("float16"):
            for op in (op for op in self.free if self.weight_errors.get(op)):
                cost = costs[op.layer] / time + _BYTES_OVER_TIME * self.sizes[op] / self.bytes
                moves.append(
                    (self.weight_errors[op] / (cost + 0.002), self.weight_errors[op], [], op)
                )
        for _, error, ops, halved in sorted(moves, key=lambda move: -move[0]):
            self.error -= error
            before = dict(self.changes)
            for op in ops:
                if self.changes.get(op.layer, ("",))[0] != "float16":
                    self.changes[op.layer] = self._wide(op), None
            if halved is not None:
                self.changes[halved.layer] = "float16", None
                self.bytes += self.sizes[halved] * (16 - self.bits[halved]) / 8
            if self.changes == before:
                self.rungs.pop()
            self._mark()

    def _is_faster_dynamic(self, costs: Counter[LayerKey]) -> bool:
        """XNNPACK has no int8 attention, so a transformer is fastest with no 8-bit activation."""
        layouts = Counter[str]()
        for (_, kind), cost in costs.items():
            if kind in OPS and (filter := OPS[kind].filter):
                layouts[filter.layout] += cost
        weighs = any(map(gives_probabilities, self.plan.steps))
        attends = bool(layouts["batched"]) and weighs and not self.unrated
        dense = layouts["dense"] > 4 * (layouts["convolution"] + layouts["depthwise"])
        return attends and dense and self.target.wide_scheme == "dynamic"

    def _activation_moves(self) -> list[tuple[float, list[Op]]]:
        """For each set of tensors with the same codes: their error, and the ops around them."""
        around, free = ops_around(self.plan), set(self.free)
        moves: dict[int, tuple[float, list[Op]]] = {}
        for tensor, error in self.tensor_errors.items():
            if ops := [op for op in around.get(tensor, ()) if op in free]:
                key = id(around[tensor])
                moves[key] = error + moves.get(key, (0.0,))[0], ops
        bodies = [(self.body_error, list(self.unrated))] if self.unrated else []
        return [*moves.values(), *bodies]

    def _wide(self, op: Op) -> LayerScheme:
        return "w8a16" if op in self.unrated else wide_scheme(op, self.target)
