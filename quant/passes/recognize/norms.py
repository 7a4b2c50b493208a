"""Rewrites layer norm and RMS norm so that no tensor holds squares, which 8 bits cannot.

Exporters spell these in many ways. So the ops after a tensor x are evaluated as polynomials in x,
its mean m and r = 1/sqrt(variance + epsilon), and results of the form gain * (x - m) * r + offset
are recognised whatever the order of their ops.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quant.ir.edit import expand, prune
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import Arithmetic, BatchMatMul, Fused
from quant.ops.chain import Chain
from quant.ops.roles import constant_filter, filter_layout

# Powers of x, m, the mean square v and r, each with a number or one per channel.
Polynomial = dict[tuple[int, ...], Array]

_ONE, _X, _M, _V = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0)
_R, _XR, _MR, _SQRT = (0, 0, 0, 1), (1, 0, 0, 1), (0, 1, 0, 1), (0, 0, 0, -1)
_UNIT = np.ones(1)
_MAX_OPS = 64


@dataclass
class _Norm:
    """What was found after one tensor. `results` have a gain and an offset."""

    source: Tensor
    centred: bool = False
    epsilon: float | None = None

    def evaluate(self, op: Op, operands: list[Polynomial]) -> Polynomial | None:
        if op.activation != "NONE":
            return None
        first, last = operands[0], operands[-1]
        match op.kind:
            case "ADD" | "SUB":
                return _sum(first, last, 1 if op.kind == "ADD" else -1)
            case "NEG":
                return _sum({}, first, -1)
            case "MUL" | "SQUARE":
                return _product(first, last)
            case "SQUARED_DIFFERENCE":
                return _product(difference := _sum(first, last, -1), difference)
            case "DIV" if len(last) == 1:
                ((powers, factor),) = last.items()
                return _product(first, {tuple(-power for power in powers): 1 / factor})
            case "MEAN" | "SUM" if self._reduces_channels(op):
                count = self.source.shape[-1] if op.kind == "SUM" else 1
                return self._mean(first, count)
            case "RESHAPE" if op.output.size * self.source.shape[-1] == self.source.size:
                return first
            case "RSQRT" | "SQRT" if self.epsilon is None and _close(first, {_V: _UNIT}, _ONE):
                self.epsilon = float(first.get(_ONE, _UNIT * 0).max())
                return {_R if op.kind == "RSQRT" else _SQRT: _UNIT}
        return None

    def _reduces_channels(self, op: Op) -> bool:
        rank = len(self.source.shape)
        axes = np.ravel(op.input(1).values) % rank if op.input(1).is_constant else []
        return op.input(0).shape == self.source.shape and list(axes) == [rank - 1]

    def _mean(self, terms: Polynomial, count: int) -> Polynomial | None:
        share = next(iter(terms.values()), _UNIT)[:1]
        centred: Polynomial = {_X: _UNIT, _M: -_UNIT}
        forms: list[tuple[Polynomial, tuple[int, ...]]] = [
            ({_X: _UNIT}, _M),
            (_product(centred, centred), _V),
            ({(2, 0, 0, 0): _UNIT}, _V),
        ]
        for index, (form, symbol) in enumerate(forms):
            if _close(terms, _product(form, {_ONE: share})):
                self.centred |= index == 1
                return {symbol: share * count}
        return None

    def result(self, terms: Polynomial) -> tuple[Array, Array] | None:
        gain = terms.get(_XR)
        if gain is None or not _close(
            terms, {_XR: gain} | ({_MR: -gain} if self.centred else {}), _ONE
        ):
            return None
        return gain, terms.get(_ONE, _UNIT * 0)


def _sum(first: Polynomial, second: Polynomial, sign: int) -> Polynomial:
    return {key: first.get(key, 0) + sign * second.get(key, 0 * _UNIT) for key in first | second}


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, a in first.items():
        for right, b in second.items():
            total = _sum(total, {tuple(np.add(left, right).tolist()): a * b}, 1)
    return total


def _close(terms: Polynomial, form: Polynomial, ignored: tuple[int, ...] | None = None) -> bool:
    same_terms = terms.keys() - {ignored} == form.keys()
    return same_terms and all(np.allclose(terms[key], form[key], 1e-5, 0) for key in form)


def rewrite_norms(
    subgraph: Subgraph, shared: set[Tensor], runs: Callable[[list[Op]], bool]
) -> None:
    """`runs` tells whether the target takes some ops."""
    readers, places = subgraph.consumers(), {op: place for place, op in enumerate(subgraph.ops)}
    found: dict[Tensor, tuple[_Norm, Array, Array]] = {}
    starters = ("MEAN", "SUM", "SQUARE", "MUL")
    for source in dict.fromkeys(op.input(0) for op in subgraph.ops if op.kind in starters):
        if source.is_constant or not (source.is_float and source.is_static) or source.shape[-1] < 4:
            continue
        norm = _Norm(source)
        known: dict[Tensor, Polynomial] = {source: {_X: _UNIT}}
        queue = sorted(places[op] for op in readers[source])
        while queue and len(known) < _MAX_OPS:
            op = subgraph.ops[heapq.heappop(queue)]
            operands = [known.get(t) or _constant(t, source) for t in op.operands if t.is_float]
            if len(op.outputs) != 1 or op.output in known or not all(operands):
                continue
            if (terms := norm.evaluate(op, operands)) and len(terms) < 8:
                known[op.output] = terms
                for reader in readers[op.output]:
                    heapq.heappush(queue, places[reader])
        for tensor, terms in known.items():
            if tensor.shape == source.shape and (result := norm.result(terms)):
                found.setdefault(tensor, (norm, *result))

    units: dict[Tensor, Tensor] = {}

    def rule(op: Op) -> list[Op] | None:
        if not op.outputs or op.output not in found:
            return None
        (norm, gain, offset), chain = found[op.output], Chain(op.output)
        unit = units.get(norm.source) or _unit_vectors(chain, norm)
        chain.affine("scaled", unit, gain * norm.source.shape[-1] ** 0.5, offset)
        if not runs(chain.ops):
            del found[op.output]
            return None
        units[norm.source] = unit
        return chain.finish()

    if found:
        expand(subgraph, rule)
        _read_units_directly(subgraph, found, units, shared)


def _constant(tensor: Tensor, source: Tensor) -> Polynomial:
    per_channel = tensor.size == 1 or tensor.size == tensor.shape[-1] == source.shape[-1]
    usable = tensor.is_constant and per_channel and not tensor.trained
    return {_ONE: tensor.values.reshape(-1).astype(float)} if usable else {}


def _unit_vectors(chain: Chain, norm: _Norm) -> Tensor:
    """(x - m) / |x - m|. The length is the product of a vector with its own direction.

    Both L2_NORMALIZATION and BATCH_MATMUL sum in 32 bits. The filters on the way let the main
    path be equalized while the length is taken from plain values.
    """
    centred, shape = norm.source, norm.source.shape
    width, column = shape[-1], (*shape[:-1], 1)
    rows = centred.size // width

    def dense(role: str, source: Tensor, weights: Array) -> Tensor:
        return chain.dense(role, source, chain.constant(f"{role}_weights", weights))

    if norm.centred:
        mean = dense("mean", centred, np.full((1, width), 1 / width))
        spread = dense("spread", mean, np.ones((width, 1)))
        centred = chain.add("centred", "SUB", [centred, spread], shape, Arithmetic())
    plain = chain.reshape("rows", chain.affine("plain", centred, 1, 0), (rows, 1, width))
    # One more value adds epsilon under the root.
    amounts = chain.constant("amounts", [[0, 0], [0, 0], [0, 1]], "int32")
    extra = chain.constant("epsilon", (width * max(norm.epsilon or 0, 1e-24)) ** 0.5)
    padded = chain.add("padded", "PADV2", [plain, amounts, extra], (rows, 1, width + 1))
    direction = chain.add("direction", "L2_NORMALIZATION", [padded], padded.shape, Fused())
    opts = BatchMatMul(adj_y=True)
    length = chain.add("length", "BATCH_MATMUL", [padded, direction], (rows, 1, 1), opts)
    root = chain.add("root", "RSQRT", [chain.reshape("column", length, column)], column)
    inverse = chain.add("inverse", "MUL", [root, root], column, Arithmetic())
    return chain.add("unit", "MUL", [centred, inverse], shape, Arithmetic())


def _read_units_directly(
    subgraph: Subgraph,
    found: dict[Tensor, tuple[_Norm, Array, Array]],
    units: dict[Tensor, Tensor],
    shared: set[Tensor],
) -> None:
    """A dense layer takes the gain and the offset into its own weights."""
    for op in subgraph.ops:
        if filter_layout(op) != "dense" or op.input(0) not in found or not constant_filter(op):
            continue
        (norm, gain, offset), weights, bias = found[op.input(0)], op.input(1), op.optional_input(2)
        width = norm.source.shape[-1]
        if weights.trained or weights in shared or weights.shape[1] != width:
            continue
        shift = weights.values @ np.broadcast_to(offset, width).astype(np.float32)
        op.inputs = [
            units[norm.source],
            weights.with_values(weights.values * (gain * width**0.5).astype(np.float32)),
            Tensor.constant(f"{op.name}/bias", shift + (bias.values if bias else 0)),
        ]
    prune(subgraph)
