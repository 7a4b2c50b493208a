"""Keeps a loop a loop where its unrolled steps would outweigh the weights."""

from __future__ import annotations

from collections.abc import Mapping

from quant.backends.backend import Backend
from quant.ir.edit import expand
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ir.options import Concatenation
from quant.ops.chain import Chain
from quant.ops.roles import weights_of

_OP_BYTES = 140  # an unrolled op and its tensors in the file, as measured on an LSTM's steps
_TRIVIAL_BYTES = 24_000


def is_bloated(unrolled: Model) -> bool:
    """Whether the steps add over half as many bytes as the weights have in int8."""
    steps = _OP_BYTES * sum(any(t.step_of for t in op.outputs) for op in unrolled.ops())
    sizes = {found.weight: found.size for op in unrolled.ops() if (found := weights_of(op))}
    return steps > max(sum(sizes.values()) / 2, _TRIVIAL_BYTES)


def loops_run(model: Model, backend: Backend) -> bool:
    """Whether the backend runs the loops as they are, with no size left to run time."""
    callees = {index for op in model.ops() for index in op.callees}
    inside = [op for index in callees for op in model.subgraphs[index].ops]
    calls = (op for op in model.ops() if op.callees)
    return all(
        any(backend.runs(op, dtype) for dtype in ("int8", "float32"))
        and not any(t.open_shape or not t.size for t in (*op.operands, *op.outputs))
        for op in (*calls, *inside)
    )


def write_rows_in_place(subgraph: Subgraph) -> None:
    """Converters set a list's row by joining what comes before it, the row, and what comes after.

    Those parts change their size at each step, which a device cannot do and a CPU does slowly.
    """
    producers = subgraph.producers()

    def rule(op: Op) -> list[Op] | None:
        if op.kind != "CONCATENATION" or op.options != Concatenation() or len(op.inputs) != 3:
            return None
        (head, row, tail), chain = op.operands, Chain(op.output)
        before, after = producers.get(head), producers.get(tail)
        if not (before and after and before.kind == after.kind == "SLICE"):
            return None
        whole, step = before.input(0), _leading(before.input(2), -1, producers)
        one_row = row.shape == (1, *whole.shape[1:]) and not row.open_shape
        if after.input(0) is not whole or not one_row or op.output.shape != whole.shape:
            return None
        following = _leading(after.input(1), 0, producers)
        ends = _is_all(before.input(1), 0) and _is_all(after.input(2), -1)
        if not (ends and step and following and _is_next(following, step, producers)):
            return None
        zeros = chain.constant("corner", [0] * (len(whole.shape) - 1), "int32")
        place = chain.joined([chain.shaped(step, 1), zeros], 0)
        chain.add("updated", "DYNAMIC_UPDATE_SLICE", [whole, row, place], whole.shape)
        return chain.finish()

    expand(subgraph, rule)


def _is_all(tensor: Tensor, value: int) -> bool:
    return tensor.is_constant and bool((tensor.values == value).all())


def _leading(vector: Tensor, rest: int, producers: Mapping[Tensor, Op]) -> Tensor | None:
    """The scalar at the head of a vector whose other entries are all one constant."""
    join = producers.get(vector)
    if not join or join.kind != "CONCATENATION" or len(join.inputs) != 2:
        return None
    shaped = producers.get(join.input(0))
    plain = _is_all(join.input(1), rest) and join.input(0).size == 1 and vector.dtype == "int32"
    return (
        shaped.input(0) if plain and shaped and shaped.kind in ("RESHAPE", "EXPAND_DIMS") else None
    )


def _is_next(tensor: Tensor, step: Tensor, producers: Mapping[Tensor, Op]) -> bool:
    total = producers.get(tensor)
    return bool(
        total and total.kind == "ADD" and total.input(0) is step and _is_all(total.input(1), 1)
    )
