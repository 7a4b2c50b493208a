import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from numpy.testing import assert_array_equal

from quant.backends.litert.writer import serialize
from quant.data import synthetic_samples
from quant.ir.options import Gather
from testkit.builder import Builder
from tests.quant.data.helpers import encoder, taking


def made(model, count=30, seed=0):
    return synthetic_samples(model, model.entries()[0], count, seed)


def test_a_sample_depends_only_on_the_seed_and_its_index():
    model = taking(1, 8)
    assert_array_equal(made(model)[4], made(model, 5)[-1])
    assert not np.array_equal(made(model)[4], made(model)[5])
    assert not np.array_equal(made(model)[4], made(model, seed=1)[4])


@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
def test_ids_cover_their_table_and_masks_pad_at_the_end(dtype):
    masks, ids = map(np.concatenate, zip(*made(encoder(dtype=dtype), 100), strict=True))
    assert ids.dtype == dtype
    assert set(ids.ravel()) == set(range(50))
    assert set(masks.ravel()) == {0, 1}
    assert masks[:, 0].all()
    assert (np.diff(masks) <= 0).all()


@pytest.mark.parametrize("kind", ["LOG", "SQRT", "RSQRT"])
def test_the_interpreter_gives_finite_results(kind):
    net = Builder()
    x = net.op(kind, [net.reshape(net.input([1, 12]), [3, 4])])
    picks = net.input([5], "picks", "int32")
    model = net.model(net.op("GATHER", [x, picks], (3, 5), Gather(axis=1)))
    run = Interpreter(model_content=serialize(model)).get_signature_runner()
    for values, indices in made(model):
        assert np.isfinite(*run(x=values, picks=indices).values()).all()
