"""Measures the values that a float model's tensors take on sample data."""
