"""Chooses the layers and tables to fit, and says why others are left to plain rounding."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from quant.analysis.tails import Profile
from quant.api.recipe import Recipe
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.methods.gptq.effort import Effort, is_float_dense
from quant.methods.gptq.installing import fit_key
from quant.methods.gptq.layers import Layer
from quant.methods.gptq.smoothing import can_smooth
from quant.methods.method import Method, Objection
from quant.methods.region import can_stream
from quant.ops.registry import definition
from quant.ops.roles import (
    constant_filter,
    filter_layout,
    has_role,
    live_operands,
    only_moves,
    table_of,
    weights_of,
)
from quant.passes.neighbours import norm_gains, skip_inputs
from quant.plan import Plan


class Selection:
    def __init__(self, model: Model, plan: Plan) -> None:
        self.model, self.steps = model, plan.steps
        lookups = set(filter(self._is_float_lookup, model.ops()))
        self.table_keys = {fit_key(op, self.steps[op]) for op in lookups}
        # Any other lookup stores the table on a grid of its own, and so shares nothing.
        read = (weights_of(op) for op in model.ops() if not table_of(op))
        self.readers = Counter(weights.weight for weights in read if weights)
        self.positive = {t for subgraph in model.subgraphs for t in _needed_positive(subgraph)}

    def tables(self, subgraph: Subgraph) -> Iterator[Op]:
        """Lookups in tables of few bits that nothing multiplies."""
        for op in filter(self._is_float_lookup, subgraph.ops):
            table, grid = op.input(1), self.steps[op].input(1)
            plain = len(table.shape) == 2 and not (table.trained or self.readers[table.weight])
            if plain and grid.per_axis and grid.num_bits < 8:
                yield op

    def layers(
        self, subgraph: Subgraph, profiles: Mapping[Tensor, Profile], effort: Effort
    ) -> Iterator[Layer]:
        places = {op: place for place, op in enumerate(subgraph.ops)}
        skips, gains = skip_inputs(subgraph), norm_gains(self.model, subgraph)
        for ops in self._groups(subgraph):
            first, steps = ops[0], [self.steps[op] for op in ops]
            alone = len(ops) == 1 and is_float_dense(first, steps[0].precision)
            layer = Layer(
                ops,
                places[first],
                most_rows=effort.rows(first, steps[0].precision),
                shares=_shares(first, profiles),
                skip=skips.get(first) if alone else None,
                looked_up=fit_key(first, steps[0]) in self.table_keys,
                has_gain=first.input(0) in gains,
            )
            # Unless it is smoothed, the rounding of a dynamic input hides what 8-bit weights gain.
            hidden = (s.precision.compute == "dynamic" and s.input(1).num_bits == 8 for s in steps)
            if not all(hidden) or can_smooth(layer, steps):
                yield layer

    def _groups(self, subgraph: Subgraph) -> list[list[Op]]:
        groups: defaultdict[object, list[Op]] = defaultdict(list)
        for op in subgraph.ops:
            if self.is_rounded(op) and not self.obstacle(op):
                step, grid = self.steps[op], self.steps[op].inputs[0]
                joins = filter_layout(op) == "dense" and fit_key(op, step) not in self.table_keys
                reads = op.input(0), op.input(1).shape[1], grid and (grid.key, grid.low, grid.high)
                groups[reads if joins else op].append(op)
        return list(groups.values())

    def is_rounded(self, op: Op) -> bool:
        """Whether the op multiplies by weights that its grid does not hold exactly."""
        filter = constant_filter(op)
        if not filter or filter.layout == "table" or not self.steps[op].inputs[filter.index]:
            return False
        weights = op.input(filter.index)
        single = weights.size == op.output.shape[-1]
        return not (single or weights.trained or op.input(filter.source).is_constant)

    def obstacle(self, op: Op) -> str | None:
        layout = filter_layout(op)
        if layout not in ("convolution", "depthwise", "dense"):
            return f"it does not fit {op.layer[1]}"
        if self.readers[op.input(1).weight] > 1:
            return "several ops multiply by the same weights"
        if op.output in self.positive:
            return "a logarithm or a root needs its results to keep their sign"
        if layout != "dense" and (op.input(0).open_shape or op.output.open_shape):
            return "the image has an open size"
        return None

    def _is_float_lookup(self, op: Op) -> bool:
        step = self.steps[op]
        quantized = filter_layout(op) == "table" and step.inputs[1] is not None
        return quantized and not step.precision.is_integer


def _needed_positive(subgraph: Subgraph) -> set[Tensor]:
    """Rounding to nearest keeps a mel filter's weights positive, and a fit does not."""
    found: set[Tensor] = set()
    for op in reversed(subgraph.ops):
        for place, tensor in enumerate(op.inputs):
            domain = definition(op).domain(op, place)
            if tensor and domain and domain.positive:
                found.add(tensor)
        passes = has_role(op, "arithmetic", "linear") or only_moves(op)
        if passes and len(live := live_operands(op)) == 1 and not found.isdisjoint(op.outputs):
            found.update(live)
    return found


def _shares(op: Op, profiles: Mapping[Tensor, Profile]) -> Array | None:
    profile = profiles.get(op.output)
    shares = profile.effect.profile if profile and not op.output.open_shape else None
    each = op.output.size // op.output.shape[-1]
    return shares if shares is not None and len(shares) == each > 1 else None


def _objections(plan: Plan, model: Model, recipe: Recipe) -> Iterator[Objection]:
    entries, selection = {entry.subgraph for entry in model.entries()}, Selection(model, plan)
    found: defaultdict[str, list[Op]] = defaultdict(list)
    for subgraph in model.subgraphs:
        streams = subgraph in entries and can_stream(subgraph)
        for op in filter(selection.is_rounded, subgraph.ops):
            if reason := selection.obstacle(op) if streams else "the graph has a loop or state":
                found[reason].append(op)
    for reason, ops in found.items():
        yield Objection(reason, "Those weights were rounded to the nearest code.", ops)


GPTQ = Method("GPTQ with bias correction", _objections)
