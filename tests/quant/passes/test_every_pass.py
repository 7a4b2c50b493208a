"""Holds every pass to the float function, on graphs of every op. FEWBITS_GRAPHS sets how many."""

import os

import numpy as np
import pytest

from quant.api.errors import FewbitsError
from quant.api.recipe import parse_recipe
from quant.backends.litert.runtime import fragment
from quant.backends.litert.writer import serialize
from quant.ir.edit import clone, expand
from quant.ops.registry import definition
from quant.ops.roles import has_role
from quant.passes.verify import Verifier
from testkit.builder import small_classifier
from testkit.jobs import convert, legalized, run
from testkit.random_graphs import random_graph, random_inputs

SEEDS = range(int(os.environ.get("FEWBITS_GRAPHS", "300")))
ONCE_FAILED = (2910, 4253)  # an overwritten buffer, and an ADD_N that had to broadcast
TARGETS = ["litert", "litert", "tflite-micro", "ethos-u55", "ethos-u85"]
INTEGER, FLOAT = ["w8a8", "w8a8", "w4a8", "w8a16"], ["dynamic", "weight-only", "float16"]


def outputs(model, samples):
    subgraph = clone(model).subgraphs[0]
    expand(
        subgraph,
        lambda op: definition(op).rewrites[-1].spell(op) if has_role(op, "block") else None,
    )
    return list(map(fragment(subgraph.inputs, subgraph.outputs, subgraph.ops).run, samples))


def are_close(expected, found):
    """Devices get an approximate GELU, which is what the tolerance is for."""
    return all(
        a.shape == b.shape and np.allclose(a, b, 0, 2e-3 * max(np.abs(a.astype(float)).max(), 1))
        for a, b in zip(expected, found, strict=True)
    )


def random_recipe(model, random):
    target = str(random.choice(TARGETS))
    schemes = INTEGER + (FLOAT if target == "litert" else [])
    kinds = sorted({op.kind for op in model.ops() if random.random() < 0.15})
    overrides = [
        {"op": kind, "scheme": str(random.choice([*schemes, "float32"]))} for kind in kinds
    ]
    return parse_recipe(
        {"target": target, "scheme": str(random.choice(schemes)), "overrides": overrides}
    )


@pytest.mark.parametrize("seed", sorted({*SEEDS, *ONCE_FAILED}))
def test_each_pass_keeps_the_function(seed, monkeypatch):
    model, random = random_graph(seed), np.random.default_rng(seed)
    source, samples = serialize(model), [random_inputs(model, random) for _ in range(3)]
    expected, verify, seen = outputs(model, samples), Verifier.after, set()
    assert Verifier(model).trusted

    def run_too(verifier, name, edited):
        verify(verifier, name, edited)
        if (spelling := tuple(op.signature for op in edited.ops())) not in seen:
            seen.add(spelling)
            # On one sample, a comparison may fall the other way for the last bit's sake.
            assert sum(map(are_close, expected, outputs(edited, samples))) >= 2, name

    monkeypatch.setattr(Verifier, "after", run_too)
    legalized(model, random_recipe(model, random))
    assert serialize(model) == source


def test_a_pass_that_breaks_the_graph_is_named():
    model = small_classifier()

    def drop_first_op(subgraph):
        del subgraph.ops[0]

    def halve_a_filter(subgraph):
        weights = subgraph.ops[0].input(1)
        subgraph.ops[0].inputs[1] = weights.with_values(weights.values[:4])

    for edit in (drop_first_op, halve_a_filter):
        with pytest.raises(FewbitsError, match=edit.__name__):
            Verifier(model).run(clone(model), edit)


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 6])
def test_any_graph_gives_a_file_that_passes_its_checks(seed, tmp_path):
    model, random = random_graph(seed), np.random.default_rng(seed)
    samples = zip(*(random_inputs(model, random) for _ in range(12)), strict=True)
    data = dict(zip(model.entries()[0].input_names, map(np.stack, samples), strict=True))
    recipe = {"scheme": (INTEGER + FLOAT)[seed % 7], "effort": ["fast", "balanced"][seed % 2]}
    result = convert(tmp_path, model, data, preprocess={}, **recipe)
    assert run(result.content, data).keys() == run(result.source, data).keys()
