"""Names for the numbers in the TFLite schema."""

from __future__ import annotations

from typing import Any

from ai_edge_litert import schema_py_generated as generated


def numbers_of(enum: Any) -> dict[str, int]:
    return {name: value for name, value in vars(enum).items() if not name.startswith("_")}


OP_CODES = numbers_of(generated.BuiltinOperator)
TYPE_CODES = {name.lower(): code for name, code in numbers_of(generated.TensorType).items()}
OPTION_CODES = numbers_of(generated.BuiltinOptions)
OPTION_2_CODES = numbers_of(generated.BuiltinOptions2)
