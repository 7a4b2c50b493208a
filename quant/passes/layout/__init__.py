"""Puts a graph's images channels-last, by cancelling the transposes around its convolutions."""
