"""Runs a graph a few ops at a time over a fixed batch of samples."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from quant.backends.litert.runtime import fragment
from quant.ir.graph import Op, Tensor
from quant.ir.grid import Array


class Stream:
    """`values` has the live tensors, with an axis of samples in front."""

    def __init__(self, values: dict[Tensor, Array]) -> None:
        self.values = values
        self.count = len(next(iter(values.values())))

    def advance(self, ops: list[Op], live: Collection[Tensor]) -> None:
        """Run the ops, and keep only the `live` tensors."""
        results = [tensor for op in ops for tensor in op.outputs if tensor in live]
        if results:
            read = dict.fromkeys(tensor for op in ops for tensor in op.operands)
            inputs = [tensor for tensor in read if tensor in self.values]
            session = fragment(inputs, results, ops, "xnnpack")
            for sample in range(self.count):
                found = session.run([self.values[tensor][sample, ...] for tensor in inputs])
                for tensor, values in zip(results, found, strict=True):
                    if sample == 0:
                        self.values[tensor] = np.empty((self.count, *values.shape), values.dtype)
                    self.values[tensor][sample] = values
        self.values = {tensor: values for tensor, values in self.values.items() if tensor in live}
