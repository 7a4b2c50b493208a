"""Orders the ways to spend bytes and time on accuracy, best value first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from quant.api.recipe import LayerScheme, Override, name_pattern
from quant.evaluate.diagnosis.sources import DYNAMIC_SHARE, ErrorSource
from quant.ir.graph import LayerKey, Op, Tensor
from quant.ir.precision import Precision
from quant.ops.registry import layer_definition
from quant.ops.roles import constant_filter, has_role, table_of
from quant.plan.widening import ops_around
from quant.search.fastest import free_layers, may_use_float, quicker_converted
from quant.search.gates import Gates
from quant.search.quantizer import Candidate, Quantizer
from quant.search.regions import Layers, Regions, layer_times

_FOUR_BIT_ERROR = 200.0  # (127 / 7)^2, less what clipping the largest weights wins back
_BYTES_OVER_TIME = 3.0  # a percent of the file weighs as much as this many of the run time
_BODY_ERROR = 10.0
# The sweep's price of error: at first all of it is worth this share of the run time.
_FIRST_PRICE, _PRICE_STEP, _PRICES = 0.002, 1.3, 70
_INT8_LEVELS = 255
_INT8_SCHEMES: dict[int, LayerScheme] = {8: "w8a8", 4: "w4a8"}  # by the bits of their weights


@dataclass(frozen=True)
class Rung:
    """Each layer's scheme and weight bits where they differ from the recipe's, and estimates.

    `bare_gates` are the swishes that do without the filter that lets them be equalized.
    """

    changes: dict[LayerKey, tuple[LayerScheme, int | None]]
    error: float
    weight_bytes: float
    bare_gates: tuple[LayerKey, ...] = ()

    def overrides(self) -> tuple[Override, ...]:
        def layer(key: LayerKey) -> partial[Override]:
            return partial(Override, match=name_pattern(key[0]), op=key[1])

        changed = (layer(key)(scheme=s, num_bits=bits) for key, (s, bits) in self.changes.items())
        return *changed, *(layer(key)(scheme="w8a8", gate_filter=False) for key in self.bare_gates)


def build_ladder(
    quantizer: Quantizer, draft: Candidate, sources: list[ErrorSource], narrow: bool
) -> list[Rung]:
    """Rungs up to the most exact file: from the smallest if `narrow`, or else from the fastest."""
    ladder = _Ladder(quantizer, draft, sources, fastest=not narrow)
    if narrow:
        ladder.climb_from_four_bits()
    ladder.widen()
    return ladder.rungs


def fastest_rung(quantizer: Quantizer, draft: Candidate) -> Rung:
    """The first rung, which needs no estimate of any error."""
    return _Ladder(quantizer, draft, [], fastest=True).rung()


class _Ladder:
    def __init__(
        self, quantizer: Quantizer, draft: Candidate, sources: list[ErrorSource], fastest: bool
    ) -> None:
        self.draft, self.backend = draft, quantizer.target
        plan, model, recipe = draft.plan, draft.model, draft.recipe
        self.scheme = Precision.of(recipe.scheme).scheme
        self.precisions = {op: step.precision for op, step in plan.steps.items()}
        free = free_layers(model, recipe)
        self.free = [op for op in plan.steps if op.layer in free]
        self.weight_errors = {s.op: s.error for s in sources if s.kind == "weights"}
        self.tensor_errors: defaultdict[Tensor, float] = defaultdict(float)
        for source in sources:
            if source.kind != "weights":
                self.tensor_errors[source.tensor] += source.error
        self.sizes = {op: op.input(1).size for op in plan.steps if constant_filter(op)}
        self.bits = {op: g.num_bits for op in self.sizes if (g := plan.steps[op].inputs[1])}
        self.bytes = sum(size * self.bits.get(op, 32) / 8 for op, size in self.sizes.items())
        self.bytes += sum(
            table.size for op in plan.steps if op not in self.sizes and (table := table_of(op))
        )
        self.changes: dict[LayerKey, tuple[LayerScheme, int | None]] = {}
        self.rungs: list[Rung] = []

        plain = quantizer.legalizer.legalized({})
        may_bare = fastest and not recipe.activations.num_bits
        self.gates = Gates(draft, plain, free if may_bare else (), self.backend)
        self.gate_errors = dict.fromkeys(self.gates.filters, 0.0)  # of those that are still bare
        self.regions = Regions(
            model, self.precisions, plain, free, recipe, self.backend, self.gates.bare_times
        )
        self.group_errors: dict[Layers, float] = {}
        self.dynamic_errors: dict[LayerKey, float] = {}
        if fastest and may_use_float(model, recipe, self.backend):
            self._widen_layers(self.regions.faster_in_float())
            dynamic = [op for op in self.free if self.precisions[op].compute == "dynamic"]
            converted = quicker_converted(dynamic, self.backend).items()
            self.changes |= {key: (scheme, recipe.weights.num_bits) for key, scheme in converted}

    def rung(self) -> Rung:
        error = sum(self.weight_errors.values())
        error += sum(e for layers, e in self.group_errors.items() if not self._are_wide(layers))
        error += sum(e for layer, e in self.dynamic_errors.items() if self._is_dynamic(layer))
        bare = {layer: e for layer, e in self.gate_errors.items() if layer not in self.changes}
        return Rung(
            dict(self.changes), max(error + sum(bare.values()), 1e-12), self.bytes, (*bare,)
        )

    def _mark(self) -> None:
        rung = self.rung()
        last = self.rungs[-1] if self.rungs else None
        if last is None or (rung.changes, rung.bare_gates) != (last.changes, last.bare_gates):
            self.rungs.append(rung)

    def _are_wide(self, layers: Layers) -> bool:
        return bool(layers) and not any(map(self._is_int8, layers))

    def _scheme(self, layer: LayerKey) -> LayerScheme:
        return self.changes[layer][0] if layer in self.changes else self.scheme

    def _is_int8(self, layer: LayerKey) -> bool:
        return self._scheme(layer) in _INT8_SCHEMES.values()

    def _is_dynamic(self, layer: LayerKey) -> bool:
        return self._scheme(layer) == "dynamic"

    def _widen_layers(self, layers: list[LayerKey]) -> None:
        for layer in layers:
            if self._is_int8(layer) or self._scheme(layer) == self.scheme:
                self._change(layer, self.regions.schemes[layer])

    def _change(self, layer: LayerKey, scheme: LayerScheme) -> None:
        """Its weights keep their bits."""
        bits = (
            self.changes[layer][1] if layer in self.changes else self.draft.recipe.weights.num_bits
        )
        self.changes[layer] = scheme, bits

    def _set_bits(self, op: Op, bits: int) -> None:
        self.weight_errors[op] *= _FOUR_BIT_ERROR ** ((self.bits[op] - bits) / 4)
        self.bytes += self.sizes[op] * (bits - self.bits[op]) / 8
        self.bits[op] = bits

    def climb_from_four_bits(self) -> None:
        def choose(op: Op, bits: int) -> None:
            self._set_bits(op, bits)
            if bits == planned[op]:
                self.changes.pop(op.layer, None)
            elif self.scheme in _INT8_SCHEMES.values():
                self.changes[op.layer] = _INT8_SCHEMES[bits], None
            else:
                self.changes[op.layer] = self.scheme, bits

        self._estimate()
        ops = [op for op in self.free if self._narrows(op)]
        planned = {op: self.bits[op] for op in ops}
        for op in ops:
            choose(op, 4)
        for op in sorted(ops, key=lambda op: -self.weight_errors[op] / self.sizes[op]):
            self._mark()
            choose(op, 8)

    def _narrows(self, op: Op) -> bool:
        layer = layer_definition(op)
        own = has_role(op, "bulk weights") and bool(layer.filter or layer.table is not None)
        return (
            own
            and not self.draft.recipe.weights.num_bits
            and op in self.weight_errors
            and not op.input(1).trained
            and self.backend.packs(op, self.precisions[op].compute, "int4")
        )

    def widen(self) -> None:
        """Raise the price of error step by step, and at each take all that has become worth it."""
        self._estimate()
        self._mark()
        time = self.regions.time(()) + 1e-9
        first = _FIRST_PRICE * time / self.rung().error
        moves = sorted(self._moves(time), key=lambda move: -move[0])
        paid = 0.0
        for price in first * _PRICE_STEP ** np.arange(_PRICES):
            for layers, error in self.group_errors.items():
                if layers and not self._are_wide(layers):
                    self.regions.reward(sorted(layers), (price - paid) * error)
            paid = price
            while moves and moves[-1][0] <= price:
                moves.pop()[1]()
                self._mark()
            self._widen_if_it_gains(self.regions.best())
        self._widen_layers(self.regions.layers)
        for _, move in reversed(moves):
            move()
        self._mark()

    def _widen_if_it_gains(self, layers: list[LayerKey]) -> None:
        """The cut also has layers that are a little faster wide. Those make no rung alone."""
        if all(self._scheme(layer) != self.scheme and not self._is_int8(layer) for layer in layers):
            return
        before, error = dict(self.changes), self.rung().error
        self._widen_layers(layers)
        if self.rung().error < error:
            self._mark()
        else:
            self.changes = before

    def _estimate(self) -> None:
        """Fill in what each region, bare gate and dynamic layer adds to the error."""
        if self.group_errors:
            return
        around, free = ops_around(self.draft.plan), set(self.regions.layers)
        errors = defaultdict[Layers, float](float, {Layers(): 0.0})
        for tensor, error in self.tensor_errors.items():
            errors[Layers(op.layer for op in around.get(tensor, ())) & free] += error
        # Nothing is estimated inside a loop or a branch, which likely does most of the work.
        bodies = set(self.draft.model.subgraphs) - {e.subgraph for e in self.draft.model.entries()}
        if inside := Layers(op.layer for body in bodies for op in body.ops) & free:
            known = sum(errors.values()) + sum(self.weight_errors.values())
            errors[inside] += _BODY_ERROR * max(known, 1e-9)
        self.group_errors = dict(errors)
        for layer in self.gates.filters:
            bare = self.gates.bare_errors(layer, self.tensor_errors)
            self.gate_errors[layer] = sum(bare.values())
            # A wide gate has no filter either, so what needs one must widen with it.
            needy = (t for t, error in bare.items() if error > self.tensor_errors.get(t, 0.0))
            self.regions.require(
                layer, {op.layer for t in needy for op in around.get(t, ())} & free
            )
        profiles = self.draft.calibration.scaled_profiles(self.draft.factors)
        for op in self.free if self.backend.runs_scheme("weight-only") else ():
            filter = constant_filter(op)
            if (
                filter
                and (seen := profiles.get(op.input(filter.source)))
                and op in self.weight_errors
            ):
                error = DYNAMIC_SHARE * seen.rounding_error(np.ptp(seen.span) / _INT8_LEVELS)
                self.dynamic_errors[op.layer] = self.dynamic_errors.get(op.layer, 0.0) + error
                if self.precisions[op].compute == "dynamic":  # its weights' error counts it
                    self.weight_errors[op] = max(self.weight_errors[op] - error, 0.0)

    def _moves(self, time: float) -> Iterator[tuple[float, Callable[[], object]]]:
        """Changes to single layers, each with the price of error from which it pays."""
        model, least = self.draft.model, _FIRST_PRICE * time
        for layer, error in self.gate_errors.items():
            cost = max(self.gates.filter_times[layer], 0) + least
            yield cost / max(error, 1e-30), partial(self.gate_errors.pop, layer)
        in_float = layer_times(model, dict.fromkeys(self.precisions, Precision()), self.backend)
        by_layer = defaultdict[LayerKey, list[Op]](list)
        for op in (op for op in self.free if self.weight_errors.get(op)):
            by_layer[op.layer].append(op)
        for layer, ops in by_layer.items():
            cost = max(in_float[layer] - self.regions.narrow[layer], 0) + least
            wide = self.regions.schemes.get(layer) == "dynamic" or self._is_dynamic(layer)
            if wide and (error := self.dynamic_errors.get(layer, 0.0)):
                yield cost / error, partial(self._convert_weights, layer)
            size = sum({op.input(1).weight: self.sizes[op] for op in ops}.values())
            byte_cost = _BYTES_OVER_TIME * time * size / self.bytes
            error, missing = sum(self.weight_errors[op] for op in ops), 8 - self.bits[ops[0]]
            if missing > 0 and not ops[0].input(1).trained:
                yield (least + byte_cost * missing / 8) / error, partial(self._use_8_bits, ops)
                error /= _FOUR_BIT_ERROR ** (missing / 4)
            if self.backend.runs_scheme("float16"):
                yield (cost + byte_cost) / error, partial(self._use_float16, ops)

    def _use_8_bits(self, ops: list[Op]) -> None:
        layer = ops[0].layer
        self.changes[layer] = "w8a8" if self._is_int8(layer) else self._scheme(layer), 8
        for op in ops:
            self._set_bits(op, 8)

    def _convert_weights(self, layer: LayerKey) -> None:
        if self._scheme(layer) != "float16":
            self._pin(layer, "weight-only")

    def _use_float16(self, ops: list[Op]) -> None:
        self._pin(ops[0].layer, "float16")
        for op in ops:
            self.bytes += self.sizes[op] * (16 - self.bits[op]) / 8
            self.weight_errors[op] = 0.0

    def _pin(self, layer: LayerKey, scheme: LayerScheme) -> None:
        self._change(layer, scheme)
        if layer in self.regions.layers:
            self.regions.reward([layer], self.regions.time(()) * 1e3)
