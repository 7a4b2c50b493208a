"""How an op computes and how it stores its weights. A scheme is a name for one of these."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from quant.api.recipe import LayerScheme, Scheme

Compute = Literal["float32", "dynamic", "int8", "int16"]
Storage = Literal["float32", "float16", "integer"]

_SCHEMES: dict[LayerScheme, tuple[Compute, Storage]] = {
    "w8a8": ("int8", "integer"),
    "w4a8": ("int8", "integer"),
    "w8a16": ("int16", "integer"),
    "dynamic": ("dynamic", "integer"),
    "weight-only": ("float32", "integer"),
    "float16": ("float32", "float16"),
    "float32": ("float32", "float32"),
}


@dataclass(frozen=True)
class Precision:
    """`dynamic` has float activations, which the kernel quantizes anew at each run."""

    compute: Compute = "float32"
    weights: Storage = "float32"
    weight_bits: int = 8
    activation_bits: int = 8
    reason: str | None = None  # why it is not what the recipe asked for
    gate_filter: bool = True  # whether an int8 swish gets a filter that can undo equalization

    @classmethod
    def of(
        cls,
        scheme: Scheme | LayerScheme,
        weight_bits: int | None = None,
        activation_bits: int | None = None,
    ) -> Precision:
        assert scheme != "auto", "the recipe is not resolved"
        compute, weights = _SCHEMES[scheme]
        activation_bits = activation_bits or (16 if compute == "int16" else 8)
        compute = "int16" if compute == "int8" and activation_bits > 8 else compute
        return cls(compute, weights, weight_bits or (4 if scheme == "w4a8" else 8), activation_bits)

    @property
    def scheme(self) -> LayerScheme:
        if self.compute == "int8" and self.weight_bits <= 4:
            return "w4a8"
        return next(name for name, row in _SCHEMES.items() if row == (self.compute, self.weights))

    @property
    def dtype(self) -> str:
        """The type of the op's activations."""
        return "float32" if self.compute == "dynamic" else self.compute

    @property
    def is_integer(self) -> bool:
        return self.dtype != "float32"

    @property
    def is_weight_only(self) -> bool:
        return (self.compute, self.weights) == ("float32", "integer")

    def in_int8(self) -> Precision:
        return replace(self, compute="int8", activation_bits=8)

    def in_int16(self) -> Precision:
        return replace(self, compute="int16", activation_bits=16)


FLOAT32 = Precision()
