"""Grids for filters, biases and other constants."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.api.errors import InputError
from quant.api.recipe import Weights
from quant.backends.backend import Backend, Form
from quant.ir.graph import Op, Tensor
from quant.ir.grid import STORAGE_BITS, Array, Grid, Range, TrainedWeights, along
from quant.ir.moved_grids import MovedGrids
from quant.ir.precision import Precision
from quant.ops.definition import Filter
from quant.ops.roles import filter_layout, weight_axis
from quant.plan.trained import covering_grid
from quant.system.pages import release_pages

# Half of the accumulator is left for the products. int16 kernels accumulate in 48 bits.
_MAX_BIAS = {"int8": 2.0**30, "int16": 2.0**44}
# Kernels cannot represent a much smaller factor from the accumulator to the output.
_MIN_RESCALE = 2.0**-30
_BLOCK_MULTIPLE = 32  # of XNNPACK's blockwise kernels


def bias_grid(source: Grid, weights: Grid) -> Grid:
    dtype = "int64" if source.dtype == "int16" else "int32"
    return Grid.full(dtype, source.step * weights.scale.astype(np.float64))


def constant_grid(tensor: Tensor, span: Range, dtype: str) -> Grid:
    """The grid for a constant that is not a filter."""
    if tensor.trained and np.ptp(tensor.trained.scale) == 0:
        step = float(tensor.trained.scale.flat[0])
        low, high = (round(end / step) if step else 0 for end in span)
        low, high = min(low, 0), max(high, 0)
        if step and dtype == "int8" and high - low <= 255:
            return Grid.full(dtype, step, -128 - low)
        if step and dtype == "int16" and max(-low, high) <= 32767:
            return Grid.full(dtype, step)
    return covering_grid(dtype, span)


def _compute(op: Op, precision: Precision) -> str:
    """A lookup reads its table's codes itself, where other weights are converted first."""
    reads_codes = precision.is_weight_only and filter_layout(op) == "table"
    return "dynamic" if reads_codes else precision.compute


class FilterGrids:
    """Chooses the grids of filters for one recipe and target."""

    def __init__(self, weights: Weights, target: Backend, moves: MovedGrids) -> None:
        self.weights = weights
        self.target = target
        self.moves = moves
        self.saturated_biases: list[Op] = []

    def choose(self, op: Op, filter: Filter, precision: Precision) -> Grid:
        tensor = op.input(filter.index)
        axis = weight_axis(op, filter)
        if tensor.size and not np.isfinite([tensor.values.min(), tensor.values.max()]).all():
            raise InputError(
                "bad_model",
                f"The weights {tensor.name} hold values that are infinite or not numbers, as "
                "training leaves them once it diverges. Export an earlier checkpoint.",
            )
        kept = self._trained(op, filter, precision, axis) if tensor.trained else None
        if kept is not None:
            return kept
        bits = 8 if tensor.trained else precision.weight_bits
        high = 2 ** (bits - 1) - 1
        low = -high - (not self.weights.narrow_range)
        storage = self.storage(op, filter, precision, low, high)
        if self._takes_blocks(op, precision, storage):
            return _blockwise(tensor.values, self.weights.block_size or 0, low, high)
        per_axis = self._per_axis(op, precision, storage)
        per_axis &= self.weights.per_axis or tensor.trained is not None
        scale = covering_scale(tensor.values, axis if per_axis else None, low, high)
        release_pages(tensor.size)
        return self._grid(op, precision, storage, scale, low, high, axis)

    def _per_axis(self, op: Op, precision: Precision, storage: str) -> bool:
        one_grid = filter_layout(op) == "table" and precision.is_integer  # with its result
        return not one_grid and self.target.per_axis(op, _compute(op, precision), storage)

    def storage(self, op: Op, filter: Filter, precision: Precision, low: int, high: int) -> str:
        compute = _compute(op, precision)
        widths = (2, 4, 8) if compute == "float32" else filter.widths(precision.dtype)
        for storage in ("int2", "int4"):
            bits = STORAGE_BITS[storage]
            fits = -(2 ** (bits - 1)) <= low and high < 2 ** (bits - 1)
            if fits and bits in widths and self.target.packs(op, compute, storage):
                return storage
        return "int8"

    def _takes_blocks(self, op: Op, precision: Precision, storage: str) -> bool:
        block = self.weights.block_size
        matrix = filter_layout(op) in ("dense", "table") and len(op.input(1).shape) == 2
        whole = bool(block and op.input(1).shape[-1] % block == 0)
        runs = matrix and self.target.takes(op, Form("dynamic", storage, "block"))
        return whole and runs and storage == "int4" and not precision.is_integer

    def _grid(
        self,
        op: Op,
        precision: Precision,
        storage: str,
        scale: Array,
        low: int,
        high: int,
        axis: int,
    ) -> Grid:
        if not self.target.takes(op, Form(_compute(op, precision), storage)):
            scale = np.broadcast_to(scale, op.input(1).shape[axis])  # it insists on one for each
            if filter_layout(op) == "convolution" and not np.ptp(scale):
                # The hybrid kernel takes equal scales for one, and then reads stray memory.
                scale = np.append(scale[:-1], scale[-1] * (1 + 2.0**-20))
        return replace(Grid.full(storage, scale, 0, axis), low=low, high=high)

    def _trained(self, op: Op, filter: Filter, precision: Precision, axis: int) -> Grid | None:
        tensor = op.input(filter.index)
        assert tensor.trained is not None
        if tensor.trained.block:
            return self._trained_blocks(op, tensor, tensor.trained, precision)
        node, scale = tensor.trained.node, np.abs(tensor.trained.scale).reshape(-1)
        live = scale[scale > 0]
        scale = np.where(scale > 0, scale, live.max() if live.size else 1).astype(np.float32)
        scale = scale[:1] if np.ptp(scale) == 0 else scale
        codes = np.rint(tensor.values / along(scale, tensor.trained.axis, len(tensor.shape)))
        low, high = min(int(codes.min()), 0), max(int(codes.max()), 0)
        storage = self.storage(op, filter, precision, low, high)
        if node.num_bits > 4 or (scale.size > 1 and not self._per_axis(op, precision, storage)):
            storage = "int8"
        if low < -128 or high > 127:
            cause = f"its codes reach from {low} to {high}, and weights are stored in -128..127"
        elif scale.size > 1 and tensor.trained.axis % len(tensor.shape) != axis:
            cause = "its scales do not lie along the op's output channels"
        elif scale.size > 1 and not self._per_axis(op, precision, storage):
            cause = f"{op.kind} takes one scale for all its weights here"
        else:
            return self._grid(op, precision, storage, scale, low, high, axis)
        self.moves.add(node, tensor.name, cause)
        return None

    def _trained_blocks(
        self, op: Op, tensor: Tensor, trained: TrainedWeights, precision: Precision
    ) -> Grid | None:
        """The codes are kept. Each scale goes to the next that the kernel holds."""
        block, width = trained.block, tensor.shape[-1]
        if precision.is_integer or filter_layout(op) not in ("dense", "table"):
            cause = "only dense layers and tables with float activations take a scale per block"
        elif block % _BLOCK_MULTIPLE or width % block:
            cause = f"its blocks of {block} are no multiple of {_BLOCK_MULTIPLE} that divides a row"
        else:
            blocks = tensor.values.reshape(*trained.scale.shape, block)
            low = round(float((blocks.min(-1) / trained.scale).min()))
            high = round(float((blocks.max(-1) / trained.scale).max()))
            if low >= -8 and high <= 7:
                return replace(Grid.full("int4", block_scales(trained.scale)), block=block)
            cause = f"its codes reach from {low} to {high}, and blocks are stored in -8..7"
        self.moves.add(trained.node, tensor.name, cause)
        return None

    def fitted_to_kernel(self, op: Op, filter: Filter, grid: Grid, source: Grid, out: Grid) -> Grid:
        """Raise the scales of nearly dead channels, whose bias would overflow the accumulator."""
        bias = op.optional_input(filter.bias)
        floor = least_scales(grid, bias.values if bias else None, source, out)
        if (grid.scale >= floor).all():
            return grid
        tensor = op.input(filter.index)
        raised = replace(grid, scale=np.maximum(grid.scale, floor).astype(np.float32))
        # It matters only if the channel's weights could move the output by a step.
        shift = np.abs(
            raised.decode(raised.encode(tensor.values)) - grid.decode(grid.encode(tensor.values))
        )
        others = tuple(index for index in range(shift.ndim) if index != grid.axis)
        if shift.sum(axis=others).max() * np.abs(source.range).max() > out.step / 2:
            self.saturated_biases.append(op)
            if tensor.trained:
                self.moves.add(tensor.trained.node, tensor.name, "the bias would overflow with it")
        return raised


def least_scales(grid: Grid, bias: Array | None, source: Grid, out: Grid) -> Array:
    """The finest weight scales with which the kernel still holds the bias and the rescaling."""
    floor = np.full(1, _MIN_RESCALE * out.step / source.step)
    if bias is not None:
        floor = np.maximum(floor, np.abs(bias) / (source.step * _MAX_BIAS[source.dtype]))
    return floor if grid.per_axis else floor.max(keepdims=True)


def covering_scale(values: Array, axis: int | None, low: int, high: int) -> Array:
    others = tuple(index for index in range(values.ndim) if index != axis)
    scale = np.atleast_1d(np.maximum(values.max(axis=others) / high, values.min(axis=others) / low))
    # A dead channel borrows a live one's scale, which keeps its bias as fine as the others'.
    alive = scale > 1e-30
    return np.where(alive, scale, scale[alive].min() if alive.any() else 1e-6)


def block_scales(scales: Array) -> Array:
    """The next that serve: the file holds float16, and XNNPACK keeps only bfloat16's 8 bits."""
    fraction, exponent = np.frexp(np.maximum(scales, 2.0**-14))
    return np.asarray(np.ldexp(np.ceil(fraction * 256) / 256, exponent))


def _blockwise(values: Array, block: int, low: int, high: int) -> Grid:
    scale = covering_scale(values.reshape(-1, block), 0, low, high).reshape(len(values), -1)
    release_pages(values.size)
    return replace(Grid.full("int4", block_scales(scale)), low=low, high=high, block=block)
