"""Runs a file beside its source, gives the verdict, and explains it."""
