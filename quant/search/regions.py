"""Which layers to take out of 8 bits, so that time and error together are least.

Each layer is narrow or wide. It has a time for each, a tensor between the two kinds costs a
conversion, and a tensor's error goes only once every layer that touches it is wide. The best
choice is then a least cut, and comes out as whole regions.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping

from quant.api.recipe import Recipe
from quant.backends.backend import Backend, Form
from quant.backends.cost import LOOP_TURNS, cost_for
from quant.ir.graph import LayerKey, Model, Op, Tensor
from quant.ir.precision import Precision
from quant.ops.roles import multiplications, real_operands, real_results, weights_of
from quant.plan.widening import wide_scheme
from quant.search.cut import SINK, SOURCE, Network

Layers = frozenset[LayerKey]

# Times this close are within the cost model's error, and float is the more exact.
_FLOAT_DISCOUNT = 0.97
# int16 doubles a device's activations, so it is never free, even where its kernel is as quick.
_LEAST_INT16_COST = 1.25
# A file stays integer throughout unless float saves both of these.
_WORTH_SHARE, _WORTH_MICROSECONDS = 0.04, 2.0


def layer_times(
    model: Model, precisions: Mapping[Op, Precision], backend: Backend
) -> defaultdict[LayerKey, float]:
    """Microseconds for one call of every signature."""
    costs, times = cost_for(backend), defaultdict[LayerKey, float](float)
    for op, turns in _turns(model).items():
        if op.outputs and not op.trained_grid and not op.callees:
            precision = precisions[op]
            form = Form(precision.compute, "int4" if precision.weight_bits <= 4 else "int8")
            times[op.layer] += turns * costs.planned(op, form)
    return times


def _turns(model: Model) -> dict[Op, int]:
    entries = {entry.subgraph for entry in model.entries()}
    return {op: 1 if s in entries else LOOP_TURNS for s in model.subgraphs for op in s.ops}


class Regions:
    """`model` is spelled for `precisions`, and `plain` for none. Only `free` layers may widen."""

    def __init__(
        self,
        model: Model,
        precisions: Mapping[Op, Precision],
        plain: Model,
        free: Collection[LayerKey],
        recipe: Recipe,
        backend: Backend,
        quicker: Mapping[LayerKey, float] = {},
    ) -> None:
        """`quicker` has the times of layers that are to be spelled otherwise."""
        # A layer of several ops takes the scheme of the one with the most work.
        by_work = sorted(
            plain.ops(), key=lambda op: (weights_of(op) is not None, multiplications(op))
        )
        self.schemes = {op.layer: wide_scheme(op, backend) for op in by_work}
        self.narrow = {**layer_times(model, precisions, backend), **quicker}
        wide = {op: Precision.of(self.schemes[op.layer]) for op in plain.ops()}
        self.wide = dict(layer_times(plain, wide, backend))
        integer = {op.layer for op, precision in precisions.items() if precision.is_integer}
        self.layers = [
            key for key in self.narrow if key in free and key in integer and key in self.wide
        ]
        self.conversions = self._conversions(model, precisions, recipe, backend)
        self.network = Network()
        for layer in self.layers:
            if self.schemes[layer] == "w8a16":
                self.wide[layer] = max(self.wide[layer], _LEAST_INT16_COST * self.narrow[layer])
            extra = _FLOAT_DISCOUNT * self.wide[layer] - self.narrow[layer]
            self.network.add(layer, SINK, max(extra, 0))
            self.network.add(SOURCE, layer, max(-extra, 0))
        for number, (nodes, microseconds) in enumerate(self.conversions.items()):
            self.network.add(("any wide", number), ("all wide", number), microseconds)
            for node in nodes:
                self.network.add(node, ("any wide", number))
                self.network.add(("all wide", number), node)

    def _conversions(
        self, model: Model, precisions: Mapping[Op, Precision], recipe: Recipe, backend: Backend
    ) -> dict[tuple[Hashable, ...], float]:
        """What it costs if some layers do not agree. SOURCE is always wide, and SINK narrow."""
        touching: defaultdict[Tensor, dict[Hashable, None]] = defaultdict(dict)
        free, turns = set(self.layers), dict[Tensor, int]()
        for op, count in _turns(model).items():
            node = (
                SOURCE if not precisions[op].is_integer else op.layer if op.layer in free else SINK
            )
            for tensor in (*real_operands(op), *real_results(op)) if not op.callees else ():
                touching[tensor][node], turns[tensor] = None, count
        for entry in model.entries():
            for tensor in entry.subgraph.inputs:
                touching[tensor][SOURCE if recipe.ends.input == "float32" else SINK] = None
            for tensor in entry.subgraph.outputs:
                touching[tensor][SOURCE if recipe.ends.output == "float32" else SINK] = None
        costs, conversions = cost_for(backend), defaultdict[tuple[Hashable, ...], float](float)
        dtype = "int16" if backend.wide_scheme == "w8a16" else "int8"
        for tensor, nodes in touching.items():
            if len(nodes) > 1 and not tensor.is_constant:
                conversions[tuple(nodes)] += turns.get(tensor, 1) * costs.conversion(tensor, dtype)
        return conversions

    def time(self, widened: Collection[LayerKey]) -> float:
        """Of the model with these layers wide."""
        wide = {SOURCE, *widened}
        mixed = (
            cost
            for nodes, cost in self.conversions.items()
            if 0 < len(wide & {*nodes}) < len(nodes)
        )
        layers = (self.wide[key] if key in wide else time for key, time in self.narrow.items())
        return sum(layers) + sum(mixed)

    def reward(self, layers: Iterable[LayerKey], microseconds: float) -> None:
        """Make it worth so much more that all of these layers are wide."""
        group = ("group", *layers)
        if group not in self.network.spare:
            for layer in group[1:]:
                self.network.add(group, layer)
        self.network.add(SOURCE, group, microseconds)

    def require(self, layer: LayerKey, others: Iterable[LayerKey]) -> None:
        """A layer may be wide only if these are."""
        for other in sorted(others):
            self.network.add(layer, other)

    def best(self) -> list[LayerKey]:
        """The wide layers, given the rewards so far. They include those of any earlier call."""
        side = self.network.source_side()
        return [layer for layer in self.layers if layer in side]

    def faster_in_float(self) -> list[LayerKey]:
        """Those to widen for speed alone, if that is worth a file that is not all integer."""
        layers, before = self.best(), self.time(())
        saved = before - self.time(layers)
        return layers if saved > max(_WORTH_SHARE * before, _WORTH_MICROSECONDS) else []
