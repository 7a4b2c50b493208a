"""Fits each filter and bias, in the order of the graph, to the errors of the layers before it.

The layer's quantized input comes from the real kernels. Its target is the float layer on the
float input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from quant.analysis.budget import Budget
from quant.analysis.tails import Profile
from quant.backends.litert.runtime import to_stored
from quant.data.workload import Subset
from quant.ir.dtypes import OPAQUE_TYPES
from quant.ir.graph import Op, Subgraph, Tensor
from quant.ir.grid import Array
from quant.methods.gptq.fitting import Layer, fit_layer
from quant.methods.gptq.streams import Stream
from quant.ops.roles import constant_filter, filter_layout
from quant.plan import Plan, Step
from quant.plan.lower import Lowering
from quant.system.parallel import ahead


def can_refit(subgraph: Subgraph) -> bool:
    """Whether its ops can run a few at a time: they have no state, calls or changing shapes."""
    plain = all(t.open_shape is None and not t.is_variable for t in subgraph.tensors())
    numeric = all(t.dtype not in OPAQUE_TYPES for t in subgraph.tensors())
    return plain and numeric and not any(op.callees for op in subgraph.ops)


def refit(
    subgraph: Subgraph,
    plan: Plan,
    samples: Subset,
    profiles: Mapping[Tensor, Profile],
    shared: set[Tensor],
    budget: Budget,
    threads: int,
    progress: Callable[[float], None],
) -> None:
    """Replace the subgraph's filters and biases by fitted ones, and their grids in the plan."""
    layers = [
        Layer(op, place, _positions(op, len(samples), profiles.get(op.output), budget))
        for place, op in enumerate(subgraph.ops)
        if _is_fittable(op, plan.steps[op], shared)
    ]
    if not layers or not subgraph.inputs:
        return
    batch = [
        np.stack(column) for column in zip(*(samples[i] for i in range(len(samples))), strict=True)
    ]
    last_use = {t: place for place, op in enumerate(subgraph.ops) for t in op.operands}
    # The float side runs ahead on another thread, with ops that the fitting does not touch.
    originals = [replace(op, inputs=list(op.inputs)) for op in subgraph.ops]
    floats = Stream(dict(zip(subgraph.inputs, batch, strict=True)))
    targets = ahead(_float_patches(floats, originals, layers, last_use), threads)

    lowering = Lowering(subgraph, plan.ends)
    stream = Stream({t: to_stored(x, t) for t, x in zip(lowering.inputs, batch, strict=True)})
    del batch
    lowered = done = 0
    for layer, exact in zip(layers, targets, strict=True):
        for op in subgraph.ops[lowered : layer.place]:
            lowering.add(op, plan.steps[op])
        step = plan.steps[layer.op]
        source = lowering.form(layer.op.input(0), step.inputs[0])
        live = {tensor for tensor, place in last_use.items() if place >= layer.place}
        stream.advance(lowering.ops[done:], lowering.forms_of(live))
        lowered, done = layer.place, len(lowering.ops)
        fit_layer(layer, step, exact, layer.patches(stream.values[source], source.grid), budget)
        progress(layer.place / len(subgraph.ops))


def _is_fittable(op: Op, step: Step, shared: set[Tensor]) -> bool:
    if filter_layout(op) not in ("convolution", "depthwise", "dense") or not constant_filter(op):
        return False
    grid, weights = step.inputs[1], op.input(1)
    free = not (weights.trained or weights in shared or op.input(0).is_constant)
    single = weights.size == op.output.shape[-1]  # one weight per scale is exact
    # The run-time rounding of a dynamic layer's input hides what fitting 8-bit weights gains.
    free &= step.precision.compute != "dynamic" or step.precision.weight_bits < 8
    return free and not single and grid is not None and not grid.block


def _positions(op: Op, samples: int, profile: Profile | None, budget: Budget) -> Array:
    """A random choice that favours the positions that matter, such as tokens over padding."""
    each = op.output.size // op.output.shape[-1]
    weights = op.input(1)
    depthwise = filter_layout(op) == "depthwise"
    columns = weights.size // (weights.shape[3] if depthwise else weights.shape[0])
    count = min(budget.rows(columns, weights.size if depthwise else columns), each * samples)
    random = np.random.default_rng(0)
    shares = profile.effect.profile if profile else None
    if shares is None or len(shares) != each or each == 1:
        return np.sort(random.choice(each * samples, count, replace=False))
    # Evenly spaced draws take a position as often as its share says, give or take one.
    ladder = np.cumsum(np.tile(shares + 0.2 / each, samples))
    draws = (np.arange(count) + random.random(count)) * ladder[-1] / count
    return np.asarray(np.searchsorted(ladder, draws))


def _float_patches(
    stream: Stream, ops: list[Op], layers: list[Layer], last_use: Mapping[Tensor, int]
) -> Iterator[Array]:
    done = 0
    for layer in layers:
        live = {tensor for tensor, place in last_use.items() if place >= layer.place}
        stream.advance(ops[done : layer.place], live)
        done = layer.place
        yield layer.patches(stream.values[ops[done].input(0)], None)
