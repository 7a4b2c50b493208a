"""The inputs that the bodies of WHILE and IF get, so that they are calibrated like any graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress

import numpy as np

from quant.backends.litert.runtime import RunError, running
from quant.data import Samples
from quant.data.workload import Subset
from quant.ir.dtypes import OPAQUE_TYPES
from quant.ir.edit import rooted_at
from quant.ir.graph import Model, Op
from quant.ir.grid import Array
from quant.ops.roles import has_role

# Once a body has run this often, or been fed this much, it gets no further samples.
MAX_RUNS = 20_000
MAX_BYTES = 1 << 30
_BATCH_BYTES = 32 << 20


def body_inputs(model: Model, index: int, samples: Subset) -> Iterator[tuple[Model, Subset]]:
    """Each body that the subgraph calls, as a model of its own, with a batch of its inputs."""
    for op in model.subgraphs[index].ops:
        if not has_role(op, "loop", "branch") or any(t.dtype in OPAQUE_TYPES for t in op.operands):
            continue
        bodies = [rooted_at(model, callee) for callee in op.callees]
        # A body that reads a variable cannot run alone, and so stays float.
        with suppress(RunError):
            batches: list[list[list[Array]]] = [[], []]
            held = 0
            for branch, inputs in _calls(model, index, op, bodies, samples):
                batches[branch].append(inputs)
                held += sum(values.nbytes for values in inputs)
                if held > _BATCH_BYTES:
                    yield from _as_samples(bodies, batches)
                    batches, held = [[], []], 0
            yield from _as_samples(bodies, batches)


def _as_samples(
    bodies: list[Model], batches: list[list[list[Array]]]
) -> Iterator[tuple[Model, Subset]]:
    for body, batch in zip(bodies, batches, strict=True):
        if batch:
            yield body, Subset(Samples(len(batch), batch.__getitem__))


def _calls(
    model: Model, index: int, op: Op, bodies: list[Model], samples: Subset
) -> Iterator[tuple[int, list[Array]]]:
    """Which of the op's two subgraphs runs, and on what."""
    live = [tensor for tensor in dict.fromkeys(op.operands) if not tensor.is_constant]
    runs = fed = 0
    with ExitStack() as stack:
        caller = stack.enter_context(running(model, index, live))
        if has_role(op, "loop"):
            condition, step = (stack.enter_context(running(body, 0)) for body in bodies)
        for position in _order(len(samples), caller.streaming):
            found = dict(zip(live, caller.run(samples[position]), strict=False))
            values = [found[t] if t in found else t.values.copy() for t in op.operands]
            if has_role(op, "branch"):
                yield int(not values[0].all()), values[1:]
                continue
            while condition.run(values)[0].all():
                yield 1, values
                runs, fed = runs + 1, fed + sum(array.nbytes for array in values)
                values = step.run(values)
            if runs > MAX_RUNS or fed > MAX_BYTES:
                return


def _order(count: int, streaming: bool) -> list[int]:
    """Files are often sorted, so a loop that stops early must not see only the first samples."""
    return list(range(count)) if streaming else np.random.default_rng(0).permutation(count).tolist()
