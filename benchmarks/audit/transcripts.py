"""Whisper's encoder, scored by the words that its float decoder then reads.

Hugging Face publishes the weights, and both halves are converted here, for ten seconds of sound.
"""

from __future__ import annotations

import json
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import ShortTimeFFT
from scipy.special import softmax

from benchmarks.audit.program import Array, Program, Run
from benchmarks.audit.records import REVIEWS
from benchmarks.audit.sounds import RATE, gain, noise, spoken
from benchmarks.audit.sources import Converted, File
from benchmarks.audit.tasks import Samples, Task

REPOSITORY = "openai/whisper-tiny"
FRAMES, MELS, WIDTH, LAYERS, TOKENS = 1000, 80, 384, 4, 24
PROMPT = (50258, 50259, 50359, 50363)  # start, English, transcribe, no timestamps
END = 50257
CALIBRATION_CLIPS, FRESH_CLIPS = 16, 40


def _published(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def _convert(half: str) -> bytes:
    import tensorflow as tf
    from safetensors.numpy import load_file

    from benchmarks.unseen import attention, dense, layer_norm

    stored = load_file(_published("model.safetensors"))
    weights = {name.removeprefix(f"model.{half}."): values for name, values in stored.items()}
    weights |= {
        name.replace("weight", "bias"): np.zeros(WIDTH, np.float32)
        for name in weights
        if "k_proj" in name
    }
    norm = partial(layer_norm, weights, epsilon=1e-5)

    def attend(x: Any, name: str, bias: Any = None, memory: Any = None) -> Any:
        names = [f"{name}.{part}_proj" for part in ("q", "k", "v", "out")]
        return x + attention(weights, norm(x, f"{name}_layer_norm"), names, bias, memory)

    def blocks(x: Any, bias: Any = None, memory: Any = None) -> Any:
        x += weights["embed_positions.weight"][: x.shape[1]]
        for name in (f"layers.{index}" for index in range(LAYERS)):
            x = attend(x, f"{name}.self_attn", bias)
            if memory is not None:
                x = attend(x, f"{name}.encoder_attn", memory=memory)
            hidden = dense(weights, norm(x, f"{name}.final_layer_norm"), f"{name}.fc1")
            x += dense(weights, tf.nn.gelu(hidden), f"{name}.fc2")
        return norm(x, "layer_norm")

    def encoder(x: Any) -> Any:
        for name, stride in (("conv1", 1), ("conv2", 2)):
            x = tf.pad(x, [[0, 0], [1, 1], [0, 0]])
            x = tf.nn.conv1d(x, weights[f"{name}.weight"].T, stride, "VALID")
            x = tf.nn.gelu(x + weights[f"{name}.bias"])
        return blocks(x)

    def decoder(features: Any, tokens: Any) -> Any:
        table = weights["embed_tokens.weight"]
        causal = np.triu(np.full((TOKENS, TOKENS), -1e9, np.float32), 1)
        return tf.matmul(
            blocks(tf.gather(table, tokens), causal, features), table, transpose_b=True
        )

    network: Any = encoder
    specs = [tf.TensorSpec([1, FRAMES, MELS], name="mel")]
    if half == "decoder":
        network = decoder
        specs = [tf.TensorSpec([1, FRAMES // 2, WIDTH]), tf.TensorSpec([1, TOKENS], tf.int32)]
    concrete = tf.function(network, autograph=False).get_concrete_function(*specs)
    return bytes(tf.lite.TFLiteConverter.from_concrete_functions([concrete]).convert())


_WHISPER = Converted(REPOSITORY, _convert)
ENCODER, DECODER = File(_WHISPER, "encoder"), File(_WHISPER, "decoder")


@cache
def _decoder(sources: str) -> Program:
    return Program(DECODER.read(Path(sources)))


def _log_mel(sound: Array) -> Array:
    filters = json.loads(_published("preprocessor_config.json").read_text())["mel_filters"]
    padded = np.pad(sound, (0, FRAMES * 160))[: FRAMES * 160]
    power = ShortTimeFFT.from_window("hann", RATE, 400, 240).spectrogram(padded, p0=0, p1=FRAMES)
    logs = np.log10((np.array(filters) @ power).clip(1e-10)).T
    return np.asarray((logs.clip(logs.max() - 8) + 4) / 4, np.float32)


def _transcript(decoder: Program, features: Array) -> Array:
    tokens = np.array([*PROMPT, *[END] * (TOKENS - len(PROMPT))])
    for place in range(len(PROMPT), TOKENS):
        tokens[place] = decoder(features, tokens)[0][0, place - 1, : END + 1].argmax()
        if tokens[place] == END:
            break
    return tokens


def texts(sources: Path) -> list[str]:
    reviews = (line.split("\t")[0] for line in REVIEWS.read(sources).decode().splitlines())
    return [text for text in reviews if 8 <= len(text.split()) <= 14][
        : CALIBRATION_CLIPS + FRESH_CLIPS
    ]


def text_of(sources: Path, features: Array) -> str:
    """What the float decoder reads in an encoder's output."""
    pieces = {
        code: piece for piece, code in json.loads(_published("vocab.json").read_text()).items()
    }
    tokens = _transcript(_decoder(str(sources)), features)
    return "".join(pieces[token] for token in tokens if token < END).replace("Ġ", " ")


def samples(sources: Path) -> Samples:
    """Short reviews read aloud in noise. A fresh sample carries the float model's transcript."""
    rng, encoder = np.random.default_rng(0), Program(ENCODER.read(sources))
    mels = []
    for text in texts(sources):
        speech = spoken(text, rng)
        mels.append(_log_mel((speech + noise(len(speech), rng) * gain(rng, -35, -15)) * 0.05))
    fresh = [
        (mel, _transcript(_decoder(str(sources)), encoder(mel)[0]), np.array(str(sources)))
        for mel in mels[CALIBRATION_CLIPS:]
    ]
    return Samples([np.array(mels[:CALIBRATION_CLIPS])], fresh)


def _likeliest(run: Run, mel: Array, tokens: Array, sources: Array) -> tuple[Array, Array]:
    """After each word piece of the transcript, the ten likeliest to follow and their chances."""
    logits = _decoder(str(sources))(run(mel)[0], tokens)[0][0]
    rows = logits[len(PROMPT) - 1 : np.count_nonzero(tokens != END), : END + 1]
    pieces = np.argpartition(-rows, range(10))[:, :10]
    return pieces, np.take_along_axis(softmax(rows, -1), pieces, -1)


def _expected(
    answer: tuple[Array, Array], reference: tuple[Array, Array], _: Any
) -> tuple[float, float]:
    pieces, chances = reference
    return chances[pieces == answer[0][:, :1]].sum(), len(pieces)


TASK = Task({"expected word pieces": _expected}, _likeliest)
