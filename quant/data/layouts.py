"""With the recipe's `layout`, images may come as the source takes them or as the result does."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from quant.api.errors import InputError
from quant.data.inputs import Input
from quant.data.samples import Samples
from quant.ir.grid import Array


def in_either_layout(open_for: Callable[[list[Input]], Samples], inputs: list[Input]) -> Samples:
    """Samples for the inputs, from data that may have its channels at the other end."""
    try:
        return open_for(inputs)
    except InputError as mismatch:
        for axes in ((0, 3, 1, 2), (0, 2, 3, 1)) if mismatch.code == "shape_mismatch" else ():
            try:
                return _turned_back(open_for([_turned(one, axes) for one in inputs]), axes)
            except InputError as error:
                if error.code != "shape_mismatch":
                    raise
        raise


def _turned(wanted: Input, axes: tuple[int, ...]) -> Input:
    if len(wanted.shape) != len(axes):
        return wanted
    return replace(wanted, shape=tuple(wanted.shape[axis] for axis in axes))


def _turned_back(samples: Samples, axes: tuple[int, ...]) -> Samples:
    def read(index: int) -> list[Array]:
        arrays = samples.read(index)
        return [a.transpose(np.argsort(axes)).copy() if a.ndim == len(axes) else a for a in arrays]

    return replace(samples, read=read)
