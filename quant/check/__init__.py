"""Checks a quantized model: against the kernels' contract, and by running it."""
