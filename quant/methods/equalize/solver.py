"""Scales channels so that tensors and filters, which share steps across them, lose least.

With factors d, each source of rounding error costs (its largest scaled value)^2 times a sum of
sensitivities over d^2. The total is convex in log d. Smoothing the maximum to a p-norm lets a
multiplicative update find its least in a few rounds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from quant.analysis.tails import Profile
from quant.ir.edit import clone
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array, along
from quant.methods.equalize.channels import PINNED, Absorber, Channels
from quant.ops.roles import clamp_of, constant_filter, rounds, shared_filters, table_of
from quant.plan import Plan, Step

_NORM = 16
_ROUNDS = 12
_MAX_FACTOR = 1e3
# A weight's error repeats at every position, so it adds up faster than independent noise.
_WEIGHT_COHERENCE = 2.0


@dataclass
class _Term:
    """The error sum(weights * (the sides' max(peaks * f), added)^2) * sum(noise / f^2).

    f is the factors of `tensor` to the `power`.
    """

    tensor: Tensor
    power: int
    peaks: Array  # sides, rows, channels
    weights: Array
    noise: Array

    def __post_init__(self) -> None:
        self.tops = np.maximum(self.peaks.max(axis=2), 1e-30)
        powers = np.maximum(self.peaks / self.tops[:, :, None], 1e-8, dtype=np.float64)
        for _ in range(_NORM.bit_length() - 1):
            powers *= powers
        self.peaks = powers

    def forces(self, factors: Array) -> tuple[Array, Array]:
        """How the error grows with each log factor: the part that rises, and that which falls."""
        scaled = factors**self.power
        raised = scaled**_NORM
        sums = self.peaks @ raised
        norms = self.tops * sums ** (1 / _NORM)
        widths = norms.sum(axis=0)
        noise = self.noise / scaled**2
        pulls = (self.weights * widths * norms / sums)[:, None, :] @ self.peaks
        wider, finer = (
            pulls.sum(axis=(0, 1)) * raised * noise.sum(),
            self.weights @ widths**2 * noise,
        )
        return (wider, finer) if self.power > 0 else (finer, wider)


def free_channels(model: Model) -> list[Channels]:
    """The channels that can be scaled, for each subgraph."""
    shared = shared_filters(model)
    return [Channels(subgraph, shared) for subgraph in model.subgraphs]


def equalize(
    model: Model, plan: Plan, profiles: Mapping[Tensor, Profile]
) -> tuple[Model, dict[Tensor, Array]]:
    """The scaled model, and the factors of each tensor that changed. `plan` gives the widths."""
    graphs = free_channels(model)
    factors: dict[Tensor, Array] = {}
    for subgraph, channels in zip(model.subgraphs, graphs, strict=True):
        solver = _Solver(subgraph, channels, plan, profiles)
        for group in channels.groups():
            factors |= solver.solve(group)
    return absorbed(model, graphs, factors), factors


def absorbed(model: Model, graphs: list[Channels], factors: Mapping[Tensor, Array]) -> Model:
    """A copy whose constants make and undo the factors."""
    scaled = clone(model)
    copies = dict(zip(model.ops(), scaled.ops(), strict=True))
    for absorber in (absorber for channels in graphs for absorber in channels.absorbers):
        if absorber.tensor in factors:
            _absorb(copies[absorber.op], absorber, factors[absorber.tensor])
    return scaled


def _absorb(op: Op, absorber: Absorber, factors: Array) -> None:
    constant = op.input(absorber.operand)
    shaped = along(factors**absorber.power, absorber.axis, max(len(constant.shape), 1))
    values = constant.values * shaped.astype(np.float32)
    op.inputs[absorber.operand] = constant.with_values(values)


class _Solver:
    def __init__(
        self, subgraph: Subgraph, channels: Channels, plan: Plan, profiles: Mapping[Tensor, Profile]
    ) -> None:
        self.channels = channels
        self.steps = plan.steps
        self.profiles = profiles
        self.producers = subgraph.producers()
        self.readers = subgraph.consumers()
        self.absorbers: defaultdict[Tensor, list[Absorber]] = defaultdict(list)
        for absorber in channels.absorbers:
            self.absorbers[absorber.tensor].append(absorber)

    def solve(self, group: list[Tensor]) -> dict[Tensor, Array]:
        if not all(tensor in self.profiles for tensor in group):
            return {}
        terms = [term for tensor in group for term in self._terms(tensor)]
        if not terms:
            return {}
        numbers = np.unique(np.concatenate([self.channels.numbers[tensor] for tensor in group]))
        places = {t: np.searchsorted(numbers, self.channels.numbers[t]) for t in group}
        fixed = numbers == PINNED
        ceiling = np.full(len(numbers), np.inf)
        for tensor in group:
            # A ReLU6 channel that reaches 6 must keep doing so, and the others must not start to.
            cap, peaks = clamp_of(self.producers[tensor])[1], self.profiles[tensor].high.peak
            if cap < np.inf:
                np.logical_or.at(fixed, places[tensor], peaks >= cap * 0.999)
                ends = np.maximum(peaks, self.profiles[tensor].own_ranges(255)[1])
                np.minimum.at(ceiling, places[tensor], cap / np.maximum(ends, 1e-30))

        factors = np.ones(len(numbers))
        for _ in range(_ROUNDS):
            rising, falling = np.full((2, len(numbers)), 1e-300)
            for term in terms:
                up, down = term.forces(factors[places[term.tensor]])
                rising += np.bincount(places[term.tensor], up, len(numbers))
                falling += np.bincount(places[term.tensor], down, len(numbers))
            factors *= np.clip((falling / rising) ** (1 / (_NORM + 2)), 1 / 8, 8)
            if not fixed.any():  # only the ratios matter
                factors /= max(np.median(factors), (factors / ceiling).max())
            factors = np.clip(factors, 1 / _MAX_FACTOR, np.minimum(ceiling, _MAX_FACTOR))
            factors[fixed] = 1
        if not fixed.any() and np.isinf(ceiling).all():  # keep the ranges familiar
            widths = self.profiles[group[0]].high.peak + self.profiles[group[0]].low.peak
            factors *= (
                widths.max() / (widths * factors[places[group[0]]]).max() if widths.any() else 1
            )
        return {t: factors[places[t]] for t in group} if np.isfinite(factors).all() else {}

    def _terms(self, tensor: Tensor) -> Iterator[_Term]:
        profile, producer = self.profiles[tensor], self.producers[tensor]
        levels = self._levels(tensor)
        if levels and (rounds(producer) or not self.steps[producer].precision.is_integer):
            sides = np.array(profile.own_ranges(levels))
            # A channel that never fired may yet, so it is treated as a typical one.
            dead = ~sides.any(axis=0)
            if not dead.all():
                sides[:, dead] = np.median(sides[:, ~dead], axis=1, keepdims=True)
                weight = np.array([1 / (12 * levels**2)])
                yield _Term(tensor, 1, sides[:, None], weight, profile.effect.active)
        for absorber in self.absorbers[tensor]:
            term = self._constant_term(absorber, self.steps[absorber.op])
            if term is not None:
                yield term

    def _levels(self, tensor: Tensor) -> int:
        """The steps of the coarsest grid that the tensor is put on, or 0."""
        ops = [self.producers[tensor], *self.readers[tensor]]
        precisions = [self.steps[op].precision for op in ops]
        bits = [p.activation_bits for p in precisions if p.is_integer]
        bits += [9 for precision in precisions[1:] if precision.compute == "dynamic"]
        return 2 ** min(bits) - 1 if bits else 0

    def _constant_term(self, absorber: Absorber, step: Step) -> _Term | None:
        op, grid = absorber.op, step.inputs[absorber.operand]
        filter = constant_filter(op)
        if grid is None or op.output not in self.profiles or table_of(op):
            return None
        constant = np.abs(op.input(absorber.operand).values)
        active = self.profiles[op.output].effect.active
        rounding = 1 / (12 * ((grid.high - grid.low) / 2) ** 2)
        if filter is None:
            rows = np.broadcast_to(constant, (*constant.shape[:-1], len(active)))
            peaks = rows.reshape(-1, len(active)).max(axis=0)
            return _Term(absorber.tensor, 1, peaks[None, None], np.array([rounding]), active)
        source = self.profiles.get(op.input(filter.source))
        if absorber.operand != filter.index or source is None:
            return None
        depthwise = filter.layout == "depthwise"
        if grid.per_axis and (depthwise or absorber.power > 0):
            return None  # its scales follow the factors
        rounding *= _WEIGHT_COHERENCE
        variance = (
            source.effect.variance + (0.02 * np.maximum(source.high.peak, source.low.peak)) ** 2
        )
        if depthwise:
            peaks = constant.max(axis=(0, 1, 2))[None]
            rounding *= constant[..., 0].size
            weights, noise = np.ones(1), active * np.resize(variance, len(active))
        else:
            taps = constant.reshape(len(constant), -1, constant.shape[-1])
            peaks, rounding = taps.max(axis=1), rounding * taps.shape[1]
            weights, noise = np.resize(active, len(peaks)), variance
            if absorber.power > 0:
                peaks, weights, noise = peaks.max(axis=1)[None], variance.sum(keepdims=True), active
            elif not grid.per_axis:
                peaks, weights = peaks.max(axis=0)[None], active.sum(keepdims=True)
        return _Term(absorber.tensor, absorber.power, peaks[None], weights * rounding, noise)
