"""Asks LiteRT for the values or the shapes of one op's results."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quant.backends.litert.runtime import RunError, Session, fragment
from quant.ir.graph import Op, Shape, Tensor
from quant.ir.grid import Array

# A kernel whose result's shape depends on values leaves this declared shape alone.
_UNSET = (0,) * 9
_MAX_CACHED_VALUES = 4096


class Evaluator:
    """Keeps its interpreters, because a loop asks about the same few ops at every step."""

    def __init__(self) -> None:
        self.sessions: dict[object, Session] = {}
        self.known_shapes: dict[object, list[Shape] | None] = {}

    def values(self, op: Op) -> list[Array] | None:
        """The results of an op whose operands are all constants, or None if LiteRT refuses it."""
        key = _key(op, _without_values(op.inputs))
        try:
            session = self.sessions.get(key) or _session(op, _without_values(op.inputs), op.outputs)
            if sum(tensor.size for tensor in op.operands) <= _MAX_CACHED_VALUES:
                self.sessions[key] = session
            return session.run([np.asarray(t.values, order="C") for t in op.operands])
        except RunError:
            return None

    def shapes(self, op: Op) -> list[Shape] | None:
        """The results' shapes, or None if they depend on more than the operands' shapes."""
        inputs = [
            t if t and t.is_constant and t.size <= _MAX_CACHED_VALUES else bare
            for t, bare in zip(op.inputs, _without_values(op.inputs), strict=True)
        ]
        key = _key(op, inputs)
        if key not in self.known_shapes:
            try:
                unknown = (-1,) * len(_UNSET)  # or SLICE would trust the declared shape
                outputs = [replace(t, shape=_UNSET, open_shape=unknown) for t in op.outputs]
                session = _session(op, inputs, outputs)
                shapes = [tuple(session.native.TensorSize(t, 0).tolist()) for t in session.outputs]
            except RunError:
                shapes = [_UNSET]
            self.known_shapes[key] = None if _UNSET in shapes else shapes
        return self.known_shapes[key]


def _without_values(tensors: list[Tensor | None]) -> list[Tensor | None]:
    return [t and Tensor("", t.shape, t.dtype) for t in tensors]


def _key(op: Op, inputs: list[Tensor | None]) -> object:
    operands = [t and (t.shape, t.dtype, t.is_constant and t.values.tobytes()) for t in inputs]
    return op.kind, op.options, *operands, *(tensor.dtype for tensor in op.outputs)


def _session(op: Op, inputs: list[Tensor | None], outputs: list[Tensor]) -> Session:
    fed = [tensor for tensor in dict.fromkeys(inputs) if tensor and not tensor.is_constant]
    alone = replace(op, inputs=inputs, outputs=outputs)
    return fragment(fed, outputs, [alone])
