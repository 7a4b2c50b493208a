"""Each activation's extremes per channel, reduced inside the graph as the samples stream by."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from quant.analysis.settling import Settling
from quant.backends.litert.runtime import running
from quant.data.workload import Subset
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import Gather, Reducer
from quant.ops.roles import gives_probabilities, is_streaming, real_results, table_of
from quant.system.pages import release_pages

TAIL_SAMPLES = 16
# A last axis that is longer than this, with fewer rows than that, is a signal: one channel.
_SIGNAL_LENGTH, _SIGNAL_ROWS = 8192, 8


@dataclass(frozen=True)
class Extremes:
    """Row 0 of `highs` is each channel's maximum, row 1 that of the runner-up sample, and so on.

    Channels lie along the last axis. The further rows show how heavy the tails are.
    """

    lows: Array
    highs: Array
    samples: int
    mean_low: float  # of the samples' own minima
    mean_high: float
    weakest_peak: float | None = None  # of a softmax's input: the least maximum of any row

    @property
    def range(self) -> tuple[float, float]:
        return float(self.lows[0].min()), float(self.highs[0].max())

    def merged(self, other: Extremes) -> Extremes:
        samples = self.samples + other.samples
        peaks = [e.weakest_peak for e in (self, other) if e.weakest_peak is not None]
        return Extremes(
            -_largest(-np.concatenate([self.lows, other.lows])),
            _largest(np.concatenate([self.highs, other.highs])),
            samples,
            (self.mean_low * self.samples + other.mean_low * other.samples) / samples,
            (self.mean_high * self.samples + other.mean_high * other.samples) / samples,
            min(peaks, default=None),
        )


def activations(subgraph: Subgraph) -> list[Tensor]:
    inputs = [tensor for tensor in subgraph.inputs if tensor.is_float]
    return inputs + [tensor for op in subgraph.ops for tensor in real_results(op)]


def channel_count(tensor: Tensor) -> int:
    fixed = bool(tensor.shape) and (tensor.open_shape or tensor.shape)[-1] > 0
    width = tensor.shape[-1] if fixed else 1
    few_rows = tensor.size < _SIGNAL_ROWS * width and not tensor.open_shape
    return 1 if width > _SIGNAL_LENGTH and few_rows else width


def table_extremes(subgraph: Subgraph, seen: Mapping[Tensor, Extremes]) -> dict[Tensor, Extremes]:
    """A lookup can give any row of its table, not only those that the samples asked for."""
    found = {}
    for op in subgraph.ops:
        if (constant := table_of(op)) and op.output in seen:
            old, table = seen[op.output], constant.values
            width = old.highs.shape[1]
            by_rows = table.shape[-1] == width and op.options_as(Gather).axis == 0
            rows = table.reshape(-1, width if by_rows and table.ndim > 1 else 1)
            lows, highs = (
                np.broadcast_to(ends, old.highs.shape) for ends in (rows.min(0), rows.max(0))
            )
            found[op.output] = replace(old, lows=lows, highs=highs)
            release_pages(table.size)
    return found


def _largest(rows: Array, count: int = TAIL_SAMPLES) -> Array:
    if count == 1:
        return np.asarray(rows.max(axis=0, keepdims=True))
    return np.sort(rows.T.copy())[:, : -count - 1 : -1].T


class _Probe:
    """The reductions to add to a subgraph, and where each lands in one flat vector per sample."""

    def __init__(self, subgraph: Subgraph) -> None:
        self.tensors = [tensor for tensor in activations(subgraph) if tensor.size]
        self.widths = list(map(channel_count, self.tensors))
        self.starts = np.cumsum([0, *self.widths])
        self.ops: dict[Tensor, list[Op]] = {}
        self.axes: dict[tuple[int, ...], Tensor] = {}
        pairs = list(zip(self.tensors, self.widths, strict=True))
        self.inputs = list(subgraph.inputs)
        # After a custom op or a loop, a tensor of unknown shape is declared as a scalar.
        unranked = any(op.custom_code or op.callees for op in subgraph.ops)
        self.shapeless = {tensor for tensor in self.tensors if unranked and not tensor.shape}
        self.outputs = [self._extreme(kind, *pair) for kind in ("MIN", "MAX") for pair in pairs]
        softmaxes = [op.input(0) for op in subgraph.ops if gives_probabilities(op)]
        self.peaked = [tensor for tensor in dict.fromkeys(softmaxes) if tensor in self.tensors]
        for tensor in self.peaked:
            peaks = self._reduce("MAX", tensor, tensor, (len(tensor.shape) - 1,))
            self.outputs.append(self._reduce("MIN", tensor, peaks, tuple(range(len(peaks.shape)))))

    def _extreme(self, kind: str, tensor: Tensor, width: int) -> Tensor:
        if tensor in self.shapeless:
            flat = Tensor("", (1,), open_shape=(-1,))
            flatten = Op("RESHAPE", [tensor, Tensor.constant("", [-1], "int32")], [flat])
            self.ops.setdefault(tensor, []).append(flatten)
            return self._reduce(kind, tensor, flat, (0,))
        if tensor.size == width and not tensor.open_shape:
            return tensor
        return self._reduce(kind, tensor, tensor, tuple(range(len(tensor.shape) - (width > 1))))

    def _reduce(self, kind: str, owner: Tensor, tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
        constant = self.axes.setdefault(axes, Tensor.constant("", axes, "int32"))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(tensor.shape))
        result = Tensor("", shape)
        op = Op(f"REDUCE_{kind}", [tensor, constant], [result], Reducer(keep_dims=True))
        self.ops.setdefault(owner, []).append(op)
        return result

    def after(self, op: Op) -> list[Op]:
        owners = [*self.inputs, *op.outputs]
        self.inputs = []
        return [new for owner in owners for new in self.ops.get(owner, ())]


def measure_extremes(
    model: Model,
    index: int,
    samples: Subset,
    depth: int,
    threads: int,
    progress: Callable[[float], None],
    may_settle: bool = False,
) -> dict[Tensor, Extremes]:
    """If ranges `may_settle`, a costly model stops once further samples hardly widen them."""
    settling = None
    if may_settle and not is_streaming(model):
        settling = Settling(model.subgraphs[index])
        samples = samples.most_telling_first()
    probe = _Probe(model.subgraphs[index])
    if not probe.tensors or not model.subgraphs[index].ops:
        return {}
    width, starts = probe.starts[-1], probe.starts[:-1]
    # Minima are negated, so that one sort keeps the tails at both ends.
    signs = np.concatenate([-np.ones(width), np.ones(width), -np.ones(len(probe.peaked))])
    signs = signs.astype(np.float32)
    outputs = list(dict.fromkeys(probe.outputs))
    position = {tensor: place for place, tensor in enumerate(outputs)}
    order = [position[tensor] for tensor in probe.outputs]
    rows: list[Array] = []
    totals = np.zeros(2 * len(starts))

    with running(model, index, outputs, probe.after) as runner:

        def measure(sample: int) -> Array:
            results = runner.run(samples[sample])
            return np.asarray(np.concatenate([results[p] for p in order], axis=None) * signs)

        for done, row in enumerate(runner.map(measure, range(len(samples)), threads), 1):
            rows.append(row)
            ends = np.maximum.reduceat(row[: 2 * width], np.append(starts, starts + width))
            totals += ends
            if len(rows) >= 3 * depth:
                rows = list(_largest(np.stack(rows), depth))
            progress(done / len(samples))
            if settling and settling.has_settled(ends.reshape(2, -1)):
                break

    tails = _largest(np.stack(rows), depth)
    means = (totals / done).reshape(2, -1)
    peaks = dict(zip(probe.peaked, (-tails[0, 2 * width :]).tolist(), strict=True))
    return {
        tensor: Extremes(
            -tails[:, start : start + count],
            tails[:, width + start : width + start + count],
            done,
            -float(low),
            float(high),
            peaks.get(tensor),
        )
        for tensor, start, count, low, high in zip(
            probe.tensors, starts, probe.widths, *means, strict=True
        )
    }
