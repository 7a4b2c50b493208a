"""Users' data, in any of its formats, as samples that a model takes."""

from quant.data.dataset import describe
from quant.data.feeding import open_samples
from quant.data.samples import Samples
from quant.data.synthetic import synthetic_samples

__all__ = ["Samples", "describe", "open_samples", "synthetic_samples"]
