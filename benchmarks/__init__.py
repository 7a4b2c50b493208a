"""Measures fewbits beside its peers. From the repository: `python -m benchmarks.X`."""
