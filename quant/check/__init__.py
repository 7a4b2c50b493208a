"""Holds a written file to the kernels' contract, and to its device's own tool."""
