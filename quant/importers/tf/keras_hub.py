"""KerasHub's layers and models. A file only names them: their code is the installed library's."""

from __future__ import annotations

import importlib
import re
from typing import Any

import keras

from quant.api.errors import InputError
from quant.api.report import Finding

_PACKAGE = re.compile(r"keras_(hub|nlp)\b")  # KerasNLP is its earlier name
# Not the tokenizers, preprocessors and converters, which read files that the model names.
_COMPUTING = re.compile(
    r"keras_hub\.src\.(layers\.modeling|models)(\.(?!\w*(tokenizer|preprocess|converter))\w+)+"
)


def is_of_keras_hub(module: object) -> bool:
    return bool(_PACKAGE.match(str(module)))


def only_computes(layer: str, entry: dict[str, Any]) -> bool:
    """Whether the class that Keras would pick for a serialized object is safe to build."""
    module, kind = entry["module"], entry["class_name"]
    try:
        importlib.import_module("keras_hub")
    except ImportError as error:
        raise InputError(
            "unsupported_model",
            f"Layer {layer} is KerasHub's {kind}, and KerasHub cannot be imported where the job "
            f"runs ({str(error).partition(' (')[0]}). Install fewbits there with its extra "
            "keras-hub, or give the SavedModel that `model.export` writes.",
        ) from None
    found = keras.saving.get_registered_object(entry.get("registered_name"))
    if found is None and _COMPUTING.fullmatch(module):
        found = getattr(importlib.import_module(module), kind, None)
    return isinstance(found, type) and bool(_COMPUTING.fullmatch(found.__module__))


def drop_preprocessor(config: dict[str, Any]) -> list[Finding]:
    """A task runs it in `predict` alone, so it is no part of the graph."""
    if not (is_of_keras_hub(config.get("module")) and config["config"].get("preprocessor")):
        return []
    config["config"]["preprocessor"] = None
    finding = Finding(
        code="preprocessor_left_out",
        severity="info",
        message="The KerasHub task's preprocessor is not part of the file.",
        remedy="Calibrate on what `model.preprocessor` returns, and feed the file the same.",
    )
    return [finding]
