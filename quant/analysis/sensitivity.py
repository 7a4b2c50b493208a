"""How much an error in each channel of each activation shows at the outputs.

A random direction in the outputs, weighted by what they are for, is carried back through the graph.
The squared gradient is then, on average, the task's loss from a unit of independent noise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quant.analysis.extremes import channel_count
from quant.analysis.gradients import backward
from quant.backends.litert.runtime import running
from quant.data.workload import Subset
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ops.roles import clamp_of, gives_probabilities, has_role, only_moves

MAX_PROFILE = 1024  # the most positions for which each one's importance is kept
_ROWS = 512
_CLIPPED_CHANNELS = 16
_CLIP_DEPTH = 0.25

# From a sample's outputs to a direction in each of them, by its place.
Directions = Callable[[Sequence[Array], np.random.Generator], dict[int, Array]]


@dataclass(frozen=True)
class Effect:
    """Per channel. An output error is a share of the task."""

    gain: Array  # output error per unit of noise variance at every position
    active: Array  # the same, for noise before the producer's clamp
    coherent: Array  # output error per squared shift of the whole channel, before the clamp
    mean: Array
    variance: Array
    clip_low: Array  # output error per squared unit cut from a sample's minimum
    clip_high: Array
    profile: Array | None  # each position's share of the gain

    def scaled(self, factors: Array) -> Effect:
        """For the tensor times these factors."""
        squared = factors**2
        return replace(
            self,
            gain=self.gain / squared,
            active=self.active / squared,
            coherent=self.coherent / squared,
            mean=self.mean * factors,
            variance=self.variance * squared,
            clip_low=self.clip_low / squared,
            clip_high=self.clip_high / squared,
        )


@dataclass
class _Sums:
    channels: Array  # rows: gain, active, coherent, weighted values, weighted squares
    clipping: Array  # low and high: output error, and what noise of that size would cause
    profile: Array | None
    weight: float
    positions: float

    def add(self, other: _Sums) -> None:
        self.channels += other.channels
        self.clipping += other.clipping
        if self.profile is None or other.profile is None or len(self.profile) != len(other.profile):
            self.profile = None
        else:
            self.profile += other.profile
        self.weight += other.weight
        self.positions = max(self.positions, other.positions)

    def effect(self, samples: int) -> Effect:
        gain, active, coherent = self.channels[:3] / samples
        mean, square = self.channels[3:] / max(self.weight, 1e-300)
        # Few samples leave some channels unseen, which must not make them seem free to ruin.
        gain = gain + 1e-3 * np.median(gain)
        ratios = np.maximum(
            self.clipping[0] / np.maximum(self.clipping[1], 1e-300), 1 / self.positions
        )
        return Effect(
            gain,
            active + 0.01 * gain * active.sum() / gain.sum(),
            coherent,
            mean,
            np.maximum(square - mean**2, 1e-3 * square),
            ratios[0] * gain,
            ratios[1] * gain,
            None if self.profile is None else self.profile / max(self.profile.sum(), 1e-300),
        )


def measure_effects(
    model: Model, index: int, samples: Subset, directions: Directions, threads: int
) -> dict[Tensor, Effect]:
    subgraph = model.subgraphs[index]
    traced = traced_tensors(subgraph)
    totals: dict[Tensor, _Sums] = {}
    with running(model, index, traced) as runner:

        def trace(sample: int) -> dict[Tensor, Array]:
            return dict(zip(traced, runner.run(samples[sample]), strict=True))

        def measure(sample: int) -> dict[Tensor, _Sums]:
            with np.errstate(all="ignore"):
                return _backpropagate(subgraph, trace(sample), directions, sample)

        for found in runner.map(measure, range(len(samples)), threads):
            for tensor, sums in found.items():
                if tensor in totals:
                    totals[tensor].add(sums)
                else:
                    totals[tensor] = sums
    return {
        tensor: sums.effect(len(samples))
        for tensor, sums in totals.items()
        if np.isfinite(sums.channels).all()
        and np.isfinite(sums.clipping).all()
        and sums.channels[0].any()
    }


def traced_tensors(subgraph: Subgraph) -> list[Tensor]:
    """Those whose values a gradient may need."""
    numeric = ("float32", "complex64", "int32", "int64", "bool")
    live = (t for t in subgraph.tensors() if not (t.is_constant or t.is_variable))
    return list(dict.fromkeys([*(t for t in live if t.dtype in numeric), *subgraph.outputs]))


def _backpropagate(
    subgraph: Subgraph, values: dict[Tensor, Array], directions: Directions, seed: int
) -> dict[Tensor, _Sums]:
    random = np.random.default_rng(seed)
    gradients: dict[Tensor, Array] = {}
    outputs = [
        np.nan_to_num(values[t], posinf=0) if t.is_float else values[t] for t in subgraph.outputs
    ]
    for place, direction in directions(outputs, random).items():
        if (output := subgraph.outputs[place]).is_float and not output.is_constant:
            finite = np.nan_to_num(direction, posinf=0, neginf=0)
            gradients[output] = gradients.get(output, 0) + finite
    last = set(subgraph.outputs)
    found = {}
    for op in reversed(subgraph.ops):
        if not any(tensor in gradients for tensor in op.outputs):
            continue
        passed = []
        for tensor in (tensor for tensor in op.outputs if tensor in values):
            gradient = (
                gradients.pop(tensor) if tensor in gradients else np.zeros_like(values[tensor])
            )
            passed.append(through_clamp(op, gradient, values[tensor]))
            if tensor.is_float and gradient.size:
                found[tensor] = _sums(tensor, values[tensor], gradient, passed[-1], seed)
        if only_moves(op) and not last.isdisjoint(op.outputs):
            last.update(op.operands)
        decides = gives_probabilities(op) or has_role(op, "sigmoid")
        if decides and op.output in last and op.input(0) in values:
            through = through_softmax if gives_probabilities(op) else through_sigmoid
            operands = [(op.input(0), through(passed[0], values[op.output]))]
        else:
            operands = backward(op, passed, values, random) if op.output in values else []
        for tensor, gradient in operands:
            if tensor in values:
                gradients[tensor] = (
                    gradients[tensor] + gradient if tensor in gradients else gradient
                )
    for tensor, gradient in gradients.items():
        if tensor.is_float and gradient.size:
            found[tensor] = _sums(tensor, values[tensor], gradient, gradient, seed)
    return found


def through_clamp(op: Op, gradient: Array, result: Array) -> Array:
    low, high = clamp_of(op)
    if low == -np.inf:
        return gradient
    inside = result > low
    return np.asarray(gradient * (inside & (result < high) if high < np.inf else inside))


def through_softmax(gradient: Array, probabilities: Array) -> Array:
    """The few samples that a classifier is unsure of would drown the rest, so all count alike."""
    soft = (probabilities + 1e-8) ** 0.5
    soft /= soft.sum(-1, keepdims=True)
    result = soft * (gradient - (gradient * soft).sum(-1, keepdims=True))
    if gradient.size > gradient.shape[-1]:  # among many rows, some are unsure in every sample
        return np.asarray(result * 0.5)
    typical = 0.03 * np.vdot(gradient, gradient) / gradient.size
    return np.asarray(result * np.float32((typical / max(np.vdot(result, result), 1e-30)) ** 0.5))


def through_sigmoid(gradient: Array, scores: Array) -> Array:
    """Few samples have a score at the threshold, so those on the way there stand in for it."""
    return np.asarray(gradient * 0.4 * np.sqrt(np.maximum(scores * (1 - scores), 1e-8)))


def _sums(tensor: Tensor, values: Array, gradient: Array, passed: Array, turn: int) -> _Sums:
    channels = channel_count(tensor)
    x, g, inner = (array.reshape(-1, channels) for array in (values, gradient, passed))
    stride = 1 if len(x) <= MAX_PROFILE else (len(x) // _ROWS) | 1
    rows = slice(turn % stride, None, stride)
    squares = g[rows] ** 2
    weights = squares.sum(axis=1)
    gain = squares.sum(axis=0) * stride
    inexact = inner[rows] * ((x[rows] != 0) & (x[rows] != 1))  # zeros and flags are held exactly
    active = np.einsum("rc,rc->c", inexact, inexact) * stride
    shift = np.ones(len(x), np.float32) @ inner
    seen = np.nan_to_num(x[rows], posinf=0, neginf=0) if not np.isfinite(x[rows].sum()) else x[rows]
    table = np.array([gain, active, shift**2, weights @ seen, weights @ seen**2], np.float64)

    # Cutting a sample's peaks is no independent noise: peaks come in patches, and may matter more.
    clipping = np.zeros((2, 2))
    if len(x) == 1:
        clipping += 1
    else:
        start = turn * _CLIPPED_CHANNELS % channels
        block = slice(start, start + _CLIPPED_CHANNELS)
        lanes, lane_gradients = x[:, block].T.copy(), g[:, block].T.copy()
        for side, signed in enumerate((-lanes, lanes)):
            peaks = signed.max(axis=1, keepdims=True)
            live = (peaks[:, 0] > 0) & np.isfinite(peaks[:, 0])
            if live.any():
                cut = np.maximum(signed - (1 - _CLIP_DEPTH) * peaks, 0)
                errors = np.einsum("cr,cr->c", cut, lane_gradients) / (_CLIP_DEPTH * peaks[:, 0])
                clipping[:, side] = (errors[live] ** 2).sum(), gain[block][live].sum()
    profile = weights.astype(np.float64) if stride == 1 else None
    return _Sums(table, clipping, profile, float(weights.sum()), len(x))
