"""Reads .keras and .h5 files of Keras 2 and Keras 3, and traces the model for inference."""

from __future__ import annotations

import json
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np
import tensorflow as tf
import tf_keras

from quant.api.errors import InputError
from quant.api.recipe import Recipe
from quant.importers.tf import optimized_layers
from quant.importers.tf.ends import input_shape
from quant.importers.tf.graphs import Program
from quant.importers.tf.keras_guard import refuse_custom_code, refuse_links
from quant.importers.tf.keras_hub import drop_preprocessor
from quant.importers.tf.keras_quantized import dequantize
from quant.ir.inputs import DEFAULT_SIGNATURE


def read_h5(path: Path, scratch: Path, recipe: Recipe) -> Program:
    with h5py.File(path, "r", locking=False) as file:
        refuse_links(file)
        config, version = file.attrs.get("model_config"), file.attrs.get("keras_version", "2")
    if config is None:
        raise InputError(
            "bad_model",
            "This HDF5 file holds no model, at most its weights. Save it with `model.save`, not "
            "`model.save_weights`.",
        )
    named = scratch / "model.h5"  # Keras goes by the suffix
    named.symlink_to(path.resolve())
    version = version.decode() if isinstance(version, bytes) else version
    return _trace(_load(named, json.loads(config), version), recipe)


def read_keras_folder(folder: Path, scratch: Path, recipe: Recipe) -> Program:
    """An unpacked .keras file. Keras gets an archive of just the three files that were checked."""
    for name in ("config.json", "metadata.json", "model.weights.h5"):
        if not (folder / name).is_file():
            raise InputError("bad_model", f"The Keras model lacks its {name}. Save it again.")
    with h5py.File(folder / "model.weights.h5", "r", locking=False) as file:
        refuse_links(file)
    config = json.loads(
        (folder / "config.json").read_bytes(), object_hook=optimized_layers.built_once
    )
    findings = drop_preprocessor(config)
    metadata = (folder / "metadata.json").read_bytes()
    with zipfile.ZipFile(scratch / "model.keras", "w", strict_timestamps=False) as archive:
        archive.writestr("config.json", json.dumps(config))
        archive.writestr("metadata.json", metadata)
        archive.write(folder / "model.weights.h5", "model.weights.h5")
    version = json.loads(metadata)["keras_version"]
    program = _trace(_load(scratch / "model.keras", config, version), recipe)
    program.findings += findings
    return program


def _load(path: Path, config: Any, version: str) -> Any:
    if not version.startswith(("1.", "2")):
        refuse_custom_code(config, keras, ())
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    extras = optimized_layers.classes()
    refuse_custom_code(config, tf_keras, extras)
    # Otherwise AutoGraph rewrites tfmot's source code, which takes longer than all the rest.
    load_model = tf.autograph.experimental.do_not_convert(tf_keras.models.load_model)
    with tf_keras.utils.custom_object_scope(extras):
        return load_model(str(path), compile=False, safe_mode=True)


def _trace(model: Any, recipe: Recipe) -> Program:
    if not getattr(model, "inputs", None):
        raise InputError(
            "bad_model",
            "The Keras model does not tell its input's shape. Start it with `keras.Input`, and "
            "save it again.",
        )
    findings = dequantize(model) if isinstance(model, keras.Model) else []
    is_sequential = isinstance(model, keras.Sequential | tf_keras.Sequential)
    structure = model.inputs[0] if is_sequential else model.input
    input_names = _names(structure)
    # Data that is keyed for a file from TensorFlow's converter then fits this one too.
    labels = {name: f"{DEFAULT_SIGNATURE}_{name}:0" for name in input_names}
    specs = [
        tf.TensorSpec(input_shape(recipe, name, labels[name], tf.TensorShape(t.shape), 1), t.dtype)
        for name, t in zip(input_names, tf.nest.flatten(structure), strict=True)
    ]

    def infer(*inputs: Any) -> Any:
        return tf.nest.flatten(model(tf.nest.pack_sequence_as(structure, inputs), training=False))

    graph = tf.function(infer, autograph=False).get_concrete_function(*specs).graph
    variables = {id(variable.handle): variable for variable in graph.variables}
    values = {
        inner.op.name: np.asarray(variables.get(id(outer), outer).numpy())
        for outer, inner in graph.captures
        if id(outer) in variables or outer.dtype != tf.resource
    }
    output_names = _names(model.outputs if is_sequential else model.output)
    return Program.of(
        DEFAULT_SIGNATURE,
        graph.as_graph_def(),
        {name: tensor.name for name, tensor in zip(input_names, graph.inputs, strict=False)},
        {name: tensor.name for name, tensor in zip(output_names, graph.outputs, strict=True)},
        values=values,
        effects=[op.name for op in graph.control_outputs],
        labels=labels,
        findings=findings,
    )


def _names(ends: Any) -> list[str]:
    """A dictionary's keys, or else the layers' names, in the order of `tf.nest.flatten`."""
    tensors = tf.nest.flatten(ends)
    if isinstance(ends, dict) and len(ends) == len(tensors):
        return [str(key) for key in sorted(ends)]
    seen: Counter[str] = Counter()
    names = []
    for layer in (tensor._keras_history[0].name for tensor in tensors):
        names.append(f"{layer}_{seen[layer]}" if seen[layer] else layer)
        seen[layer] += 1
    return names
