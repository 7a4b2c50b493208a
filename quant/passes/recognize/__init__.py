"""Finds the blocks that exporters spell out, such as layer norm."""
