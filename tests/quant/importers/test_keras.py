import json
import shutil
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.backends.litert.runtime import Session, running
from quant.importers import cache, load
from quant.importers.tf.keras_guard import refuse_custom_code
from tests.quant.importers.sources import (
    assert_gives,
    float_ops,
    imported,
    kinds,
    normal,
    quantize,
    refusal,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)


def saved(model, folder, form="keras"):
    """Files lose their suffix, as uploads do."""
    if form == "saved_model":
        (model.export if isinstance(model, keras.Model) else model.save)(str(folder / "upload"))
        return folder / "upload"
    model.save(folder / f"model.{form}")
    return (folder / f"model.{form}").rename(folder / "upload")


def sequential(k, shape, *layers):
    return k.Sequential([k.Input(shape, name="x"), *layers])


@both
@pytest.mark.parametrize("form", ["keras", "h5"])
def test_ends_keep_their_names_and_order(tmp_path, k, form):
    image, extra = k.Input((8, 8, 3), name="image"), k.Input((4,), name="extra")
    x = k.layers.Conv2D(4, 3, activation="gelu", kernel_regularizer="l2")(image)
    x = k.layers.GlobalAveragePooling2D()(k.layers.BatchNormalization()(x))
    x = k.layers.Add()([k.layers.Dropout(0.5)(x), extra])
    model = k.Model(
        [image, extra], [k.layers.Dense(2, name="z")(x), k.layers.Dense(3, name="a")(x)]
    )
    model.compile("adam", "mse")
    source = imported(saved(model, tmp_path, form))
    (entry,) = source.model.entries()
    assert (source.format, entry.key) == (form, "serving_default")
    assert (entry.input_names, entry.output_names) == (["image", "extra"], ["z", "a"])
    assert not any(tensor.open_shape for tensor in source.model.tensors())
    inputs = [normal(1, 8, 8, 3), normal(1, 4)]
    assert_gives(source, inputs, [y.numpy() for y in model(inputs)])


@both
def test_dictionaries_nested_models_and_op_layers(tmp_path, k):
    inputs = {"b": k.Input((4,)), "a": k.Input((4,))}
    inner = sequential(k, (4,), k.layers.Dense(4))
    inner.compile("sgd", "mse")
    x = inner(inputs["a"] * 2 - inputs["b"])[:, 1:]
    mean = k.ops.mean if k is keras else tf.reduce_mean
    model = k.Model(inputs, {"score": mean(x, axis=1)})
    source = imported(saved(model, tmp_path))
    (entry,) = source.model.entries()
    assert (entry.input_names, entry.output_names) == (["a", "b"], ["score"])
    a, b = normal(1, 4), normal(1, 4, seed=1)
    assert_gives(source, [a, b], [model({"a": a, "b": b})["score"].numpy()])


def test_input_shapes_set_open_sizes(tmp_path):
    model = sequential(keras, (None, None, 3), keras.layers.Conv2D(2, 3))
    path, x = saved(model, tmp_path), normal(2, 5, 7, 3)
    assert imported(path).model.subgraphs[0].inputs[0].open_shape == (1, -1, -1, 3)
    source = imported(path, input_shapes={"x": x.shape})
    assert source.model.subgraphs[0].outputs[0].shape == (2, 3, 5, 2)
    assert_gives(source, [x], [model(x).numpy()])
    assert refusal(path, input_shapes={"x": [1, 5, 7, 4]}).field == "input_shapes"


@pytest.mark.parametrize(
    ("k", "policy", "form"),
    [
        (keras, "mixed_float16", "keras"),
        (keras, "bfloat16", "keras"),
        (keras, "mixed_bfloat16", "saved_model"),
        (tf_keras, "mixed_float16", "h5"),
        (tf_keras, "float64", "h5"),
    ],
)
def test_other_precisions_are_read_as_float32(tmp_path, k, policy, form):
    model = sequential(k, (8,), k.layers.Dense(4, activation="relu", dtype=policy))
    source, x = imported(saved(model, tmp_path, form)), normal(1, 8)
    assert kinds(source.model) == {"FULLY_CONNECTED": 1}
    assert [finding.code for finding in source.findings] == ["read_as_float32"]
    assert_gives(source, [x], [np.maximum(x @ model.get_weights()[0].astype(np.float32), 0)])


@both
@pytest.mark.parametrize("form", ["keras", "saved_model"])
def test_recurrent_layers_with_an_open_batch_size(tmp_path, k, form):
    layers = k.layers
    model = sequential(
        k,
        (5, 3),
        layers.Conv1D(4, 2),
        layers.Bidirectional(layers.GRU(3, return_sequences=True))
        if form == "keras"
        else layers.SimpleRNN(3, return_sequences=True),
        layers.LSTM(4, dropout=0.2),
    )
    source, x = imported(saved(model, tmp_path, form)), normal(1, 5, 3)
    assert all(op.kind != "CUSTOM" for op in source.model.ops())
    assert [signature.key for signature in source.model.signatures] == ["serving_default"]
    assert_gives(source, [x], [model(x).numpy()])


@both
def test_a_stateful_layer_keeps_its_state(tmp_path, k):
    model = k.Sequential([k.Input((2, 3), batch_size=1), k.layers.GRU(4, stateful=True)])
    with running(imported(saved(model, tmp_path)).model, 0) as runner:
        for x in normal(3, 1, 2, 3):
            np.testing.assert_allclose(runner.run([x])[0], model(x), atol=1e-5)


@pytest.fixture(scope="module")
def aware():
    tf_keras.utils.set_random_seed(0)
    layers, x = tf_keras.layers, tf_keras.Input((8, 8, 3), name="x")
    y = layers.ReLU()(layers.BatchNormalization(momentum=0.5)(layers.Conv2D(8, 3)(x)))
    y = layers.Add()([y, layers.DepthwiseConv2D(3, padding="same")(y)])
    y = layers.Dense(32)(layers.Flatten()(layers.MaxPooling2D()(y)))
    model = tfmot.quantization.keras.quantize_model(tf_keras.Model(x, y))
    for seed in range(5):
        model(normal(16, 8, 8, 3, seed=seed), training=True)
    return model


@pytest.mark.parametrize("form", ["h5", "keras", "saved_model"])
def test_a_tfmot_model_needs_no_data(tmp_path, aware, form):
    report, path = quantize(saved(aware, tmp_path, form))
    assert not float_ops(path)
    assert {node.status for node in report.fake_quants} == {"kept"}
    x, session = normal(16, 1, 8, 8, 3), Session(path)
    found = np.concatenate([session.run([sample])[0] for sample in x])
    assert np.abs(found - aware(x[:, 0])).max() < 1.5 * report.fake_quants[-1].scales[0]


def test_a_cached_import_gives_the_same_file(tmp_path, aware, monkeypatch):
    path, folder = saved(aware, tmp_path, "h5"), tmp_path / "cache"
    first, output = quantize(path, cache_dir=folder)
    content = output.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("quant.importers.tf.pipeline.import_model", None)
        second, output = quantize(path, cache_dir=folder)
    assert output.read_bytes() == content
    assert (second.fake_quants, second.size) == (first.fake_quants, first.size)

    batched = imported(path, folder, input_shapes={"x": [2, 8, 8, 3]})
    assert batched.model.subgraphs[0].inputs[0].shape == (2, 8, 8, 3)
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes()[:100])
        assert cache.fetch(file) is None
    assert len(imported(path, folder).trained_grids) == len(first.fake_quants)


def test_a_pruned_model_loads(tmp_path):
    model = tfmot.sparsity.keras.prune_low_magnitude(
        sequential(tf_keras, (8,), tf_keras.layers.Dense(4))
    )
    assert_gives(
        imported(saved(model, tmp_path, "h5")), [normal(1, 8)], [model(normal(1, 8)).numpy()]
    )


@both
@pytest.mark.parametrize("form", ["keras", "h5"])
def test_code_of_its_own_is_refused_by_name(tmp_path, k, form):
    class Twice(k.layers.Layer):
        def call(self, x):
            return 2 * x

    for layer, words in (
        (k.layers.Lambda(lambda x: 2 * x, name="double"), "Layer double is a Lambda"),
        (Twice(name="twice"), "Layer twice needs the custom class Twice"),
    ):
        error = refusal(saved(sequential(k, (4,), layer), tmp_path, form))
        assert error.code == "unsafe_model"
        assert words in error.message
        assert "SavedModel" in error.message


def edited(path, edit):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(path.parent / "parts")
    config = json.loads((path.parent / "parts/config.json").read_text())
    edit(config["config"]["layers"][-1])
    (path.parent / "parts/config.json").write_text(json.dumps(config))
    return path.parent / shutil.make_archive(path.parent / "edited", "zip", path.parent / "parts")


@pytest.mark.parametrize(
    "change",
    [
        {"module": "pathlib", "class_name": "Path"},
        {"module": "keras.models", "class_name": "load_model"},
        {"class_name": "TFSMLayer"},
        {"config": {"activation": {"module": "os", "class_name": "function", "config": "getcwd"}}},
        {"class_name": "StringLookup", "config": {"vocabulary": "words.txt"}},
    ],
)
def test_a_configuration_cannot_name_other_code_or_files(tmp_path, change):
    path = saved(sequential(keras, (4,), keras.layers.Dense(2)), tmp_path)
    assert refusal(edited(path, lambda layer: layer.update(change))).code == "unsafe_model"


@pytest.mark.parametrize("function", ["io.read_file", "raw_ops.ImmutableConst", "print"])
def test_an_op_layer_may_only_compute(tmp_path, function):
    x = tf_keras.Input((4,))
    path = saved(tf_keras.Model(x, tf.abs(x)), tmp_path)
    error = refusal(edited(path, lambda layer: layer["config"].update(function=function)))
    assert error.code == "unsafe_model"


@pytest.mark.parametrize("way", ["link", "storage"])
def test_weights_in_another_file_are_not_read(tmp_path, way):
    path = saved(sequential(tf_keras, (4,), tf_keras.layers.Dense(2)), tmp_path, "h5")
    with h5py.File(path, "r+") as file:
        if way == "link":
            file["elsewhere"] = h5py.ExternalLink(str(tmp_path / "other.h5"), "/")
        else:
            file.create_dataset("elsewhere", (4,), "f4", external=[(tmp_path / "other", 0, 16)])
    assert "keeps elsewhere in another file" in refusal(path).message


@pytest.mark.parametrize("form", ["keras", "h5"])
def test_damaged_files_and_bare_weights_get_a_clear_error(tmp_path, form):
    model = sequential(keras, (4,), keras.layers.Dense(2))
    path = saved(model, tmp_path, form)
    path.write_bytes(path.read_bytes()[:-900])
    assert "truncated" in refusal(path).message
    model.save_weights(tmp_path / "bare.weights.h5")
    assert "model.save" in refusal(tmp_path / "bare.weights.h5").message


@pytest.mark.skipif(keras.__version__ < "3.16", reason="it cannot be undone before")
@pytest.mark.parametrize("mode", ["int8", "int4", "float8"])
def test_a_model_that_keras_quantized_becomes_float_layers(tmp_path, mode):
    layers = keras.layers
    ids = keras.Input([4], dtype="int32", name="ids")
    table = layers.ReversibleEmbedding(20, 16, tie_weights=False)
    hidden = layers.EinsumDense("abc,cd->abd", (4, 32), bias_axes="d")(table(ids))
    model = keras.Model(ids, table(layers.Dense(16)(hidden), reverse=True))
    model.quantize(mode)
    source = load(saved(model, tmp_path), Recipe())
    assert {op.kind for op in source.model.ops()}.isdisjoint({"ROUND", "REDUCE_MAX", "CAST"})
    assert [finding.code for finding in source.findings] == ["weights_rounded_before"]
    sample = np.array([[1, 7, 19, 0]], np.int32)
    with running(source.model, 0) as runner:
        [found], expected = runner.run([sample]), model(sample).numpy()
    # Keras rounds each layer's input too, to 8 bits or to float8's 4.
    assert np.linalg.norm(found - expected) < (0.2 if mode == "float8" else 0.03) * np.linalg.norm(
        expected
    )


def hub_entry(module, kind, registered):
    return {"module": f"keras_hub.src.{module}", "class_name": kind, "registered_name": registered}


def test_keras_hub_is_named_where_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "keras_hub", None)
    entry = hub_entry("models.bert.bert_backbone", "BertBackbone", "keras_hub>BertBackbone")
    with pytest.raises(InputError, match=r"KerasHub's BertBackbone.*extra keras-hub"):
        refuse_custom_code(entry, keras, ())


def test_keras_hub_gives_its_layers_and_not_its_tokenizers(tmp_path):
    hub = pytest.importorskip("keras_hub")
    backbone = hub.models.ResNetBackbone(
        [64], [3], [64], [1], [1], "basic_block", image_shape=(16, 16, 3)
    )
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(hub.layers.ResNetImageConverter())
    model = hub.models.ResNetImageClassifier(backbone, 3, preprocessor=preprocessor)
    source = load(saved(model, tmp_path), Recipe())
    assert [finding.code for finding in source.findings] == ["preprocessor_left_out"]
    sample = np.random.default_rng(0).normal(size=(1, 16, 16, 3)).astype(np.float32)
    with running(source.model, 0) as runner:
        np.testing.assert_allclose(runner.run([sample])[0], model(sample), atol=1e-4)
    for entry in (
        hub_entry("models.bert.bert_tokenizer", "BertTokenizer", None),
        hub_entry("models.bert.bert_backbone", "BertBackbone", "keras_hub>BertTokenizer"),
    ):
        with pytest.raises(InputError, match="may read files"):
            refuse_custom_code(entry, keras, ())
