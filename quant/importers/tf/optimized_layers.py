"""The layers of the TensorFlow Model Optimization Toolkit (tfmot), in a form that loads.

tfmot saves .keras files that it cannot read back: loading builds its layers twice, and its
wrapper holds a different list of variables than it did when it was saved.
"""

from __future__ import annotations

from collections import ChainMap
from typing import Any

import tensorflow_model_optimization as tfmot


class QuantizeWrapperV2(tfmot.quantization.keras.QuantizeWrapperV2):  # type: ignore[misc]
    """Keras finds a layer's variables by its class's name, so this one keeps its parent's."""

    def load_own_variables(self, store: Any) -> None:
        """A wrapper around a layer that was built already lists that layer's variables first."""
        count = len(self._trainable_weights) + len(self._non_trainable_weights)
        repeated = max(len(store.keys()) - count, 0)
        own = {str(i - repeated): store[str(i)] for i in range(repeated, len(store.keys()))}
        super().load_own_variables(own)


def classes() -> dict[str, Any]:
    """By the names that files give them: those for quantization, pruning and clustering."""
    pruning = tfmot.sparsity.keras
    scopes = [
        tfmot.quantization.keras.quantize_scope(),
        pruning.prune_scope(),
        tfmot.clustering.keras.cluster_scope(),
    ]
    listed = ChainMap(*(table for scope in scopes for table in scope.custom_objects))
    others = (pruning.ConstantSparsity, pruning.PolynomialDecay, QuantizeWrapperV2)
    return dict(listed) | {kind.__name__: kind for kind in others}


def built_once(entry: dict[str, Any]) -> dict[str, Any]:
    """A JSON hook that leaves tfmot's layers, and those they wrap, to be built when called."""
    if str(entry.get("module")).startswith(tfmot.__name__):
        entry.pop("build_config", None)
        entry["config"].get("layer", {}).pop("build_config", None)
    return entry
