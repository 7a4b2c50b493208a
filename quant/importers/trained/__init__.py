"""Grids that a model was trained with, handled without TensorFlow."""
