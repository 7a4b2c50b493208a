"""Real Keras models with an open batch size, judged against Keras itself."""

import numpy as np
import pytest

from quant.api.recipe import Recipe
from quant.api.requests import Quantize
from quant.backends.litert.reader import read_file
from quant.engine import handle
from testkit.jobs import run, sqnr_db

SIGNAL, TOKENS = (10, 6), (10,)


def attention(layers, ids):
    words = layers.Embedding(500, 32)(ids)
    mixed = layers.MultiHeadAttention(2, 16)(words, words, use_causal_mask=True)
    x = layers.LayerNormalization()(words + mixed)
    x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, activation="gelu")(x)))
    return layers.GlobalAveragePooling1D()(x)


def masked(layers, ids):
    words = layers.Embedding(500, 8, embeddings_initializer="he_normal", mask_zero=True)
    x = words(ids)
    words.set_weights([np.random.default_rng(0).normal(size=(500, 8))])
    return layers.LSTM(16)(x)


def stacked(layers, x):
    return layers.SimpleRNN(8)(layers.Bidirectional(layers.GRU(8, return_sequences=True))(x))


CASES = {
    "lstm": (3, SIGNAL, lambda layers, x: layers.LSTM(16)(x)),
    "gru": (3, SIGNAL, lambda layers, x: layers.GRU(16, return_sequences=True)(x)),
    "conv and lstm": (
        3,
        SIGNAL,
        lambda layers, x: layers.LSTM(16)(layers.Conv1D(8, 3, activation="relu")(x)),
    ),
    "masked": (3, TOKENS, masked),
    "attention": (3, TOKENS, attention),
    "lstm of keras 2": (2, SIGNAL, lambda layers, x: layers.LSTM(16)(x)),
    "stack of keras 2": (2, SIGNAL, stacked),
}


@pytest.mark.parametrize("name", CASES)
def test_gates_and_attention_are_integer(name, tmp_path):
    version, shape, build = CASES[name]
    pytest.importorskip("quant.importers.tf.pipeline")
    keras = pytest.importorskip("keras" if version == 3 else "tf_keras")
    keras.utils.set_random_seed(0)
    x = keras.Input(shape, name="x")
    model = keras.Model(x, keras.layers.Dense(4)(build(keras.layers, x)))
    source, output = tmp_path / ("model.keras" if version == 3 else "model.h5"), tmp_path / "out"
    model.save(source)
    random = np.random.default_rng(0)
    if shape == TOKENS:
        samples = random.integers(1, 500, (164, 10)) * (
            np.arange(10) < random.integers(4, 11, (164, 1))
        )
    else:
        samples = random.normal(size=(164, *shape))
    samples = samples.astype(np.float32)
    np.save(tmp_path / "data.npy", samples[:100])

    data, recipe = str(tmp_path / "data.npy"), Recipe(scheme="w8a8")
    request = Quantize(model=str(source), output=str(output), data=data, recipe=recipe)
    assert handle(request, lambda *_: None).verdict == "ok"
    result = read_file(output)
    # Unrolled, the three layers of the stack would outweigh their weights.
    assert (len(result.subgraphs) > 1) == name.startswith("stack")
    in_float = {op.kind for op in result.ops() if any(t.is_float for t in op.operands)}
    assert in_float <= {"QUANTIZE", "CAST", "NOT_EQUAL"}
    ((key, found),) = run(output.read_bytes(), {"x": samples[100:, None]}).items()
    assert sqnr_db({key: np.ravel(model(samples[100:]))}, {key: found}) >= 25
