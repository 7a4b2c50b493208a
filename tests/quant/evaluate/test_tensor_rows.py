"""Every tensor in the report and the CSV is the file's tensor of that name."""

import csv
import io

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from quant.evaluate import tensor_rows
from quant.ir.options import FakeQuant
from service.spreadsheet import statistics_csv
from testkit.builder import Builder, small_classifier
from testkit.jobs import convert, normal_data

TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
BLOCKS = {"weights": {"num_bits": 4, "block_size": 32}}


def stored_tensors(content):
    """Type, shape, scales, zero points, axis and block size, by subgraph and name."""
    model, found = schema.ModelT.InitFromPackedBuf(content), {}
    for index, subgraph in enumerate(model.subgraphs):
        for tensor in subgraph.tensors:
            grid, stored = tensor.quantization, ([], [], None, None)
            if grid and isinstance(grid.details, schema.BlockwiseQuantizationT):
                assert grid.details.zeroPoints < 0
                raw = model.buffers[subgraph.tensors[grid.details.scales].buffer].data
                stored = raw.view(np.float16).tolist(), [0], None, grid.details.blockSize
            elif grid and grid.scale is not None:
                axis = grid.quantizedDimension if len(grid.scale) > 1 else None
                stored = grid.scale.tolist(), grid.zeroPoint.tolist(), axis, None
            key = index, tensor.name.decode()
            assert key not in found
            found[key] = TYPES[tensor.type], [int(size) for size in tensor.shape], *stored
    return found


def expect_the_files_tensors(result):
    stored, rows = stored_tensors(result.content), result.report.tensors
    lines = csv.DictReader(io.StringIO(statistics_csv(rows)))
    for row, line in zip(rows, lines, strict=True):
        dtype, shape, scales, zero_points, axis, block = stored[row.subgraph, row.name]
        assert (row.type, row.shape, row.grid is not None) == (dtype, shape, bool(scales))
        assert (line["name"], line["type"], line["shape"]) == (row.name, dtype, str(shape))
        assert (line["axis"], line["block_size"]) == tuple(
            "" if value is None else str(value) for value in (axis, block)
        )
        if grid := row.grid:
            assert (grid.type, grid.axis, grid.block_size) == (dtype, axis, block)
            assert grid.scales in ([], scales) and set(grid.zero_points) == set(zero_points)
            figures = len(scales), min(scales), max(scales)
            assert (grid.scale_count, grid.min_scale, grid.max_scale) == figures
            columns = ("channels", "min_scale", "max_scale", "zero_point")
            assert [float(line[column]) for column in columns] == [*figures, zero_points[0]]
    return {row.name: row for row in rows}


def two_layers(spread=1.0):
    net = Builder()
    weights = net.weights(64, 64, spread=0.1)
    weights = weights.with_values(weights.values * np.geomspace(1, spread, 64, dtype="f4")[:, None])
    hidden = net.dense(net.input([1, 64]), 64, "RELU", weights, name="hidden")
    return net.model(net.dense(hidden, 32, name="y"))


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
@pytest.mark.parametrize("io", ["float32", "int8", "uint8", "int16"])
def test_the_ends_are_the_files_for_each_io_type(tmp_path, scheme, io):
    rows = expect_the_files_tensors(convert(tmp_path, small_classifier(), scheme=scheme, io=io))
    assert (rows["x"].type, rows["logits"].type) == (io, io)
    inner = "int8" if scheme == "w8a8" else "int16"
    for end in ("x", "logits"):
        twins = [
            row for row in rows.values() if (row.min, row.max) == (rows[end].min, rows[end].max)
        ]
        assert {row.type for row in twins} >= {io, inner}


@pytest.mark.parametrize(
    ("recipe", "stored"),
    [
        ({"scheme": "dynamic", **BLOCKS}, ("int4", 32)),
        ({"scheme": "weight-only", **BLOCKS}, ("int4", 32)),
        ({"scheme": "weight-only"}, ("int8", None)),
        ({"scheme": "float16"}, ("float16", None)),
    ],
)
def test_weights_are_the_files(tmp_path, recipe, stored):
    rows = expect_the_files_tensors(convert(tmp_path, two_layers(), **recipe)).values()
    weights = [row for row in rows if row.kind == "weight"]
    assert [(row.type, row.grid and row.grid.block_size) for row in weights] == [stored] * 2


def test_what_was_seen_is_the_sources_even_after_equalization(tmp_path):
    model = two_layers(spread=300)
    data, (first, _) = normal_data(model, 40), model.ops()
    result = convert(tmp_path, model, data, scheme="w8a8", effort="balanced")
    rows = expect_the_files_tensors(result)
    weights, bias = first.input(1).values, first.input(2).values
    hidden = data["x"][:, 0] @ weights.T + bias
    assert rows["hidden"].equalized
    # Some samples are held out, so the peak is that of one of the others.
    assert np.isclose(hidden.max(axis=1), rows["hidden"].max, rtol=1e-4).any()
    counts = rows["hidden"].histogram.counts
    lowest = (hidden < rows["hidden"].max / len(counts)).mean()
    assert counts[0] / sum(counts) == pytest.approx(lowest, abs=0.05)
    row = rows[first.input(1).name]
    assert (row.min, row.max) == (weights.min(), weights.max()) != row.equalized


def test_weights_are_the_sources_even_after_a_factor_is_folded_into_them(tmp_path):
    net = Builder()
    weights = net.weights(8, 8)
    y = net.binary("MUL", net.dense(net.input([1, 8]), 8, weights=weights), net.constant(10.0))
    row = expect_the_files_tensors(convert(tmp_path, net.model(y), scheme="w8a8"))[weights.name]
    assert (row.min, row.max) == (weights.values.min(), weights.values.max())
    assert row.equalized == pytest.approx((10 * row.min, 10 * row.max))


def test_a_long_table_of_layers_keeps_only_the_quantized_ones(tmp_path, monkeypatch):
    recipe = {"scheme": "dynamic", "overrides": [{"match": "y", "scheme": "float32"}]}
    for limit, listed in ((2, ["hidden", "y"]), (1, ["hidden"])):
        monkeypatch.setattr("quant.evaluate.diagnosis.layers.MAX_WHOLE_TABLE", limit)
        layers = convert(tmp_path, two_layers(), **recipe).report.layers
        assert [layer.name for layer in layers] == listed


def test_the_longest_lists_of_scales_are_left_out_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_rows, "MAX_LISTED_SCALES", 90)
    rows = expect_the_files_tensors(convert(tmp_path, two_layers(), scheme="w8a8")).values()
    grids = [row.grid for row in rows if row.kind == "weight"]
    assert [(len(grid.scales), grid.scale_count) for grid in grids] == [(0, 64), (32, 32)]


def test_a_fake_quant_node_names_the_files_tensor_and_its_zero_point(tmp_path):
    net = Builder()
    x = net.input([1, 8])
    for low in (-1.0, -2.0):
        x = net.dense(net.op("FAKE_QUANT", [x], opts=FakeQuant(min=low, max=3.0, num_bits=8)), 8)
    result = convert(tmp_path, net.model(x), scheme="w8a8")
    stored = stored_tensors(result.content)
    assert len(result.report.fake_quants) == 2
    for node in result.report.fake_quants:
        dtype, _, scales, zero_points, *_ = stored[0, node.tensor]
        assert (node.grid.type, node.grid.scales) == (dtype, scales)
        assert node.grid.zero_points == zero_points == [node.zero_points[0] - 128]
