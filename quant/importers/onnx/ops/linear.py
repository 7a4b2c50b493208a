"""Products of matrices."""

from __future__ import annotations

from functools import reduce
from math import prod

import numpy as np

from quant.importers.onnx.builder import MAX_RANK, Builder
from quant.importers.onnx.node import Converter, Node
from quant.importers.onnx.refusals import Unsupported
from quant.ir.graph import Tensor

_Term = tuple[Tensor, str]  # an operand of Einsum, with a letter for each axis


def matmul(g: Builder, left: Tensor, right: Tensor) -> Tensor:
    """As `numpy.matmul`. A constant matrix on either side makes a dense layer."""
    if len(right.shape) == 1:
        return g.reshape(matmul(g, left, g.reshape(right, (-1, 1))), left.shape[:-1])
    if len(left.shape) == 1:
        result = matmul(g, g.reshape(left, (1, -1)), right)
        return g.reshape(result, (*right.shape[:-2], right.shape[-1]))
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    shape = (*batch, left.shape[-2], right.shape[-1])
    if right.is_constant and prod(right.shape[:-2]) == 1:
        return g.reshape(g.dense(left, _swapped(g, g.reshape(right, right.shape[-2:]))), shape)
    if left.is_constant and prod(left.shape[:-2]) == 1:
        columns = g.dense(_swapped(g, right), g.reshape(left, left.shape[-2:]))
        return g.reshape(_swapped(g, columns), shape)
    if len(shape) <= MAX_RANK:
        return g.op("BATCH_MATMUL", [left, right], shape)
    full = [g.broadcast(t, (*batch, *t.shape[-2:])) for t in (left, right)]
    return g.reshape(matmul(g, *(g.reshape(t, (-1, *t.shape[-2:])) for t in full)), shape)


def _swapped(g: Builder, matrices: Tensor) -> Tensor:
    return g.move_axis(matrices, -1, -2)


def gemm(g: Builder, node: Node) -> Tensor:
    left = _swapped(g, node.x) if node.attribute("transA") else node.x
    right = _swapped(g, node.input(1)) if node.attribute("transB") else node.input(1)
    result, bias = g.mul(matmul(g, left, right), node.attribute("alpha", 1)), node.optional(2)
    return g.add(result, g.mul(bias, node.attribute("beta", 1))) if bias else result


def _einsum(g: Builder, node: Node) -> Tensor:
    given, arrow, wanted = node.attribute("equation").replace(" ", "").partition("->")
    pairs = list(zip(node.tensors, given.split(","), strict=True))
    # The axes of an ellipsis are named by digits, from the last one back.
    widths = [len(t.shape) - len(word) + 3 if "..." in word else 0 for t, word in pairs]
    digits = "".join(map(str, range(max(widths))))
    terms = [
        (tensor, word.replace("...", digits[len(digits) - width :]))
        for (tensor, word), width in zip(pairs, widths, strict=True)
    ]
    if any(len(set(word)) < len(word) for _, word in terms):
        raise Unsupported("that takes a diagonal")
    once = sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)
    wanted = wanted.replace("...", digits) if arrow else digits + "".join(once)
    result = terms[0]
    for place, term in enumerate(terms[1:], 2):
        result = _contracted(g, result, term, wanted + "".join(word for _, word in terms[place:]))
    tensor, word = _summed(g, result, wanted)
    return g.transpose(tensor, [word.index(letter) for letter in wanted])


def _summed(g: Builder, term: _Term, kept: str) -> _Term:
    tensor, word = term
    total = g.reduce("SUM", tensor, [axis for axis, c in enumerate(word) if c not in kept])
    shape = [size for size, letter in zip(tensor.shape, word, strict=True) if letter in kept]
    return g.reshape(total, shape), "".join(letter for letter in word if letter in kept)


def _contracted(g: Builder, first: _Term, second: _Term, kept: str) -> _Term:
    first, second = _summed(g, first, kept + second[1]), _summed(g, second, kept + first[1])
    sizes: dict[str, int] = {}
    for tensor, word in (first, second):
        sizes |= {c: max(size, sizes.get(c, 1)) for c, size in zip(word, tensor.shape, strict=True)}
    batch, inner = (
        [c for c in first[1] if c in second[1] and (c in kept) == stays] for stays in (True, False)
    )
    rows, columns = ([c for c in word if c not in batch + inner] for _, word in (first, second))

    def matrices(term: _Term, *groups: list[str]) -> Tensor:
        letters = reduce(list.__add__, groups)
        ordered = g.transpose(term[0], [term[1].index(letter) for letter in letters])
        full = g.broadcast(ordered, [sizes[letter] for letter in letters])
        return g.reshape(full, [prod(sizes[letter] for letter in group) for group in groups])

    result = matmul(g, matrices(first, batch, rows, inner), matrices(second, batch, inner, columns))
    word = "".join(batch + rows + columns)
    return g.reshape(result, [sizes[letter] for letter in word]), word


CONVERTERS = {
    "Einsum": Converter(_einsum, floats=True),
    "Gemm": Converter(gemm, floats=True),
    "MatMul": Converter(lambda g, node: matmul(g, *node.tensors), floats=True),
}
