"""Makes inputs on which a score is high, by gradient ascent from samples on which it is low."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quant.analysis.gradients import backward
from quant.analysis.sensitivity import through_clamp, traced_tensors
from quant.backends.litert.runtime import running
from quant.data.workload import Subset
from quant.ir.graph import Model, Subgraph, Tensor
from quant.ir.grid import Array

_STEPS = 12
_LONGEST_STEP = 3.0  # in logits; the gradient holds only so far
_NEAR = 0.5


def ascended(
    model: Model, index: int, place: int, is_logit: bool, starts: Subset, targets: Sequence[float]
) -> list[list[Array]]:
    """Inputs whose highest score in one output has each target logit, where that was reached.

    Each value moves as far as it varies between the samples, and stays within their range.
    """
    subgraph, found = model.subgraphs[index], []
    output, traced = subgraph.outputs[place], traced_tensors(subgraph)
    samples = [starts[position] for position in range(len(starts))]
    if len({tuple(values.shape for values in sample) for sample in samples}) > 1:
        return []
    stacks = {t: np.stack(c) for t, *c in zip(subgraph.inputs, *samples, strict=True) if t.is_float}
    spreads = {tensor: stack.var(axis=0) for tensor, stack in stacks.items()}
    with running(model, index, traced) as runner:
        for inputs, target in zip(samples, targets, strict=False):
            for _ in range(_STEPS):
                values = dict(zip(traced, runner.run(inputs), strict=True))
                logit, seed = _highest(values[output], is_logit)
                if abs(target - logit) < _NEAR:
                    found.append(inputs)
                    break
                gradients = _gradients(subgraph, values, {output: seed})
                moves = {t: gradients[t] * spreads[t] for t in spreads if t in gradients}
                slope = sum(float(np.vdot(move, gradients[t])) for t, move in moves.items())
                if not 0 < slope < np.inf:
                    break
                step = np.float32(np.clip(target - logit, -_LONGEST_STEP, _LONGEST_STEP) / slope)
                inputs = [
                    np.clip(x + step * moves[t], stacks[t].min(), stacks[t].max())
                    if t in moves
                    else x
                    for t, x in zip(subgraph.inputs, inputs, strict=True)
                ]
    return found


def _highest(scores: Array, is_logit: bool) -> tuple[float, Array]:
    """The highest score as a logit, and its gradient."""
    seed, top = np.zeros_like(scores), float(scores.max())
    if is_logit:
        seed.flat[scores.argmax()] = 1
        return top, seed
    top = min(max(top, 1e-30), 1 - 1e-7)
    seed.flat[scores.argmax()] = 1 / (top * (1 - top))
    return float(np.log(top / (1 - top))), seed


def _gradients(
    subgraph: Subgraph, values: dict[Tensor, Array], gradients: dict[Tensor, Array]
) -> dict[Tensor, Array]:
    random = np.random.default_rng(0)
    for op in reversed(subgraph.ops):
        if any(t in gradients for t in op.outputs) and all(t in values for t in op.outputs):
            results = [(gradients.pop(t, np.zeros_like(values[t])), values[t]) for t in op.outputs]
            passed = [through_clamp(op, *result) for result in results]
            for tensor, gradient in backward(op, passed, values, random):
                gradients[tensor] = gradients.get(tensor, 0) + gradient
    return gradients
