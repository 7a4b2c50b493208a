import shutil

import numpy as np
import onnx
import pytest

from quant.api.errors import InputError
from quant.importers.formats import identify
from quant.importers.onnx.files import external_files
from testkit.onnx_models import Net, expected, imported, results


@pytest.fixture
def saved(tmp_path):
    net = Net()
    (tmp_path / "export").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 64}
    return net, net.save(tmp_path / "export", net.conv(net.input(1, 3, 4, 4), 3, 8), **options)


@pytest.mark.parametrize("form", ["file", "folder", "zip", "gztar"])
def test_external_data_comes_beside_the_model(tmp_path, saved, form):
    net, path = saved
    given = {"file": path, "folder": path.parent}.get(form)
    given = given or tmp_path / shutil.make_archive(tmp_path / "upload", form, tmp_path, "export")
    assert identify(given) == "onnx"
    source, (wanted,) = imported(given), expected(path, net.feeds)
    np.testing.assert_allclose(results(source.model, net.feeds)[0], wanted, atol=1e-5)
    np.testing.assert_array_equal(source.original([net.feeds["x"]])[0], wanted)
    assert external_files(path) == [path.parent / "weights.bin"]


def test_a_tar_that_starts_with_its_weights_is_only_glanced_at_until_it_is_loaded(tmp_path, saved):
    _, path = saved
    (path.parent / "big.bin").write_bytes(bytes(2 << 20))
    archive = tmp_path / shutil.make_archive(tmp_path / "upload", "gztar", tmp_path, "export")
    assert (identify(archive), imported(archive).format) == ("saved_model", "onnx")


def test_a_link_to_a_model_brings_no_neighbours(saved):
    _, path = saved
    path.with_name("upload").symlink_to(path)
    with pytest.raises(InputError, match="did not come with it"):
        imported(path.with_name("upload"))


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "unused"])
def test_external_data_is_never_read_from_outside(tmp_path, saved, way):
    _, path = saved
    outside = shutil.copy(path.parent / "weights.bin", tmp_path / "outside.bin")
    (path.parent / "link.bin").symlink_to(outside)
    model = onnx.load(path, load_external_data=False)
    tensor = model.graph.initializer[0]
    if way == "unused":
        tensor = model.graph.initializer.add(name="spare", dims=[1], data_type=1, data_location=1)
        tensor.external_data.add(key="location")
    places = {"absolute": str(outside), "link": "link.bin"}
    tensor.external_data[0].value = places.get(way, "../outside.bin")
    path.write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        imported(path)


def test_missing_cut_and_doubled_files_are_named(saved):
    _, path = saved
    weights = path.parent / "weights.bin"
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(InputError, match="truncated"):
        imported(path)
    weights.unlink()
    with pytest.raises(InputError, match=r"'weights\.bin', which did not come with it"):
        imported(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match="truncated or damaged"):
        imported(path)
    shutil.copy(path, path.with_name("other.onnx"))
    with pytest.raises(InputError, match=r"several models \(model.onnx and other.onnx\)"):
        imported(path.parent)


def test_nodes_may_come_in_any_order_but_not_in_a_circle(tmp_path):
    net = Net()
    path = net.save(tmp_path, net.Tanh(net.Relu(net.input(4))))
    model = onnx.load(path)
    model.graph.node.reverse()
    onnx.save(model, path)
    assert [op.kind for op in imported(path).model.ops()] == ["RELU", "TANH"]
    model.graph.node[1].input[0] = model.graph.node[0].output[0]
    onnx.save(model, path)
    with pytest.raises(InputError, match="depends on itself"):
        imported(path)


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_file_imports_or_is_refused(tmp_path, seed):
    net = Net(seed)
    x = net.MaxPool(net.conv(net.input(1, 1, 6, 6), 1, 2, 1), kernel_shape=[2, 2], strides=[2, 2])
    path = net.save(
        tmp_path, net.Softmax(net.Reshape(net.Transpose(x, perm=[0, 2, 3, 1]), [1, -1]))
    )
    content = bytearray(path.read_bytes())
    content[net.random.integers(4, len(content))] = net.random.integers(0, 20)
    path.write_bytes(content)
    try:
        assert imported(path).model.subgraphs[0].outputs
    except InputError as error:
        assert error.code in ("bad_model", "unsupported_model", "bad_recipe", "too_large")
