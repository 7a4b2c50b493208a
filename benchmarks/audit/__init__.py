"""Asks of published models whether a verdict told the truth about the task.

The code that runs and scores a file imports nothing of the engine, so that the two cannot share
a mistake.
"""
