"""Folds into a layer the ops that only scale, shift or reorder its channels.

ONNX writes a dense layer's bias as an op of its own, and exporters leave batch norms in.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.importers.trained.nodes import fill_unused
from quant.ir.edit import expand, sole_consumers
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.grid import Array, TrainedWeights, along
from quant.ir.options import Gather
from quant.ir.weights import Weight
from quant.ops.chain import Chain
from quant.ops.definition import Filter
from quant.ops.roles import constant_filter, shared_filters

# PyTorch's quantization-aware layers divide by a batch norm's gain just before they apply it. What
# is left of the two is a few roundings of float32.
_CANCELLED = 1e-6


def share_constants(model: Model) -> None:
    """Constants so far are views of the file's arrays. Equal views become one contiguous buffer."""
    weights: dict[object, tuple[Array, Weight]] = {}  # holding the view keeps its address unique
    for tensor in model.tensors():
        if tensor.is_constant:
            view = np.asarray(tensor.values)
            key = view.ctypes.data, view.shape, view.strides, view.dtype
            if key not in weights:
                weights[key] = view, Weight(np.asarray(view, order="C"))
            tensor.weight = weights[key][1]


def fold_into_filters(model: Model) -> None:
    shared = shared_filters(model)
    for subgraph in model.subgraphs:
        sole, folded = sole_consumers(subgraph), set()
        for op in subgraph.ops:
            filter = constant_filter(op)
            if filter is None or filter.bias is None:
                continue
            result, weights = op.output, op.input(filter.index)
            in_blocks = weights.trained and weights.trained.block
            layer = _Layer(op, filter, may_change=weights not in shared and not in_blocks)
            while (reader := sole.get(op.output)) and layer.takes(reader):
                op.origin, op.outputs = op.layer, reader.outputs
                folded.add(reader)
            if op.output is not result:
                layer.finish()
        subgraph.ops = [op for op in subgraph.ops if op not in folded]


def lone_norms_as_filters(subgraph: Subgraph) -> None:
    """A batch norm with no layer before it becomes one op, which rounds once and needs no range."""
    sole, producers = sole_consumers(subgraph), subgraph.producers()

    def rule(shift: Op) -> list[Op] | None:
        scale = producers.get(shift.input(0)) if shift.kind == "ADD" else None
        if (
            not scale
            or scale.kind != "MUL"
            or scale.output not in sole
            or not shift.output.is_float
        ):
            return None
        x, constants = scale.input(0), (scale.input(1), shift.input(1))
        if x.shape != shift.output.shape or not all(map(_is_finite_constant, constants)):
            return None
        sides = np.broadcast_shapes((1,) * len(x.shape), *(tensor.shape for tensor in constants))
        axes, maker = [axis for axis, side in enumerate(sides) if side > 1], producers.get(x)
        is_trained = maker and maker.trained_grid and x.shape and len(axes) < 2
        # After a product, these are the gain and the offset of a layer norm.
        is_image = len(sides) == 4 and axes == [3] and not (maker and maker.kind in ("MUL", "DIV"))
        if not (is_trained or is_image):
            return None
        chain, order = Chain(shift.output), sorted(range(len(sides)), key=axes.__contains__)
        numbers = (tensor.values.ravel() for tensor in constants)
        result = chain.affine("norm", chain.transposed(x, *order), *numbers)
        return chain.finish(chain.transposed(result, *np.argsort(order).tolist()))

    expand(subgraph, rule)


def _is_finite_constant(tensor: Tensor) -> bool:
    return tensor.is_constant and bool(np.isfinite(tensor.values).all())


class _Layer:
    """Its result becomes gain * (the weights' product)[picks] + bias."""

    def __init__(self, op: Op, filter: Filter, may_change: bool) -> None:
        self.op, self.filter, self.may_change = op, filter, may_change
        self.weights, self.old_bias = op.input(filter.index), op.optional_input(filter.bias)
        self.channels = op.output.shape[-1]
        self.picks: Array = np.arange(self.channels)
        self.gain: Array = np.ones(self.channels)
        self.bias: Array = self.gain * (self.old_bias.values if self.old_bias else 0)

    def takes(self, reader: Op) -> bool:
        operand = reader.optional_input(1)
        if not operand or not operand.is_constant or reader.output.shape != self.op.output.shape:
            return False
        values = operand.values.ravel()
        if reader.kind == "GATHER" and self._may_pick(reader):
            self.picks, self.gain, self.bias = (
                a[values] for a in (self.picks, self.gain, self.bias)
            )
            return True
        per_channel = values.size == 1 or operand.shape[-1:] == values.shape
        if not per_channel or not _is_finite_constant(operand):
            return False
        if reader.kind in ("ADD", "SUB"):
            self.bias = self.bias + (values if reader.kind == "ADD" else -values)
        elif self.may_change and (reader.kind == "MUL" or (reader.kind == "DIV" and values.all())):
            factor = values if reader.kind == "MUL" else 1 / values.astype(np.float64)
            self.gain, self.bias = self.gain * factor, self.bias * factor
        else:
            return False
        return True

    def _may_pick(self, gather: Op) -> bool:
        """A GATHER of channels comes before the DEPTH_TO_SPACE of a pixel shuffle."""
        is_grouped = self.weights.shape[-1] != self.op.input(self.filter.source).shape[-1]
        on_channels = gather.options_as(Gather).axis == len(self.op.output.shape) - 1
        return self.may_change and on_channels and not is_grouped and self.filter.axis == 0

    def finish(self) -> None:
        op, filter, weights = self.op, self.filter, self.weights
        assert filter.bias is not None
        name = self.old_bias.name if self.old_bias else f"{op.name}/bias"
        op.inputs[filter.bias] = Tensor.constant(name, self.bias)
        gain = np.where(np.abs(self.gain - 1) < _CANCELLED, 1, self.gain).astype(np.float32)
        if (gain == 1).all() and (np.diff(self.picks) == 1).all():
            return
        values = weights.values.take(self.picks, filter.axis)
        values *= along(gain, filter.axis, values.ndim)
        op.inputs[filter.index] = replace(weights.with_values(values), trained=self._trained(gain))

    def _trained(self, gain: Array) -> TrainedWeights | None:
        trained = self.weights.trained
        if not trained or not trained.varies_only_along(self.filter.axis):
            return None
        scale = np.broadcast_to(trained.scale, self.channels)[self.picks] * np.abs(gain)
        scale = fill_unused(scale, scale == 0)
        return replace(trained, scale=scale if np.ptp(scale) else scale[:1], axis=self.filter.axis)
