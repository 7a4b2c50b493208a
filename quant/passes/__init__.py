"""Rewrites of a float graph that keep its function."""
