"""Models that are only their inputs, and short ways to open data for them."""

import struct

import numpy as np
import pytest

from quant.api.errors import InputError
from quant.api.recipe import parse_recipe
from quant.data import open_samples
from testkit.builder import Builder


def taking(*shape, dtype="float32", classes=3, **named):
    """A model with the input `x`, or with the named shapes. A size of -1 is open."""
    net = Builder()
    for name, sides in (named or {"x": shape}).items():
        tensor = net.input([abs(side) for side in sides], name, dtype)
        tensor.open_shape = tuple(sides) if -1 in sides else None
    return net.model(net.op("CUSTOM", net.inputs, (1, classes), name="out"))


def encoder(lookup="GATHER", dtype="int32"):
    """Takes `attention_mask` and `ids`, of six tokens from a table of 50."""
    net = Builder()
    mask, ids = net.input([1, 6], "attention_mask", "int32"), net.input([1, 6], "ids", dtype)
    ids = net.op("CAST", [ids], dtype="int32")
    operands = [ids, 50] if lookup == "ONE_HOT" else [net.weights(50, 4), ids]
    return net.model(net.op(lookup, operands, (1, 6, 4)), net.op("CAST", [mask]))


def opened(path, model, **recipe):
    return open_samples(path, model, parse_recipe(recipe))[0]


def stacked(path, model, **recipe):
    """All the values of the first input."""
    return np.concatenate([sample[0] for sample in opened(path, model, **recipe)])


def refusal(path, model, **recipe):
    with pytest.raises(InputError) as caught:
        list(opened(path, model, **recipe))
    return f"{caught.value.code}: {caught.value}"


def npz(folder, save=np.savez, **arrays):
    path = folder / f"{len(list(folder.iterdir()))}.npz"
    save(path, **arrays)
    return path


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_metadata(model, mean, std):
    """Give the first input NormalizationOptions, in a flatbuffer that is laid out by hand."""

    def table(offsets, body):
        layout = struct.pack(f"<{len(offsets) + 2}H", 4 + 2 * len(offsets), 12, *offsets)
        layout = layout.ljust(16, b"\0")
        return struct.pack("<I", 20) + layout + struct.pack("<i", 16) + body

    options = table([4, 8], struct.pack("<IIIfIf", 8, 12, 1, mean, 1, std))
    content = table([4, 8], struct.pack("<I", 1) + options)
    for field in (4, 2, 3):  # process units, input tensors, subgraphs: each a vector of one
        content = table([0] * field + [4], struct.pack("<II", 4, 1) + content)
    model.metadata["TFLITE_METADATA"] = struct.pack("<I", 24) + b"M001" + content[4:]
    return model
