import numpy as np
import pytest
import tensorflow as tf

from quant.ops.fake_quant import snap
from testkit.fake_quant import fake_quant, write_frozen_graph
from tests.quant.importers.sources import imported, run


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("Args", {}),
        ("Vars", {}),
        ("VarsPerChannel", {}),
        ("V2", {"round_mode": "HALF_UP"}),
        ("V3", {"signed_input": False}),
        ("V4", {}),
    ],
)
def test_grids_match_tensorflow_bit_for_bit(tmp_path, kind, more):
    random, nodes = np.random.default_rng(0), []
    for bits in range(2, 17):
        for narrow in (False, True):
            channels = (4,) if kind in ("VarsPerChannel", "V3") else ()
            high = random.uniform(0.5, 5, channels)
            low = high * random.choice([-1, 0, 0.2, random.uniform(-2, 0)])
            nodes.append(fake_quant(kind, low, high, bits, narrow, **more))

    def network(x):
        return tf.stack([node(row) for node, row in zip(nodes, tf.unstack(x), strict=True)])

    source = imported(write_frozen_graph(tmp_path / "model.pb", network, (len(nodes), 500, 4)))
    grids = source.trained_grids
    assert [(grid.num_bits) for grid in grids] == np.repeat(range(2, 17), 2).tolist()
    # Whole and half steps, so that half of the values are on ties, and some are out of range.
    halves = [random.integers(2 * g.low.min() - 6, 2 * g.high.max() + 6, (500, 4)) for g in grids]
    x = np.float32([half / 2 * grid.scale for half, grid in zip(halves, grids, strict=True)])
    expected = network(x).numpy()
    np.testing.assert_array_equal([snap(g, row) for g, row in zip(grids, x, strict=True)], expected)
    np.testing.assert_array_equal(run(source, x)[0], expected)
