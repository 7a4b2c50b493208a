"""Gives each layer of a large model 2, 4 or 8 bits, by what a byte is worth there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from quant.analysis.sensitivity import Effect, measure_effects
from quant.api.recipe import LayerScheme, Recipe
from quant.ir.graph import LayerKey, Op, Tensor
from quant.ir.weights import Weight
from quant.ops.roles import constant_filter, filter_layout, has_role, multiplications
from quant.search.climb import Climb
from quant.search.ladder import Rung
from quant.search.lean import LeanQuantizer
from quant.system.pages import release_pages

# The squared error over the energy of trained weights, with searched scales.
_DISTORTION = {2: 0.25, 4: 0.018, 8: 1.5e-4}
_BLOCK_DISTORTION = 0.008
_SCALE_BYTES, _BLOCK_SCALE_BYTES = 12, 2  # a row's scale has a 64-bit zero point beside it
_TRACED_WORK = 1.5e11  # in multiplications
_LEAST_SAMPLES, _MOST_SAMPLES = 4, 32


@dataclass(frozen=True)
class _Choice:
    bits: int
    size: float
    error: float


class WidthClimb(Climb):
    """Its rungs differ only in the widths of weights. Ops that share a weight change together."""

    def _make_ladder(self, narrow: bool) -> None:
        quantizer, recipe = self.attempts.quantizer, self.recipe
        assert isinstance(quantizer, LeanQuantizer)
        plain = quantizer.plain(recipe)
        view, effects = quantizer.viewed(plain).model, dict[Tensor, Effect]()
        for entry in (entry for entry in view.entries() if entry.key in quantizer.fit):
            count = _TRACED_WORK / (sum(map(multiplications, entry.subgraph.ops)) + 1)
            samples = quantizer.fit[entry.key].spread(
                int(np.clip(count, _LEAST_SAMPLES, _MOST_SAMPLES))
            )
            directions = self.attempts.reference.tasks[entry.key].directions
            with quantizer.stages("calibrate"):
                effects |= measure_effects(view, entry.index, samples, directions, 1)
        harm: defaultdict[Weight | None, float] = defaultdict(float)
        for op in filter(_has_bulk_weights, view.ops()):
            harm[op.input(1).weight] += _harm(op, effects)
        users: defaultdict[Weight | None, list[Op]] = defaultdict(list)
        for op in filter(_has_bulk_weights, plain.model.ops()):
            users[op.input(1).weight].append(op)
        free = {
            weight: ops
            for weight, ops in users.items()
            if harm[weight] and not any(o.fits(op.layer) for o in recipe.overrides for op in ops)
        }
        choices = {weight: list(self._choices(ops, harm[weight])) for weight, ops in free.items()}
        self.rungs = list(_rungs(free, choices, recipe))
        # The fit may add a bias and a smoothing vector to each op.
        self.added_bytes = sum(4 * sum(op.input(1).shape) for ops in free.values() for op in ops)

    def _choices(self, ops: list[Op], harm: float) -> Iterator[_Choice]:
        weights, block = ops[0].input(1), self.recipe.weights.block_size
        for bits, distortion in _DISTORTION.items():
            if bits < 8 and not all(self._holds(op, bits) for op in ops):
                continue
            scales = _SCALE_BYTES * weights.shape[0] * len(ops)
            if bits == 4 and block and len(weights.shape) == 2 and weights.shape[1] % block == 0:
                distortion, scales = _BLOCK_DISTORTION, _BLOCK_SCALE_BYTES * weights.size // block
            yield _Choice(bits, weights.size * bits / 8 + scales, harm * distortion)

    def _holds(self, op: Op, bits: int) -> bool:
        filter = constant_filter(op)
        return bool(
            filter and bits in filter.hybrid and self.target.packs(op, "dynamic", f"int{bits}")
        )

    def _largest_within(self, limit: int) -> int:
        """Sizes add up, so one file tells what all the others would have."""
        sizes = np.array([rung.weight_bytes for rung in self.rungs])
        guess = max(int(np.searchsorted(sizes, limit)) - 1, 0)
        plain = self.attempts.quantizer.plain(self._recipe(guess))
        sizes += self.attempts.write(plain).bytes + self.added_bytes - sizes[guess]
        rung = max(int(np.searchsorted(sizes, limit, "right")) - 1, 0)
        while rung and (excess := self._attempt(rung).bytes - limit) > 0:
            rung = max(int(np.searchsorted(sizes, sizes[rung] - 2 * excess)) - 1, 0)
        return rung


def _has_bulk_weights(op: Op) -> bool:
    return bool(constant_filter(op)) and has_role(op, "bulk weights") and not op.input(1).trained


def _harm(op: Op, effects: Mapping[Tensor, Effect]) -> float:
    """The task's loss per unit of relative squared error in the op's weights."""
    result, source = effects.get(op.output), effects.get(op.input(0))
    if result is None:
        return 0.0
    rows = op.input(1).values.reshape(op.input(1).shape[0], -1)
    energies = np.einsum("rc,rc->r", rows, rows)
    release_pages(rows.size)
    if filter_layout(op) == "table":
        return float(result.gain.sum() * energies.mean() / rows.shape[1])
    # The fit takes up what the input's mean would add.
    gain = (
        result.gain
        if len(result.gain) == len(rows)
        else np.full(len(rows), result.gain.sum() / len(rows))
    )
    return float(gain @ energies * (source.variance.mean() if source else 1.0))


def _rungs(
    users: Mapping[Weight | None, list[Op]],
    choices: Mapping[Weight | None, list[_Choice]],
    recipe: Recipe,
) -> Iterator[Rung]:
    """From the narrowest of all, one weight at a time, by the error that a byte takes away."""
    chosen = {weight: options[0] for weight, options in choices.items()}
    moves = [
        ((old.error - new.error) / max(new.size - old.size, 1), weight, new)
        for weight, options in choices.items()
        for old, new in pairwise(options)
    ]
    for move in [None, *sorted(moves, key=lambda move: -move[0])]:
        if move and move[2].bits > chosen[move[1]].bits:
            chosen[move[1]] = move[2]
        scheme: LayerScheme = "weight-only" if recipe.scheme == "weight-only" else "dynamic"
        changes: dict[LayerKey, tuple[LayerScheme, int | None]] = {
            op.layer: (scheme, choice.bits)
            for weight, choice in chosen.items()
            if choice.bits != (recipe.weights.num_bits or 8)
            for op in users[weight]
        }
        error = sum(choice.error for choice in chosen.values())
        yield Rung(changes, max(error, 1e-12), sum(choice.size for choice in chosen.values()))
