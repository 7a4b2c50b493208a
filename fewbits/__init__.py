"""Turns TensorFlow, PyTorch and ONNX models into checked integer TFLite files."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbits.client import Client
    from fewbits.library import compare, inspect, quantize
    from fewbits.result import QualityWarning, Result
    from fewbits.runnable import Runnable
    from quant.api.errors import FewbitsError, InputError
    from quant.api.recipe import Recipe
    from quant.api.report import Comparison, Finding, ModelSummary, Report
    from service.schemas import Dataset, Job, Model

__version__ = "0.2.0"
__all__ = [
    "Client",
    "Comparison",
    "Dataset",
    "FewbitsError",
    "Finding",
    "InputError",
    "Job",
    "Model",
    "ModelSummary",
    "QualityWarning",
    "Recipe",
    "Report",
    "Result",
    "Runnable",
    "compare",
    "inspect",
    "quantize",
]

# Each name is imported on first use, so that the command starts at once.
_HOMES = {
    "fewbits.client": ("Client",),
    "fewbits.library": ("compare", "inspect", "quantize"),
    "fewbits.result": ("QualityWarning", "Result"),
    "fewbits.runnable": ("Runnable",),
    "quant.api.errors": ("FewbitsError", "InputError"),
    "quant.api.recipe": ("Recipe",),
    "quant.api.report": ("Comparison", "Finding", "ModelSummary", "Report"),
    "service.schemas": ("Dataset", "Job", "Model"),
}

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for one of these.

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                from fewbits.namesakes import own_packages

                with own_packages():
                    return globals().setdefault(name, getattr(importlib.import_module(home), name))
        raise AttributeError(f"module 'fewbits' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
