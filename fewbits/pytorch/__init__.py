"""Turns a PyTorch module into ONNX in the caller's process. Only this file works without torch."""

from __future__ import annotations

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` with no import: nothing is an instance of a class that was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_model(value: object) -> bool:
    kinds = [("torch.nn", "Module"), ("torch.export", "ExportedProgram")]
    return any(is_instance(value, *kind) for kind in kinds)
