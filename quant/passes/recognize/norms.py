"""Finds layer norm and RMS norm.

Exporters spell these in many ways. So the ops after a tensor x are evaluated as polynomials in x,
its mean m and r = 1/sqrt(variance + epsilon), and results of the form gain * (x - m) * r + offset
are recognised whatever the order of their ops.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from quant.ir.edit import expand
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.ir.options import LayerNorm
from quant.ops.chain import Chain
from quant.ops.common import axes_of
from quant.ops.roles import has_trained_grids, is_elementwise, live_operands, real_operands

# Powers of x, m, the mean square v and r, each with a number or one per channel.
Polynomial = dict[tuple[int, ...], Array]

_ONE, _X, _M, _V = (0, 0, 0, 0), (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0)
_R, _XR, _MR, _SQRT = (0, 0, 0, 1), (1, 0, 0, 1), (0, 1, 0, 1), (0, 0, 0, -1)
_XX, _MM = (2, 0, 0, 0), (0, 2, 0, 0)
_UNIT = np.ones(1)
_ZERO: Polynomial = {_ONE: 0 * _UNIT}
_CENTRED: Polynomial = {_X: _UNIT, _M: -_UNIT}
_VARIANCE: Polynomial = {_V: _UNIT, _MM: -_UNIT}
_MEAN_SQUARE: Polynomial = {_V: _UNIT}
_STARTERS = ("MEAN", "SUM", "SQUARE", "MUL")
_MIN_WIDTH = 4
_MAX_OPS, _MAX_TERMS = 64, 7  # well above the longest spelling, which is Keras's


@dataclass
class _Norm:
    """What was found after one tensor."""

    source: Tensor
    centred: bool = False
    epsilon: float | None = None

    def evaluate(self, op: Op, operands: list[Polynomial]) -> Polynomial | None:
        terms = self._unclamped(op, operands[0], operands[-1]) if self._lines_up(op) else None
        harmless = op.activation == "NONE" or (
            op.activation == "RELU" and terms and _is_variance(terms)
        )
        return terms if harmless else None

    def _lines_up(self, op: Op) -> bool:
        """Whether broadcasting keeps a row's statistics with its row, and gains with channels."""
        if not is_elementwise(op):
            return True
        whole, operands = self.source.shape, real_operands(op)
        if self._is_per_row(op.output):
            return all(t.size == (1 if t.is_constant else op.output.size) for t in operands)
        shapes = ((1,) * (len(whole) - len(t.shape)) + t.shape for t in live_operands(op))
        return all(shape in (whole, (*whole[:-1], 1)) for shape in shapes)

    def _is_per_row(self, tensor: Tensor) -> bool:
        return tensor.size * self.source.shape[-1] == self.source.size

    def _unclamped(self, op: Op, first: Polynomial, last: Polynomial) -> Polynomial | None:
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
            case "RESHAPE" if self._is_per_row(op.output):
                return first
            case "MAXIMUM" if (
                last.keys() == {_ONE} and not last[_ONE].any() and _is_variance(first)
            ):
                return first
            case "RSQRT" | "SQRT" if self.epsilon is None and _is_variance(first):
                self.centred = _MM in first
                self.epsilon = float(first.get(_ONE, _UNIT * 0).max())
                return {_R if op.kind == "RSQRT" else _SQRT: _UNIT}
        return None

    def _reduces_channels(self, op: Op) -> bool:
        rank = len(self.source.shape)
        if op.input(0).shape != self.source.shape or not op.input(1).is_constant:
            return False
        return {axis for axis in axes_of(op) if self.source.shape[axis] > 1} == {rank - 1}

    def _mean(self, terms: Polynomial, count: int) -> Polynomial | None:
        share = next(iter(terms.values()), _UNIT)[:1]
        means: list[tuple[Polynomial, Polynomial]] = [
            (_CENTRED, _ZERO),  # as where a variance is taken of values that are already centred
            ({_X: _UNIT}, {_M: _UNIT}),
            (_product(_CENTRED, _CENTRED), _VARIANCE),
            ({_XX: _UNIT}, _MEAN_SQUARE),
        ]
        for form, mean in means:
            if _close(terms, _product(form, {_ONE: share})):
                return _product(mean, {_ONE: share * count})
        return None

    def result(self, terms: Polynomial) -> tuple[Array, Array] | None:
        gain = terms.get(_XR)
        if gain is None or not _close(
            terms, {_XR: gain} | ({_MR: -gain} if self.centred else {}), _ONE
        ):
            return None
        return gain, terms.get(_ONE, _UNIT * 0)


def _is_variance(terms: Polynomial) -> bool:
    """Or the mean square, and with any one epsilon."""
    epsilon = terms.get(_ONE, 0 * _UNIT)
    is_one_number = epsilon.max() == epsilon.min() >= 0
    return is_one_number and any(_close(terms, form, _ONE) for form in (_VARIANCE, _MEAN_SQUARE))


def _sum(first: Polynomial, second: Polynomial, sign: int) -> Polynomial:
    terms = {key: first.get(key, 0) + sign * second.get(key, 0 * _UNIT) for key in first | second}
    return {key: factor for key, factor in terms.items() if factor.any()} or _ZERO


def _product(first: Polynomial, second: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, a in first.items():
        for right, b in second.items():
            total = _sum(total, {tuple(np.add(left, right).tolist()): a * b}, 1)
    return total


def _close(terms: Polynomial, form: Polynomial, ignored: tuple[int, ...] | None = None) -> bool:
    same_terms = terms.keys() - {ignored} == form.keys()
    return same_terms and all(np.allclose(terms[key], form[key], 1e-5, 0) for key in form)


def recognize_norms(subgraph: Subgraph, kept: Callable[[Op], bool]) -> None:
    """Each becomes LAYER_NORM and AFFINE, unless one of the ops inside it is to be `kept`."""
    if has_trained_grids(subgraph):  # their roundings stand between the norm's own ops
        return
    readers, places = subgraph.consumers(), {op: place for place, op in enumerate(subgraph.ops)}
    found: dict[Tensor, tuple[_Norm, Array, Array]] = {}
    for source in dict.fromkeys(op.input(0) for op in subgraph.ops if op.kind in _STARTERS):
        if source.is_constant or not (source.is_float and source.is_static):
            continue
        if source.shape[-1] < _MIN_WIDTH:
            continue
        norm = _Norm(source)
        known = _follow(norm, subgraph.ops, readers, places)
        whole = {op: terms for op, terms in known.items() if op.output.shape == source.shape}
        results = {op: result for op, terms in whole.items() if (result := norm.result(terms))}
        if results and not any(map(kept, known.keys() - results.keys())):
            found = {op.output: (norm, *result) for op, result in results.items()} | found

    units: dict[Tensor, Tensor] = {}
    # A result that only leads to another, as the gain's does to the offset's, is left to be pruned.
    live = {t for op in subgraph.ops if not found.keys() & op.outputs for t in op.operands}
    live = (live | {*subgraph.outputs}) & found.keys()

    def rule(op: Op) -> list[Op] | None:
        if not op.outputs or op.output not in live:
            return None
        (norm, gain, offset), chain = found[op.output], Chain(op.output)
        source, width = norm.source, norm.source.shape[-1]
        if source not in units:
            options = LayerNorm(centred=norm.centred, epsilon=norm.epsilon or 0.0)
            units[source] = chain.add("unit", "LAYER_NORM", [source], source.shape, options)
        gains = chain.constant("gain", np.broadcast_to(gain, width))
        offsets = chain.constant("offset", np.broadcast_to(offset, width))
        chain.add("scaled", "AFFINE", [units[source], gains, offsets], source.shape)
        return chain.finish()

    if found:
        expand(subgraph, rule)


def _follow(
    norm: _Norm, ops: list[Op], readers: Mapping[Tensor, list[Op]], places: Mapping[Op, int]
) -> dict[Op, Polynomial]:
    """The ops after the norm's source whose results are short polynomials."""
    known: dict[Tensor, Polynomial] = {norm.source: {_X: _UNIT}}
    found, queue = {}, sorted(places[op] for op in readers[norm.source])
    while queue and len(known) < _MAX_OPS:
        op = ops[heapq.heappop(queue)]
        operands = [known.get(t) or _constant(t, norm.source) for t in real_operands(op)]
        if len(op.outputs) != 1 or op.output in known or not all(operands):
            continue
        if (terms := norm.evaluate(op, operands)) and len(terms) <= _MAX_TERMS:
            known[op.output] = found[op] = terms
            for reader in readers[op.output]:
                heapq.heappush(queue, places[reader])
    return found


def _constant(tensor: Tensor, source: Tensor) -> Polynomial:
    per_channel = tensor.size == 1 or tensor.size == tensor.shape[-1] == source.shape[-1]
    usable = tensor.is_constant and per_channel and not tensor.trained
    return {_ONE: tensor.values.reshape(-1).astype(float)} if usable else {}
