"""Holds each op's shape and gradient rules to the interpreter."""

import numpy as np
import pytest

from quant.analysis.gradients import backward
from quant.analysis.sensitivity import through_clamp
from quant.backends.litert.runtime import fragment
from quant.ops import blocks, control, fake_quant
from quant.ops.registry import OPS
from quant.ops.roles import result_shapes
from testkit.growers import GROWERS
from testkit.random_graphs import random_graph, random_inputs

# Their results come from a subgraph, state, chance or a plug-in, or their operands are bits.
UNRULED = {*control.DEFINITIONS, "BITCAST"}
# No float graph that reaches the planner holds them.
UNDRAWN = {*blocks.DEFINITIONS, *fake_quant.DEFINITIONS}
# They always stay float, so an estimate of how much noise they pass on is enough.
GUESSED = {"CONV_3D", "CONV_3D_TRANSPOSE", "L2_POOL_2D", "LOCAL_RESPONSE_NORMALIZATION"}
# Their rules are rough on purpose: flat steps count as slopes, and borders as the middle.
ROUGH = {"CEIL", "FLOOR", "ROUND", "RESIZE_BILINEAR", "MIRROR_PAD", "AVERAGE_POOL_2D"}


def test_every_op_has_its_rules_and_is_drawn():
    assert {kind for kind, row in OPS.items() if row.shape is None} == UNRULED
    lacking = {kind for kind, row in OPS.items() if row.gradient is None}
    assert lacking - UNRULED - UNDRAWN == GUESSED
    assert GROWERS.keys() == OPS.keys() - UNRULED - UNDRAWN


@pytest.mark.parametrize("kind", GROWERS)
def test_the_rules_agree_with_the_interpreter(kind):
    for seed in range(4):
        model, random = random_graph(seed, kind), np.random.default_rng(seed)
        graph = model.subgraphs[0]
        op = next(op for op in reversed(graph.ops) if op.kind == kind)
        live = list(dict.fromkeys(t for t in op.operands if not t.is_constant))
        traced = [*live, *op.outputs]
        found = fragment(graph.inputs, traced, graph.ops).run(random_inputs(model, random))
        values = dict(zip(traced, found, strict=True))
        assert result_shapes(op) == [values[tensor].shape for tensor in op.outputs]
        if kind not in GUESSED | ROUGH and op.output.is_float:
            check_gradient(op, live, values, random)


def check_gradient(op, live, values, random):
    """Along a random direction, against a central difference."""
    run = fragment(live, op.outputs, [op]).run
    weights = [random.standard_normal(t.shape, np.float32) * t.is_float for t in op.outputs]
    passed = [through_clamp(op, g, values[t]) for g, t in zip(weights, op.outputs, strict=True)]
    steps = {t: 2e-4 * random.standard_normal(t.shape, np.float32) for t in live if t.is_float}

    def loss(sign):
        moved = [np.asarray(values[t] + sign * steps[t]) if t in steps else values[t] for t in live]
        return sum(np.vdot(g.astype(float), y) for g, y in zip(weights, run(moved), strict=True))

    terms = [g * steps[tensor] for tensor, g in backward(op, passed, values, random)]
    size = sum(float(np.linalg.norm(term)) for term in terms)
    assert sum(map(np.sum, terms)) == pytest.approx((loss(1) - loss(-1)) / 2, abs=0.1 * size + 1e-5)
