"""LiteRT's own kernels write into their inputs' buffers, also where another op still reads them."""

import pytest

from testkit.builder import Builder
from testkit.jobs import KERNELS, convert, normal_data, run, sqnr_db


def shared_sum(rank):
    """The sum's buffer is taken over by the product, which only its reshape leads to."""
    net = Builder()
    x = net.input([4, 6])
    total = net.binary("ADD", net.op("TANH", [x]), x)
    view = net.reshape(total, (1,) * (rank - 1) + (24,))
    product = net.binary("MUL", view, net.reshape(x, view.shape))
    return net.model(net.binary("SUB", net.reshape(net.op("TANH", [product]), (4, 6)), total))


@pytest.mark.parametrize("rank", [1, 4, 6])
@pytest.mark.parametrize("scheme", ["float16", "w8a8", "w8a16"])
def test_a_tensor_outlives_a_write_into_its_reshape(tmp_path, scheme, rank):
    model = shared_sum(rank)
    data = normal_data(model, 40)
    result = convert(tmp_path, model, data, scheme=scheme)
    expected = run(result.source, data)
    for kernels in KERNELS:
        assert sqnr_db(expected, run(result.content, data, kernels)) > 25
