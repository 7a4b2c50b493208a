"""Holds a graph to what its ops' kernels assume. LiteRT would crash on many of these faults."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from quant.api.errors import FewbitsError, InputError
from quant.ir.graph import Model, Op, Subgraph, Tensor
from quant.ops.registry import definition
from quant.ops.roles import filter_of, result_shapes


def verify_source(model: Model) -> None:
    faults = [fault for subgraph in model.subgraphs for fault in _wiring_faults(subgraph, model)]
    if not any(entry.subgraph.outputs for entry in model.entries()):
        faults.append("it has no outputs")
    if faults:
        raise InputError("bad_model", f"The model is damaged: {faults[0]}. Export it again.")


class Verifier:
    """Checks a model after each pass. Shapes are checked only for the ops that a pass changed."""

    def __init__(self, model: Model) -> None:
        # Converters leave some shapes for the runtime to work out, so a source's are not judged.
        self.seen = {op.signature for op in model.ops()}
        self.trusted = all(next(_shape_faults(op), None) is None for op in model.ops())

    def run(self, model: Model, *passes: Callable[[Subgraph], None]) -> None:
        """Apply passes that edit a subgraph in place, one after another."""
        for edit in passes:
            for subgraph in model.subgraphs:
                edit(subgraph)
            self.after(getattr(edit, "func", edit).__name__, model)

    def after(self, name: str, model: Model) -> None:
        faults = [
            fault for subgraph in model.subgraphs for fault in _wiring_faults(subgraph, model)
        ]
        for op in model.ops() if self.trusted and not faults else ():
            if (signature := op.signature) not in self.seen:
                self.seen.add(signature)
                faults += _shape_faults(op)
        if faults:
            raise FewbitsError(
                "check_failed",
                f"The pass {name} broke the graph, so no file was written: {faults[0]}. "
                "Please report this.",
            )


def _wiring_faults(subgraph: Subgraph, model: Model) -> Iterator[str]:
    written = set(subgraph.inputs)

    def has_values(tensor: Tensor) -> bool:
        return tensor in written or tensor.is_constant or tensor.is_variable or not tensor.size

    for op in subgraph.ops:
        for tensor in op.operands:
            if not has_values(tensor):
                yield f"{op.label} reads {tensor.name}, which has no values by then"
        if definition(op).shape and not _is_complete(op):
            yield f"{op.label} at {op.name} has a tensor missing, or one of the wrong rank"
        if any(callee >= len(model.subgraphs) for callee in op.callees):
            yield f"{op.label} at {op.name} calls a graph that is not there"
        written.update(op.outputs)
    yield from (
        f"nothing writes the output {t.name}" for t in subgraph.outputs if not has_values(t)
    )


def _is_complete(op: Op) -> bool:
    filter = filter_of(op)
    needed = max(filter.index, filter.source) + 1 if filter else 1
    if filter is None and definition(op).integer:
        needed = max(len(op.inputs), 1)
    if not op.outputs or len(op.inputs) < needed or None in op.inputs[:needed]:
        return False
    if filter is None:
        return True
    weights = op.input(filter.index)
    return filter.rank in (None, len(weights.shape)) or not (weights.shape or weights.is_constant)


def _shape_faults(op: Op) -> Iterator[str]:
    wanted = definition(op).options
    if wanted and op.options is not None and not isinstance(op.options, wanted):
        yield f"{op.label} at {op.name} has the options of another op"
    try:
        shapes = None if any(tensor.open_shape for tensor in op.outputs) else result_shapes(op)
    except (ValueError, LookupError, ZeroDivisionError):
        yield f"the operands of {op.label} at {op.name} do not fit each other"
    else:
        if shapes and shapes != [tensor.shape for tensor in op.outputs]:
            yield f"{op.label} gives {shapes[0]}, but {op.name} is declared as {op.output.shape}"
