"""A builder that draws its operands, shapes and options from a seed."""

import numpy as np

from quant.ir.graph import Op, Tensor
from quant.ops.registry import OPS
from quant.ops.roles import result_shapes
from testkit.builder import Builder


class Unsuitable(Exception):
    """The op cannot follow this tensor."""


def need(condition):
    if not condition:
        raise Unsuitable


class Drawing(Builder):
    def __init__(self, seed):
        super().__init__(seed)
        self.pool = []

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def size(self, low, high):
        return int(self.random.integers(low, high + 1))

    def axis(self, x):
        """Either way of naming one."""
        return self.size(-len(x.shape), len(x.shape) - 1)

    def make(self, kind, inputs, dtype=None, **fields):
        options = OPS[kind].options
        result = self.op(kind, inputs, None, options and options(**fields))
        op = self.ops[-1]
        result.dtype = dtype or op.operands[kind in ("SPLIT", "FILL")].dtype
        return result

    def several(self, kind, inputs, count, source, **fields):
        options = OPS[kind].options
        inputs = [self.constant(x, "int32") if isinstance(x, list | int) else x for x in inputs]
        op = Op(kind, inputs, [source] * count, options and options(**fields))
        shapes = enumerate(result_shapes(op))
        op.outputs = [Tensor(f"{kind}{len(self.ops)}_{i}", s, source.dtype) for i, s in shapes]
        self.ops.append(op)
        return op.outputs

    def values_like(self, x, shape):
        if x.dtype == "float32":
            return self.weights(*shape)
        return self.constant(self.random.integers(-3 * (x.dtype != "bool"), 2, shape), x.dtype)

    def twin(self, x):
        """Another tensor of the same shape and type, live if there is one."""
        alike = [t for t in self.pool if (t.shape, t.dtype) == (x.shape, x.dtype) and t is not x]
        return self.pick(alike) if alike else self.values_like(x, x.shape)

    def partner(self, x):
        """A second operand: a twin, a constant per channel, or a number that passes look for."""
        numbers = [-2, 1 / 6, 0.5, 3] if x.is_float else [-2, 3]
        choices = [
            self.twin(x),
            self.values_like(x, x.shape[-1:]),
            self.constant(self.pick(numbers), x.dtype),
        ]
        return self.pick(choices)

    def positive(self, x):
        return self.make("ADD", [self.make("ABS", [x]), self.constant(0.5)])

    def bounded(self, x):
        return self.make("TANH", [x])

    def untied(self, x):
        """Off the ties and whole numbers at which the last bit would decide."""
        return self.make("ADD", [x, self.weights(*x.shape, spread=0.3)]) if x.is_float else x

    def image(self, x):
        need(len(x.shape) == 4)
        return x

    def window(self, x, taps):
        fits = min(self.image(x).shape[1:3]) >= taps
        padding = self.pick(["SAME", "VALID"]) if fits else "SAME"
        return {
            "padding": padding,
            "stride_h": self.size(1, 2),
            "stride_w": self.pick([1, 1, 2, 4]),
        }

    def filter(self, *shape):
        return self.weights(*shape, spread=(np.prod(shape) / shape[0]) ** -0.5)

    def indices(self, rows):
        """Live ones if an integer tensor is at hand."""
        whole = [t for t in self.pool if t.dtype == "int32" and len(t.shape) == 1]
        if whole and self.size(0, 2):
            return self.make("FLOOR_MOD", [self.pick(whole), rows])
        return self.constant(self.random.integers(rows, size=self.size(1, 3)), "int32")
