"""What LiteRT runs and gets right, with XNNPACK and without. The ops' definitions give the rows."""

from __future__ import annotations

from itertools import takewhile

from quant.backends.backend import Backend, Kernel
from quant.ir.graph import Op
from quant.ops.chain import Chain
from quant.ops.common import axes_of
from quant.ops.definition import Filter, OpDef
from quant.ops.registry import OPS
from quant.ops.roles import has_role

_MAX_INT8_RUN = 8192  # adjacent values that XNNPACK's int8 reduction adds up rightly


def _weight_types(filter: Filter, activations: str) -> tuple[str, ...]:
    if activations == "float32":  # any width can be converted on the way
        return "float32", "int8*", "int4*", "int2*"
    # These two integer kernels read only the first scale.
    star = "" if filter.layout in ("batched", "table") else "*"
    computed = (activations,) if filter.layout == "batched" else ()
    return *(f"int{bits}{star}" for bits in filter.widths(activations)), *computed


def _kernel(row: OpDef) -> Kernel:
    lacks = (
        ("int8", "int16")
        if row.integer is None
        else ()
        if row.integer.int16_version
        else ("int16",)
    )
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


def for_xnnpack(op: Op) -> list[Op]:
    """XNNPACK lacks a float RELU_0_TO_1, and leaving the delegate costs more than a second op."""
    if op.kind != "RELU_0_TO_1" or not op.output.is_float:
        return [op]
    chain = Chain(op.output)
    positive = chain.add("positive", "RELU", op.inputs, op.output.shape)
    chain.add("capped", "MINIMUM", [positive, chain.constant("one", 1)], op.output.shape)
    return chain.finish()


LITERT = Backend(
    name="litert",
    kernels={kind: _kernel(row) for kind, row in OPS.items()},
    unlisted=Kernel((), lacks=("int8", "int16")),
    is_device=False,
    default_io="float32",
    wide_scheme="dynamic",
    looks_up_codes=True,
    needs_int16=_sums_a_long_run,
)
