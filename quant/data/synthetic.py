"""Seeded inputs, for checking a model that came with no data."""

from __future__ import annotations

import numpy as np

from quant.data.inputs import Input, inputs_of
from quant.data.samples import Samples
from quant.ir.graph import Entry, Model, Shape, Tensor
from quant.ir.grid import Array

_OPEN_IMAGE_SIDE, _OPEN_LENGTH = 128, 32


def synthetic_samples(model: Model, entry: Entry, count: int, seed: int = 0) -> Samples:
    """A sample depends only on the seed and its index."""
    inputs = list(zip(inputs_of(model, entry), entry.subgraph.inputs, strict=True))

    def read(index: int) -> list[Array]:
        random = np.random.default_rng([seed, index])
        return [
            np.array(_values(wanted, _roomy(tensor), random), wanted.dtype, order="C")
            for wanted, tensor in inputs
        ]

    return Samples(count, read)


def _roomy(tensor: Tensor) -> Shape:
    """An open size is declared as 1, which is too small for filters and strides."""
    side = _OPEN_IMAGE_SIDE if len(tensor.shape) == 4 else _OPEN_LENGTH
    sizes = enumerate(tensor.open_shape or tensor.shape)
    return tuple(size if size >= 0 else side if axis else 1 for axis, size in sizes)


def _values(wanted: Input, shape: Shape, random: np.random.Generator) -> Array:
    usage = wanted.usage
    if usage.sizes is not None and shape == (len(usage.sizes),):
        return np.array(usage.sizes)
    if wanted.is_mask:
        keep = _mask(shape, random, padding="mask" in wanted.name.lower())
        # A mask that is added to scores has 0 where it keeps, and any large value hides.
        return np.where(keep, 0, -8) if wanted.is_float and usage.added else keep
    if wanted.dtype.kind in "iu":
        limits = np.iinfo(wanted.dtype)
        low, high = (limits.min, limits.max + 1) if limits.bits == 8 else (0, 10)
        if usage.table:
            return random.integers(0, min(usage.table, limits.max + 1), shape)
        return random.integers(1 if usage.positive else low, high, shape)
    if usage.table:
        return random.integers(0, usage.table, shape)
    if usage.positive:
        return random.uniform(0.25, 4, shape)
    return random.standard_normal(shape, np.float32)


def _mask(shape: Shape, random: np.random.Generator, padding: bool) -> Array:
    """A padding mask keeps at least the first half of its last axis."""
    if not padding or not shape or not shape[-1]:
        return np.asarray(random.random(shape) < 0.5)
    kept = random.integers((shape[-1] + 1) // 2, shape[-1] + 1, (*shape[:-1], 1))
    return np.asarray(np.arange(shape[-1]) < kept)
