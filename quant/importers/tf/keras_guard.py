"""Refuses Keras files that would run their own code or read other files, before Keras sees them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import h5py
from tensorflow.python.util import tf_export

from quant.api.errors import InputError
from quant.importers.tf.guard import refuse_op
from quant.importers.tf.keras_hub import is_of_keras_hub, only_computes

_WAY_OUT = "Export the model as a SavedModel or a float .tflite, and give that."
_RUNS_CODE = (
    *("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"),
    *("InstanceMethod", "ClassMethod", "InstanceProperty"),
)
# Layers of Keras 2 that stand for a call of a TensorFlow function, and other classes that files
# name without a module.
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_UNLISTED = (
    *(*_OP_LAYERS, "TensorFlowOpLayer", "Functional", "Sequential", "Model", "TensorShape"),
    *("Policy", "PolicyV1", "BatchNormalizationV1", "BatchNormalizationV2", "FloatDTypePolicy"),
    *("__tuple__", "__keras_tensor__", "__tensor__", "__numpy__", "__slice__", "__ellipsis__"),
    *("__bytes__", "__typespec__"),
)
_NAMESPACES = ("layers", "initializers", "regularizers", "constraints", "mixed_precision", "ops")
_TRAINING = r"(tf_)?keras(\.src)?\.(optimizers|losses|metrics)(\.\w+)*"
_MODULES = re.compile(
    r"(tf_)?keras(\.src)?\.(layers|models|engine|ops|initializers|regularizers|constraints"
    rf"|activations|dtype_policies|mixed_precision|applications|legacy|quantizers)(\.\w+)*|{_TRAINING}"
)
_TFMOT = "tensorflow_model_optimization."
_TENSOR_FUNCTIONS = re.compile(
    r"tensorflow\.python\.(framework\.(ops|tensor_conversion)|ops\.(gen_)?(array|math|nn|clip|linalg"
    r"|special_math|sort|image|manip|bitwise|signal|spectral|random|cond|tensor_\w+)(\W|_).*)"
)


def refuse_links(file: h5py.File) -> None:
    """HDF5 can keep a group or an array in any other file."""

    def is_outside(name: str, link: Any) -> str | None:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        stored_outside = isinstance(item, h5py.Dataset) and (item.external or item.is_virtual)
        return name if stored_outside or isinstance(link, h5py.ExternalLink) else None

    if name := file.visititems_links(is_outside):
        raise InputError(
            "unsafe_model",
            f"The model keeps {name} in another file, which was not read. "
            "Save the model again with its weights inside.",
        )


def refuse_custom_code(config: Any, keras: ModuleType, extras: Collection[str]) -> None:
    """Every class must be one of Keras's own, or one of `extras`."""
    known = {*_UNLISTED, *extras}
    known.update(name for space in _NAMESPACES for name in dir(getattr(keras, space, None)))
    known.update(dir(getattr(keras, "dtype_policies", None)))
    for layer, entry in _objects({**config, "compile_config": None}):
        kind, module, settings = entry["class_name"], entry.get("module"), entry.get("config")
        if kind in _RUNS_CODE:
            raise _refusal(layer, f"is a {kind.strip('_')}, which runs Python code from the file")
        if kind == "function":
            _check_function(layer, settings, module, keras)
            continue
        if is_of_keras_hub(module):
            if not only_computes(layer, entry):
                raise _refusal(layer, f"is KerasHub's {kind}, which may read files or run code")
            continue
        ours = (
            kind in known
            if module in (None, "keras", "tf_keras") or module.startswith(_TFMOT)
            else _MODULES.fullmatch(module)
        )
        registered = str(entry.get("registered_name") or kind).removeprefix("keras>")
        if not (ours and re.fullmatch(r"[A-Z]\w*|__\w+__", kind) and registered == kind):
            raise _refusal(layer, f"needs the custom class {kind}, which is Python code")
        if isinstance(settings, dict):
            _check_settings(layer, kind, settings)


def _check_function(layer: str, name: Any, module: str | None, keras: ModuleType) -> None:
    in_keras = module in (None, "builtins") or _MODULES.fullmatch(str(module))
    is_activation = in_keras and hasattr(keras.activations, str(name))
    if not is_activation and not re.fullmatch(_TRAINING, str(module)):
        raise _refusal(layer, f"needs the custom function {name}, which is Python code")


def _check_settings(layer: str, kind: str, settings: dict[str, Any]) -> None:
    if isinstance(settings.get("vocabulary"), str):
        raise _refusal(layer, "reads its vocabulary from a file")
    if kind == "TensorFlowOpLayer":
        refuse_op(layer, settings["node_def"]["op"])
    if kind in _OP_LAYERS:
        name = settings["function"]
        refuse_op(layer, name.removeprefix("raw_ops."))
        function = tf_export.get_symbol_from_name(name)
        if not _TENSOR_FUNCTIONS.fullmatch(getattr(function, "__module__", "")):
            raise _refusal(layer, f"calls tf.{name}, which does more than compute on tensors")


def _objects(config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each serialized object, with the name of the layer that it is or is in."""
    pending = [("model", config)]
    while pending:
        layer, value = pending.pop()
        if isinstance(value, dict) and "class_name" in value:
            settings = value.get("config")
            layer = str(settings.get("name") or layer) if isinstance(settings, dict) else layer
            yield layer, value
        if isinstance(value, dict | list):
            children = list(value.values()) if isinstance(value, dict) else value
            pending += [(layer, child) for child in reversed(children)]


def _refusal(layer: str, reason: str) -> InputError:
    return InputError("unsafe_model", f"Layer {layer} {reason}, so it was not loaded. {_WAY_OUT}")
