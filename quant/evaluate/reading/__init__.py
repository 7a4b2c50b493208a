"""Tells what a model's outputs are for, from its graph and its results on samples."""
