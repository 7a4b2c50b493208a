"""Measures fewbits beside its peers. Run the modules from the repository: `python -m benchmarks.X`."""
