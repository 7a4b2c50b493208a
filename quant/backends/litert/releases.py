"""The oldest release of LiteRT that runs an op rightly, with XNNPACK and without.

Operator versions tell only part of that: kernels gained types under an old version, and some
older ones give wrong numbers. benchmarks.forms holds both tables to the releases themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from quant.api.recipe import DEFAULT_RUNTIME, RUNTIMES, Runtime
from quant.backends.backend import Form, Only, unless
from quant.ir.graph import Model, Op
from quant.ops.roles import filter_of

# The version of TensorFlow's source that each was cut from, as `min_runtime_version` counts.
SOURCE_VERSIONS: dict[Runtime, str] = {
    "2.14": "2.14.0",
    "2.16": "2.16.0",
    "litert-1.2": "2.19.0",
    "litert-1.4": "2.20.0",
    "litert-2.1": "2.21.0",
    "litert-2.2": "2.21.0",
    "litert-2.3": "2.21.0",
    "litert-2.4": "2.21.0",
}

# The first operator version that each release added to its resolver.
_NEW_VERSIONS: dict[Runtime, str] = {
    "2.16": "CONV_2D 8 FULLY_CONNECTED 11 GATHER 7 CAST 6 TRANSPOSE_CONV 5 LOG 2 RSQRT 3 "
    "GATHER_ND 5 DILATE 1 REDUCE_WINDOW 1 STABLEHLO_ADD 1 STABLEHLO_MULTIPLY 1 "
    "STABLEHLO_MAXIMUM 1 STABLEHLO_MINIMUM 1 STABLEHLO_SCATTER 1 STABLEHLO_PAD 1 "
    "STABLEHLO_REDUCE_WINDOW 1 STABLEHLO_GATHER 1 STABLEHLO_RNG_BIT_GENERATOR 1",
    "litert-1.2": "DEQUANTIZE 6 EMBEDDING_LOOKUP 4 FULLY_CONNECTED 12 TRANSPOSE 7 CAST 7 "
    "DYNAMIC_UPDATE_SLICE 2 STABLEHLO_AND 1 STABLEHLO_COMPOSITE 1 STABLEHLO_SHIFT_LEFT 1 "
    "STABLEHLO_CASE 1",
    "litert-1.4": "DYNAMIC_UPDATE_SLICE 4",
    "litert-2.1": "ADD 6 CONCATENATION 5 DEQUANTIZE 7 EMBEDDING_LOOKUP 5 FULLY_CONNECTED 14 MUL 8 "
    "SOFTMAX 4 PAD 5 PADV2 5 TRANSPOSE 8 CAST 8 SLICE 7 SIN 2 COS 2 EQUAL 5 NOT_EQUAL 4 SQRT 2 "
    "UNPACK 5 QUANTIZE 4 GELU 3 DYNAMIC_UPDATE_SLICE 5",
    "litert-2.2": "CONCATENATION 7 DEQUANTIZE 9 PAD 6 PADV2 6 GATHER 8 GATHER_ND 6 SPLIT 5 "
    "SPLIT_V 3 CAST 9 PACK 5 UNPACK 6 FILL 5 REVERSE_V2 4 BROADCAST_TO 4",
    "litert-2.4": "DEQUANTIZE 10 EMBEDDING_LOOKUP 6 FULLY_CONNECTED 15 CAST 10 GREATER 3 "
    "BATCH_MATMUL 5 BROADCAST_TO 5",
}
_FIRST_VERSIONS = {
    release: dict(zip(words.split()[::2], map(int, words.split()[1::2]), strict=True))
    for release, words in _NEW_VERSIONS.items()
}


@dataclass(frozen=True)
class Since:
    """Forms of some ops that need a release. Another form does as well if they are `avoidable`."""

    release: Runtime
    labels: tuple[str, ...]
    forms: Only
    avoidable: bool


def since(
    release: Runtime,
    labels: str,
    when: Callable[[Op], object] = lambda op: True,
    avoidable: bool = False,
    **form: Any,
) -> Since:
    limit = unless(lambda op: not when(op), f"it needs the runtime {release}")
    return Since(release, tuple(labels.split()), Only(limit, **form), avoidable)


def _broadcasts_5_axes(op: Op) -> bool:
    return _rank(op) > 4 and op.input(0).shape != op.input(1).shape


def _rank(op: Op) -> int:
    return max(len(tensor.shape) for tensor in op.operands)


_INTEGER = "int8 int16"
_LOOKUP, _DENSE = "EMBEDDING_LOOKUP", "FULLY_CONNECTED"
FORMS = (
    since("2.16", "LOG", compute=_INTEGER),
    since("2.16", "RSQRT TRANSPOSE_CONV", compute="int16"),
    since("2.16", "MUL", _broadcasts_5_axes, compute="int16"),
    since("litert-1.2", "DEQUANTIZE", weights="int4"),
    since("litert-1.2", "TRANSPOSE_CONV", compute="dynamic"),
    since("litert-1.2", f"CONV_2D {_DENSE} {_LOOKUP}", compute="dynamic int16", weights="int4"),
    since("litert-1.2", f"BATCH_MATMUL {_DENSE} {_LOOKUP}", compute="dynamic", scales="channel"),
    since("litert-1.2", _DENSE, weights="int4", scales="channel"),
    since("litert-1.2", _DENSE, lambda op: _rank(op) > 2, compute="int16", scales="channel"),
    since("litert-1.4", "GELU SUM DYNAMIC_UPDATE_SLICE", compute="int16"),
    since("litert-1.4", _LOOKUP, scales="block"),
    since("litert-1.4", _DENSE, avoidable=True, compute="dynamic", weights="int4", scales="tensor"),
    since(
        "litert-1.4",
        "BATCH_MATMUL",
        lambda op: len(op.input(1).shape) > 2,
        avoidable=True,
        compute="dynamic",
        scales="channel",
    ),
    since("litert-2.1", "SQRT", compute=_INTEGER),
    since("litert-2.1", "TILE", compute="int16"),
    since("litert-2.1", "BATCH_MATMUL", compute="int16", weights="int8"),
    since("litert-2.1", f"DEQUANTIZE {_DENSE} {_LOOKUP}", weights="int2"),
    since("litert-2.1", _DENSE, scales="block"),
    since("litert-2.1", "QUANTIZE", lambda op: op.output.dtype == "int16", True, compute="int8"),
    since("litert-2.1", "SQUARED_DIFFERENCE", _broadcasts_5_axes, compute="float32"),
    since("litert-2.1", "SOFTMAX", lambda op: _rank(op) > 4, compute="int16"),
    since("litert-2.1", "MUL", lambda op: _rank(op) > 6),
    since("litert-2.2", "SLICE STRIDED_SLICE", lambda op: _rank(op) > 5),
)


def is_later(release: Runtime, than: Runtime) -> bool:
    return RUNTIMES.index(release) > RUNTIMES.index(than)


def limits_for(runtime: Runtime | None, rows: tuple[Since, ...]) -> Iterator[tuple[str, Only]]:
    """With no runtime, a form is ruled out only if another on the default one does as well."""
    for row in rows:
        if is_later(row.release, runtime or DEFAULT_RUNTIME) and (runtime or row.avoidable):
            yield " ".join(row.labels), row.forms


def oldest_runtime(model: Model) -> tuple[Runtime, Op | None]:
    """The oldest release that runs a file, and an op that no older one does."""
    oldest, cause = RUNTIMES[0], None
    for subgraph in model.subgraphs:
        halves = {op.output for op in subgraph.ops if _widens_float16(op)}
        for op in subgraph.ops:
            for release in (*_releases(op), *_mixed_floats(op, halves)):
                if is_later(release, oldest):
                    oldest, cause = release, op
    return oldest, cause


def _releases(op: Op) -> Iterator[Runtime]:
    for release, first in _FIRST_VERSIONS.items():
        if op.version >= first.get(op.kind, op.version + 1):
            yield release
    rows = [row for row in FORMS if op.kind in row.labels]
    yield from (row.release for row in rows if row.forms.fault(op, Form.written(op)))


def _widens_float16(op: Op) -> bool:
    return op.kind == "DEQUANTIZE" and op.input(0).dtype == "float16"


def _mixed_floats(op: Op, halves: set[Any]) -> Iterator[Runtime]:
    """XNNPACK in LiteRT 1.2 reads a convolution's float32 bias as float16 if its filter is."""
    filter = filter_of(op)
    if (
        filter
        and filter.layout in ("convolution", "depthwise")
        and op.input(filter.index) in halves
    ):
        bias = op.optional_input(filter.bias)
        if bias and bias not in halves:
            yield "litert-1.4"
