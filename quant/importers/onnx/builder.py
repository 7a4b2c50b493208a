"""Appends TFLite ops of known shapes, as NumPy would spell them. Ops on constants are computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from math import prod
from typing import Any

import numpy as np

from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import Split
from quant.ir.weights import Weight
from quant.ops.chain import Chain
from quant.ops.registry import OPS

Operand = Tensor | Array | float

COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
# The highest rank that every broadcasting, slicing and padding kernel takes (comparisons.cc).
MAX_RANK = 4
MAX_XNNPACK_RANK = 6  # past which it fails to load, rather than leave the op to LiteRT
# Kernels that lack a type compute it in int32.
_LACKING = {
    "int64": ("ABS", "ARG_MAX", "ARG_MIN", "DIV", "FLOOR_DIV", "POW", "SIGN", "SPLIT"),
    "bool": ("PAD", "PADV2", "MIRROR_PAD", "SPLIT", "SPLIT_V", "ARG_MAX", "ARG_MIN", "SLICE"),
}
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "RSQRT": lambda values: 1 / np.sqrt(values),
}
_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}


class Builder:
    """Collects one subgraph's ops. New tensors are named after `scope`, the node in hand."""

    def __init__(self, subgraphs: list[Subgraph], scope: str = "") -> None:
        self.subgraphs = subgraphs
        self.scope = scope
        self.ops: list[Op] = []
        self.producers: dict[Tensor, Op] = {}

    def constant(self, values: Any, dtype: str = "float32") -> Tensor:
        return Tensor.constant(f"{self.scope}/constant", values, dtype)

    def tensor(self, role: str, shape: Sequence[int], dtype: str) -> Tensor:
        return Tensor(f"{self.scope}/{role}{len(self.ops)}", tuple(map(int, shape)), dtype)

    def append(self, op: Op) -> list[Tensor]:
        self.ops.append(op)
        self.producers |= dict.fromkeys(op.outputs, op)
        return op.outputs

    def op(
        self, kind: str, inputs: Sequence[Any], shape: Sequence[int], dtype: str = "", **fields: Any
    ) -> Tensor:
        """Inputs that are not tensors become int32 constants. The first has the result's type."""
        operands = [
            t if t is None or isinstance(t, Tensor) else self.constant(t, "int32") for t in inputs
        ]
        given = inputs[0].dtype if isinstance(inputs[0], Tensor) else "float32"
        if kind in _LACKING.get(given, ()):
            operands = [t and (self.narrowed(t) if t.dtype == given else t) for t in operands]
            narrow = self.op(kind, operands, shape, "" if kind[:4] != "ARG_" else dtype, **fields)
            return self.cast(narrow, dtype or given)
        result = self.tensor(kind.lower(), shape, dtype or given)
        named = OPS[kind].options if kind in OPS else None
        options = named(**fields) if named else None
        self.append(Op(kind, operands, [result], options))
        return result

    def origin(self, tensor: Tensor, *kinds: str) -> Tensor:
        """What the tensor was before any ops of these kinds."""
        while (op := self.producers.get(tensor)) and op.kind in kinds:
            tensor = op.input(0)
        return tensor

    def apply(self, kind: str, *operands: Operand, **fields: Any) -> Tensor:
        """An op that works value by value, and broadcasts."""
        typed = [t for t in operands[kind == "SELECT_V2" :] if isinstance(t, Tensor)]
        dtype = typed[0].dtype if typed else "float32"
        tensors = [t if isinstance(t, Tensor) else self.constant(t, dtype) for t in operands]
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        if kind in _ON_CONSTANTS and all(tensor.is_constant for tensor in tensors):
            return self.constant(_ON_CONSTANTS[kind](*(t.values for t in tensors)), dtype)
        if kind in ("ADD", "MUL", "MAXIMUM", "MINIMUM") and tensors[0].is_constant:
            tensors.reverse()
        first, last = tensors[0], tensors[-1]
        if kind == "SELECT_V2" and first.is_constant and first.values.all() == first.values.any():
            return self.broadcast(tensors[1] if first.values.all() else last, shape)
        may_vanish = kind in _NEUTRAL and last.is_constant and first.shape == shape
        if may_vanish and (last.values == _NEUTRAL[kind]).all():
            return first
        tensors = [self.reshape(t, ()) if t.size == 1 and t.is_constant else t for t in tensors]
        broadcasts = any(tensor.shape not in ((), shape) for tensor in tensors)
        if len(shape) > (MAX_RANK if broadcasts else MAX_XNNPACK_RANK):
            tensors = self._merged(tensors, shape)
        inner = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        result = self.op(kind, tensors, inner, "bool" if kind in COMPARISONS else dtype, **fields)
        return self.reshape(result, shape)

    def _merged(self, tensors: list[Tensor], shape: tuple[int, ...]) -> list[Tensor]:
        """The operands, with neighbouring axes merged wherever they broadcast alike."""
        sides = [(1,) * (len(shape) - len(t.shape)) + t.shape for t in tensors]
        columns = [column for column in zip(*sides, strict=True) if max(column) > 1]
        runs = [list(run) for _, run in groupby(columns, lambda c: [size > 1 for size in c])]
        if len(runs) > MAX_RANK:
            return [self.reshape(self.broadcast(t, shape), [-1]) if t.shape else t for t in tensors]
        merged = [np.prod(run, axis=0) for run in runs]
        return [self.reshape(t, [run[i] for run in merged]) for i, t in enumerate(tensors)]

    def add(self, first: Operand, second: Operand) -> Tensor:
        return self.apply("ADD", first, second)

    def sub(self, first: Operand, second: Operand) -> Tensor:
        return self.apply("SUB", first, second)

    def mul(self, first: Operand, second: Operand) -> Tensor:
        return self.apply("MUL", first, second)

    def select(self, condition: Tensor | Array, chosen: Operand, other: Operand) -> Tensor:
        if not isinstance(condition, Tensor):
            condition = self.constant(condition, "bool")
        return self.apply("SELECT_V2", condition, chosen, other)

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        if x.dtype == dtype:
            return x
        if x.is_constant:
            return _derived(x, x.values.astype(dtype))
        if (maker := self.producers.get(x)) and maker.kind == "CAST":
            source = maker.input(0)
            if source.dtype == dtype and np.can_cast(dtype, x.dtype):
                return source
        return self.op("CAST", [x], x.shape, dtype)

    def narrowed(self, x: Tensor) -> Tensor:
        """As int32. Exporters write "no limit" as the largest int64, so constants saturate."""
        if x.is_constant:
            return self.constant(np.clip(x.values.astype(np.int64), -(2**31), 2**31 - 1), "int32")
        return self.cast(x, "int32")

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        sizes = np.broadcast_to(False, x.size).reshape(tuple(shape)).shape
        if sizes == x.shape:
            return x
        if x.is_constant:
            return _derived(x, x.values.reshape(sizes))
        x = self.origin(x, "RESHAPE")
        return x if sizes == x.shape else self.op("RESHAPE", [x, sizes], sizes)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == list(range(len(x.shape))):
            return x
        if x.is_constant:
            return _derived(x, x.values.transpose(order))
        return self.op("TRANSPOSE", [x, list(order)], [x.shape[axis] for axis in order])

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        order = list(range(len(x.shape)))
        order.insert(target % len(order), order.pop(source))
        return self.transpose(x, order)

    def slice(self, x: Tensor, picks: dict[int, range]) -> Tensor:
        """The values at a range of indices on each of some axes."""
        picks = {axis: at for axis, at in picks.items() if at != range(x.shape[axis])}
        if not picks:
            return x
        if x.is_constant or len(x.shape) > MAX_RANK + 1:
            for axis, indices in picks.items():
                x = self._taken(x, np.array(indices, np.int64), axis)
            return x
        ranges = [picks.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        shape, backward = [len(at) for at in ranges], [a for a in picks if picks[a].step < 0]
        if backward:
            x = self.slice(x, {a: at[::-1] if a in backward else at for a, at in picks.items()})
            for axis in backward:
                x = self.op("REVERSE_V2", [x, [axis]], shape)
            return x
        begins, steps = [at[0] for at in ranges], [at.step if len(at) > 1 else 1 for at in ranges]
        if set(steps) == {1}:
            return self.op("SLICE", [x, begins, shape], shape)
        return self.op("STRIDED_SLICE", [x, begins, [at[-1] + 1 for at in ranges], steps], shape)

    def take(self, x: Tensor, indices: Array, axis: int) -> Tensor:
        """As `numpy.take`. Evenly spaced indices make a slice, which more runtimes have."""
        picks = np.arange(x.shape[axis])[indices]
        flat = picks.ravel().tolist()
        even = range(flat[0], flat[-1] + 1, max(flat[1] - flat[0], 1) if flat[1:] else 1)
        if x.is_constant or len(even) != len(flat) or list(even) != flat:
            return self._taken(x, picks, axis)
        shape = (*x.shape[:axis], *picks.shape, *x.shape[axis + 1 :])
        return self.reshape(self.slice(x, {axis: even}), shape)

    def _taken(self, x: Tensor, indices: Array, axis: int) -> Tensor:
        if x.is_constant:
            return _derived(x, x.values.take(indices, axis))
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return self.reshape(self.gather(x, self.constant(indices.ravel(), "int32"), axis), shape)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return self.op("GATHER", [x, indices], shape, axis=axis)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        parts = [part for part in parts if part.size] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        if all(part.is_constant for part in parts):
            return _derived(parts[0], np.concatenate([part.values for part in parts], axis))
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.op("CONCATENATION", parts, shape, axis=axis % len(shape))

    def stack(self, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
        shape = (*parts[0].shape[:axis], 1, *parts[0].shape[axis:])
        return self.concat([self.reshape(part, shape) for part in parts], axis)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> list[Tensor]:
        if x.is_constant or not x.is_float or len(set(sizes)) > 1 or len(sizes) == 1:
            ends = np.cumsum(sizes).tolist()
            return [
                self.slice(x, {axis: range(end - size, end)}) if size else self._empty(x, axis)
                for size, end in zip(sizes, ends, strict=True)
            ]
        shape = (*x.shape[:axis], sizes[0], *x.shape[axis + 1 :])
        parts = [self.tensor(f"part{place}_", shape, x.dtype) for place in range(len(sizes))]
        options = Split(num_splits=len(sizes))
        return self.append(Op("SPLIT", [self.constant(axis, "int32"), x], parts, options))

    def _empty(self, x: Tensor, axis: int) -> Tensor:
        return self.constant(np.zeros((*x.shape[:axis], 0, *x.shape[axis + 1 :])), x.dtype)

    def pad(
        self, x: Tensor, amounts: Sequence[Sequence[int]], value: Tensor | None = None
    ) -> Tensor:
        if not np.any(amounts):
            return x
        shape = np.sum(amounts, axis=1) + x.shape
        if len(shape) > MAX_RANK + 1:
            for axis, (amount, size) in enumerate(zip(amounts, shape, strict=True)):
                rows = self.reshape(x, (prod(x.shape[:axis]), x.shape[axis], -1))
                rows = self.pad(rows, [(0, 0), amount, (0, 0)], value)
                x = self.reshape(rows, (*x.shape[:axis], size, *x.shape[axis + 1 :]))
            return x
        if value is None or (value.is_constant and not value.values.any()):
            return self.op("PAD", [x, amounts], shape)
        return self.op("PADV2", [x, amounts, self.reshape(value, ())], shape)

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        if x.size == prod(shape):
            return self.reshape(x, shape)
        if x.is_constant:
            return _derived(x, np.broadcast_to(x.values, shape))
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        return self.op("BROADCAST_TO", [x, list(shape)], shape)

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        """The reduced axes stay, with size 1."""
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        if prod(shape) == x.size:
            return x
        if len(shape) > MAX_XNNPACK_RANK:
            first = min(axes)
            rows = self.reduce(
                kind, self.reshape(x, (prod(shape[:first]), x.shape[first], -1)), [1]
            )
            x = self.reshape(rows, (*shape[: first + 1], *x.shape[first + 1 :]))
            return self.reduce(kind, x, sorted(axes)[1:])
        return self.op(kind, [x, sorted(axes)], shape, keep_dims=True)

    def dense(self, x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
        """`weights` has a row for each result."""
        chain = Chain(self.tensor("fully_connected", (*x.shape[:-1], weights.shape[0]), x.dtype))
        chain.dense("product", x, weights, bias)
        return self.append(*chain.finish())[0]


def _derived(source: Tensor, values: Array) -> Tensor:
    return Tensor(source.name, values.shape, values.dtype.name, Weight(np.asarray(values)))
