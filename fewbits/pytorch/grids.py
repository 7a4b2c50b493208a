"""PyTorch's fake quantization as QuantizeLinear and DequantizeLinear pairs, at any bit width.

PyTorch's own exporter takes three ranges only, and no module that still holds an observer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset21 as op

from quant.api.errors import InputError

OPSET = op.version  # the first with 16-bit codes


class FixedGrid(torch.nn.Module):  # type: ignore[misc]
    """What a fake-quant module computes once its observer is off."""

    def __init__(self, trained: Any) -> None:
        super().__init__()
        self.limits = int(trained.quant_min), int(trained.quant_max)
        self.axis = trained.ch_axis if trained.scale.numel() > 1 else None
        # Learnable ones hold both as parameters, and the zero point as a float.
        scale = trained.scale.detach().cpu().float()
        zero_point = trained.zero_point.detach().cpu().float().round().clamp(*self.limits).int()
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)

    def forward(self, x: Any) -> Any:
        grid = self.scale, self.zero_point
        if self.axis is None:
            return torch.fake_quantize_per_tensor_affine(x, *grid, *self.limits)
        return torch.fake_quantize_per_channel_affine(x, *grid, self.axis, *self.limits)


def stand_in(name: str, module: Any) -> Any | None:
    """What replaces a fake-quant module or an observer, of torch.ao or of torchao."""
    if not hasattr(module, "calculate_qparams"):
        return None
    if not getattr(module, "fake_quant_enabled", False):
        return torch.nn.Identity()
    seen = getattr(module.activation_post_process, "min_val", None)
    if seen is not None and not seen.isfinite().any() and (module.scale == 1).all():
        return _Untrained(name)
    return FixedGrid(module)


class _Untrained(torch.nn.Module):  # type: ignore[misc]
    """It does no harm in a branch that inference never takes."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Any) -> Any:
        raise InputError(
            "bad_model",
            f"The fake quantization at {self.name} has seen no data, so it has no range. Train "
            "the prepared model or load its state_dict; or give the float model, with data.",
        )


def translations() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    table: dict[Any, Callable[..., Any]] = {
        aten.fake_quantize_per_tensor_affine.default: _fake_quantize_tensor,
        aten.fake_quantize_per_tensor_affine.tensor_qparams: _fake_quantize_tensor,
        aten.fake_quantize_per_channel_affine.default: _fake_quantize_channels,
    }
    # The op of `convert_pt2e` exists once that is imported. The exporter would drop its limits.
    if converted := getattr(torch.ops.quantized_decomposed, "quantize_per_tensor", None):
        table[converted.default] = _quantize_tensor
    return table


def _fake_quantize_tensor(x: Any, scale: Any, zero_point: Any, low: int, high: int) -> Any:
    scalars = (op.Squeeze(v) if isinstance(v, ir.Value) else v for v in (scale, zero_point))
    return _fake_quantize(x, *scalars, low=low, high=high)


def _fake_quantize_channels(
    x: Any, scale: Any, zero_point: Any, axis: int, low: int, high: int
) -> Any:
    return _fake_quantize(x, scale, zero_point, low=low, high=high, axis=axis)


def _fake_quantize(x: Any, *grid: Any, low: int, high: int, **axis: int) -> Any:
    holding = (np.int8, np.uint8, np.int16, np.uint16)
    dtype = next(t for t in holding if np.iinfo(t).min <= low and high <= np.iinfo(t).max)
    scale, zero_point = _typed(grid[0], np.float32), _typed(grid[1], dtype)
    codes = _clipped(op.QuantizeLinear(x, scale, zero_point, **axis), low, high, dtype)
    return op.DequantizeLinear(codes, scale, zero_point, **axis)


def _quantize_tensor(x: Any, scale: float, zero_point: int, low: int, high: int, dtype: int) -> Any:
    stored = ir.DataType(dtype).numpy()
    codes = op.QuantizeLinear(x, _typed(scale, np.float32), _typed(zero_point, stored))
    return _clipped(codes, low, high, stored)


def _clipped(codes: Any, low: int, high: int, dtype: Any) -> Any:
    if (low, high) == (np.iinfo(dtype).min, np.iinfo(dtype).max):
        return codes
    return op.Clip(codes, _typed(low, dtype), _typed(high, dtype))


def _typed(value: Any, dtype: Any) -> Any:
    if isinstance(value, ir.Value):
        return op.Cast(value, to=ir.DataType.from_numpy(np.dtype(dtype)))
    return op.Constant(value=ir.tensor(np.array(value, dtype)))
