"""Users' data, in any of its formats, as samples that a model takes.

The names load on first use, so that `quant.data.formats` can be imported without NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from quant.data.dataset import describe
    from quant.data.feeding import open_samples
    from quant.data.samples import Samples
    from quant.data.synthetic import synthetic_samples

__all__ = ["Samples", "describe", "open_samples", "synthetic_samples"]
_MODULES = dict(zip(__all__, ["samples", "dataset", "feeding", "synthetic"], strict=True))

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(name)
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
