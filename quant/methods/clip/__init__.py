"""Chooses activations' ranges, trading clipping against rounding."""
