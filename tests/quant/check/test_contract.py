"""Files that LiteRT runs to wrong numbers, with no error. The checker must name each."""

from dataclasses import replace

import numpy as np
import pytest

from quant.check.contract import violations
from quant.ir.grid import Grid
from testkit.jobs import convert
from testkit.zoo import RULED, case


def regrid(place, **changes):
    """Change the grid of an operand, or with place None that of the result."""

    def edit(op):
        tensor = op.output if place is None else op.input(place)
        fields = {name: new(tensor) if callable(new) else new for name, new in changes.items()}
        tensor.grid = replace(tensor.grid, **fields)
        tensor.dtype = tensor.grid.dtype

    return edit


def times(factor):
    return lambda tensor: tensor.grid.scale * factor


def renamed(kind):
    return lambda op: setattr(op, "kind", kind)


def one_scale(op):
    op.input(1).grid = Grid.full("int8", op.input(1).grid.step)


def many_scales(op):
    op.input(1).grid = Grid.full(op.input(1).dtype, np.linspace(0.01, 0.02, 6), axis=2)


SHIFTED = regrid(1, zero_point=lambda tensor: tensor.grid.zero_point + 3)
BROKEN = [
    ("DEPTHWISE_CONV_2D", "dynamic", one_scale, "a scale for each channel"),
    ("BATCH_MATMUL", "w8a8", many_scales, "only the first"),
    ("BATCH_MATMUL", "w8a16", many_scales, "only the first"),
    ("DEPTHWISE_CONV_2D", "w8a16", regrid(1, dtype="int4"), "int4 weights"),
    ("DEPTHWISE_CONV_2D", "w8a16", regrid(1, dtype="int2"), "int2 weights"),
    ("CONV_2D", "dynamic", regrid(1, dtype="int2"), "int2 weights"),
    ("CONV_2D", "w8a16", regrid(1, dtype="int2"), "int2 weights"),
    ("FULLY_CONNECTED", "w8a16", regrid(1, dtype="int16"), "int16 weights"),
    ("CONV_2D", "w8a16", regrid(2, dtype="int32"), "must be int64"),
    ("TRANSPOSE_CONV", "w8a16", regrid(3, dtype="int32"), "must be int64"),
    ("FULLY_CONNECTED", "w8a16", regrid(2, dtype="int32"), "must be int64"),
    ("DEPTHWISE_CONV_2D", "w8a8", SHIFTED, "zero point on weights"),
    ("TRANSPOSE_CONV", "w8a8", SHIFTED, "zero point on weights"),
    ("FULLY_CONNECTED", "w8a8", SHIFTED, "zero point on weights"),
    ("FULLY_CONNECTED", "dynamic", SHIFTED, "zero point on weights"),
    ("CONV_2D", "w8a8", regrid(1, axis=3), "output channels"),
    ("CONV_2D", "w8a8", regrid(2, scale=times(2)), "is ignored"),
    ("CONV_2D", "w8a8", regrid(None, scale=times(1e-6)), "rescales by"),
    ("CONV_2D", "w8a8", regrid(1, scale=times(0)), "not a positive number"),
    ("CONV_2D", "w8a16", regrid(0, zero_point=np.array([5])), "zero point of 0"),
    ("CONV_2D", "w8a8", regrid(None, dtype="int16", zero_point=np.array([0])), "mix"),
    ("MAX_POOL_2D", "w8a8", regrid(None, scale=times(2)), "one scale"),
    ("RESHAPE", "w8a8", regrid(None, zero_point=np.array([100])), "one scale"),
    ("CONCATENATION", "w8a16", regrid(1, scale=times(0.5)), "one scale"),
    ("LEAKY_RELU", "w8a16", renamed("PRELU"), "no sound int16"),
    ("LEAKY_RELU", "w8a8", renamed("NEG"), "ignores the zero point"),
    ("MUL", "w8a8", renamed("DIV"), "saturates"),
    ("ADD", "w8a8", regrid(None, scale=times(1 / 1000)), "rescales by"),
    ("SOFTMAX", "w8a8", regrid(None, scale=times(0.5)), "needs scale"),
    ("LESS", "w8a8", regrid(0, scale=times(1000)), "scale of 1 or more"),
]


@pytest.mark.parametrize(("kind", "scheme", "edit", "words"), BROKEN)
def test_a_silently_wrong_file_is_caught(kind, scheme, edit, words, tmp_path):
    result = convert(tmp_path, *case(RULED[kind]), scheme=scheme)
    assert not violations(result.model)
    edit(result.ops(kind)[0])
    assert any(words in refusal.reason for refusal in violations(result.model))
