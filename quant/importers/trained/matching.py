"""Finds the grids of constants by their values.

A converter transposes fake-quantized weights, splits them, and folds batch norms into them. What
survives is that each channel is a multiple of the same codes. Every match is checked on every
value, so a wrong guess attaches nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import permutations

import numpy as np

from quant.importers.trained.nodes import fill_unused
from quant.ir.graph import Model, Tensor
from quant.ir.grid import Array, TrainedGrid, TrainedWeights, along

_TOLERANCE = 4e-6  # of a channel's largest value: what a few float32 products leave
_NOTHING = 1e-30  # a channel this small is zero; its products were denormal
_PROBE = 32  # values tried before a whole tensor is
_MAX_PERMUTED_AXES = 5


def attach_weight_grids(model: Model, weights: Mapping[TrainedGrid, Array]) -> list[TrainedGrid]:
    """`weights` holds each node's result. Returns the nodes that no constant came from."""
    constants = [t for t in model.tensors() if t.is_float and t.is_constant and t.size]
    by_size: defaultdict[int, dict[TrainedGrid, Array]] = defaultdict(dict)
    for node, values in weights.items():
        codes = np.rint(values / along(node.scale, node.axis or 0, values.ndim))
        by_size[values.size][node] = np.atleast_1d(codes.squeeze())
    for tensor in constants:
        candidates = by_size[tensor.size]
        for node, codes in candidates.items():
            if trained := _match(tensor.values, node, codes):
                tensor.trained = trained
                candidates[node] = candidates.pop(node)  # the unmatched ones are tried first
                break

    attached = {tensor.trained.node for tensor in constants if tensor.trained}
    for node in (node for node in weights if node not in attached and node.scale.size == 1):
        for tensor in (t for t in constants if not t.trained and _is_piece(t.values, node)):
            tensor.trained = TrainedWeights(node, node.scale, 0)
    attached = {tensor.trained.node for tensor in constants if tensor.trained}
    return [node for node in weights if node not in attached]


def recover_grid(tensor: Tensor, axis: int) -> TrainedWeights | None:
    """The grid of a float filter whose values are 8-bit codes times one scale, or one per channel.

    TensorFlow's converter writes these when it is not asked to optimize: it applies the weights'
    fake-quant nodes and forgets them.
    """
    rows = np.moveaxis(tensor.values, axis, 0).reshape(tensor.shape[axis], -1)
    scale = _common_step(rows.reshape(1, -1), coarsest=True)
    if scale is None and rows.shape[1] > 2:  # two values alone lie on some grid by chance
        scale = _common_step(rows, coarsest=False)
    if scale is None:
        return None
    peak = int(np.rint(np.abs(rows) / scale[:, None]).max())
    bits, ones = min(peak.bit_length() + 1, 8), np.ones(scale.size, np.int64)
    limit = ones * (2 ** (bits - 1) - 1)
    along_axis = axis if scale.size > 1 else None
    node = TrainedGrid(tensor.name, "Const", bits, True, scale, 0 * ones, -limit, limit, along_axis)
    return TrainedWeights(node, scale, axis)


def _common_step(rows: Array, coarsest: bool) -> Array | None:
    """For each row, a step that divides its peak up to 128 times and its other values evenly.

    One channel may use few codes, and its bias gains from a finer step than those show.
    """
    peaks = np.abs(rows).max(axis=1)
    counts = np.arange(1, 129) if coarsest else np.array([*range(127, 0, -1), 128])
    steps = np.ones(len(rows))
    for index in np.flatnonzero(peaks > _NOTHING):
        shares = rows[index] / np.float64(peaks[index])
        for count in counts[_whole(counts[:, None] * shares[:_PROBE], 128).all(axis=1)]:
            if _whole(count * shares, 128).all():
                steps[index] = peaks[index] / count
                break
        else:
            return None
    return fill_unused(steps, peaks <= _NOTHING) if peaks.max() > _NOTHING else None


def _whole(codes: Array, largest: float) -> Array:
    return np.asarray(np.abs(codes - np.rint(codes)) <= _TOLERANCE * largest)


def _is_piece(values: Array, node: TrainedGrid) -> bool:
    """Whether a constant could be a part of the node's result, as one gate of a fused kernel is."""
    step, largest = float(node.scale[0]), int(max(-node.low[0], node.high[0]))
    if values.ndim < 2 or not _whole(values.flat[:_PROBE] / step, largest).all():
        return False
    codes = values / step
    return bool(_whole(codes, largest).all() and 0 < np.abs(codes).max() < largest + 0.5)


def _match(values: Array, node: TrainedGrid, codes: Array) -> TrainedWeights | None:
    for axis in _axes(values, node):
        # The first values of one channel, by their positions in the flat tensor.
        inner = int(np.prod(values.shape[axis + 1 :])) if axis is not None else values.size
        channels = 1 if axis is None else values.shape[axis]
        steps = np.arange(min(_PROBE, values.size // channels))
        probe = steps // inner * inner * channels + steps % inner
        for layout in _layouts(codes):
            if _gains(values.flat[probe], layout.flat[probe], None) is not None:
                gains = _gains(values, layout.reshape(values.shape), axis)
                if gains is not None and gains.any():
                    return TrainedWeights(node, _scale(gains, node), axis or 0)
    return None if values.any() or codes.any() else TrainedWeights(node, node.scale[:1], 0)


def _axes(values: Array, node: TrainedGrid) -> list[int | None]:
    """One scale, then the axes on which filters have their output channels, then the rest."""
    if values.ndim < 2:
        return [None] if node.axis is None or not values.ndim else [None, 0]
    order = (0, values.ndim - 1, *range(1, values.ndim - 1))
    return [None, *(axis for axis in order if values.shape[axis] > 1)]


def _layouts(codes: Array) -> Iterator[Array]:
    if codes.ndim > _MAX_PERMUTED_AXES:
        return iter([codes])
    return map(codes.transpose, permutations(range(codes.ndim)))


def _gains(values: Array, codes: Array, axis: int | None) -> Array | None:
    """The factor from the codes to the values in each channel, if there is one."""
    others = tuple(index for index in range(values.ndim) if index != axis)
    power = np.square(codes).sum(others, np.float64, keepdims=True)
    products = np.multiply(values, codes, dtype=np.float64).sum(others, keepdims=True)
    gains = (products / np.maximum(power, 1)).astype(np.float32)
    peaks = np.abs(values).max(others, keepdims=True)
    if (np.abs(values - gains * codes) > _TOLERANCE * peaks + _NOTHING).any():
        return None
    return np.where(peaks > _NOTHING, np.abs(gains), 0).reshape(-1)


def _scale(gains: Array, node: TrainedGrid) -> Array:
    """The node's own scales where nothing was folded in, since a fit is off in its last bit."""
    used = gains > 0
    if node.scale.size in (1, gains.size):
        own = np.broadcast_to(node.scale, gains.shape)
        if np.allclose(gains[used], own[used], rtol=_TOLERANCE, atol=0):
            return node.scale
    return fill_unused(gains, ~used)
