"""What LiteRT runs and gets right, with XNNPACK and without. The ops' definitions give the rows."""

from __future__ import annotations

from itertools import takewhile
from typing import get_args

from quant.api.recipe import LayerScheme
from quant.backends.backend import Backend, Kernel, Only, never, rows
from quant.ir.graph import Op
from quant.ops.common import axes_of
from quant.ops.convolution import is_grouped
from quant.ops.definition import Filter, OpDef
from quant.ops.registry import OPS
from quant.ops.roles import has_role

_MAX_INT8_RUN = 8192  # adjacent values that XNNPACK's int8 reduction adds up rightly


def _weight_types(filter: Filter, activations: str) -> tuple[str, ...]:
    if activations == "float32":
        return "float32", *(f"int{bits}*" for bits in filter.hybrid)
    # These two integer kernels read only the first scale.
    star = "" if filter.layout in ("batched", "table") else "*"
    computed = (activations,) if filter.layout == "batched" else ()
    return *(f"int{bits}{star}" for bits in filter.widths(activations)), *computed


def _kernel(row: OpDef) -> Kernel:
    lacks: tuple[str, ...] = ("int8", "int16")
    if row.integer:
        lacks = () if row.integer.int16_version else ("int16",)
    types = ("float32", "int8", "int16")
    weights = {dtype: _weight_types(row.filter, dtype) for dtype in types} if row.filter else {}
    return Kernel((), weights=weights, lacks=lacks)


def _sums_a_long_run(op: Op) -> bool:
    if not has_role(op, "sum") or not op.input(1).is_constant:
        return False
    shape, run = op.input(0).open_shape or op.input(0).shape, 1
    for axis in takewhile(axes_of(op).__contains__, reversed(range(len(shape)))):
        run *= shape[axis] if shape[axis] >= 0 else _MAX_INT8_RUN + 1
    return run > _MAX_INT8_RUN


_ONE_SCALE = "it needs a scale for each channel"
# Given a single scale, these kernels return garbage or refuse.
_LIMITS = (
    ("DEPTHWISE_CONV_2D", Only(never(_ONE_SCALE), compute="dynamic", scales="tensor")),
    (
        "CONV_2D",
        Only(lambda op: _ONE_SCALE if is_grouped(op) else None, "dynamic", scales="tensor"),
    ),
    ("FULLY_CONNECTED", Only(never(_ONE_SCALE), weights="int2", scales="tensor")),
)

LITERT = Backend(
    name="litert",
    kernels={kind: _kernel(row) for kind, row in OPS.items()} | rows("QUANTIZE DEQUANTIZE", ""),
    unlisted=Kernel((), lacks=("int8", "int16")),
    is_device=False,
    schemes=get_args(LayerScheme),
    has_releases=True,
    default_io="float32",
    wide_scheme="dynamic",
    looks_up_codes=True,
    needs_int16=_sums_a_long_run,
).limited(_LIMITS)
