"""Turns the layers that Keras's `model.quantize` changed back into float layers.

Traced as they are, they would measure and round their inputs with float ops on every call.
"""

from __future__ import annotations

from typing import Any

import keras

from quant.api.errors import InputError
from quant.api.report import Finding


def dequantize(model: Any) -> list[Finding]:
    """Each such layer then runs its float `call`, on the real values of its stored codes."""
    layers = [
        layer
        for layer in model._flatten_layers()
        if getattr(layer, "_is_quantized", False) and not isinstance(layer, keras.Model)
    ]
    modes = ", ".join(sorted({layer.quantization_mode for layer in layers}))
    for layer in layers:
        names = ("embeddings", "reverse_embeddings") if hasattr(layer, "embeddings") else ["kernel"]
        real = dict(zip(names, _real_weights(layer), strict=False))
        # The weights are read through properties, which only a subclass can replace.
        properties = {name: property(lambda _, w=weight: w) for name, weight in real.items()}  # type: ignore[misc]
        kind = type(layer)
        layer.__class__ = type(kind.__name__, (kind,), {"quantized_call": kind.call, **properties})
    finding = Finding(
        code="weights_rounded_before",
        severity="info",
        message=f"Keras had quantized {len(layers)} layers to {modes}. They were read as float "
        "layers with those rounded weights, and the result is measured against that.",
        remedy="Give the model from before `model.quantize`, so that weights are rounded once.",
    )
    return [finding] if layers else []


def _real_weights(layer: Any) -> list[Any]:
    try:
        from keras.src.quantizers.strategy_registry import get_strategy
    except ImportError:
        raise InputError(
            "unsupported_model",
            f"Layer {layer.name} was quantized by Keras's `model.quantize`, which can be undone "
            f"from Keras 3.16 on, and this is {keras.__version__}. Give the model as it was "
            "before that call.",
        ) from None
    stored = get_strategy(layer.quantization_mode).quantized_weights(layer)
    return [weight.dequantize("float32") for weight in stored]
