"""Runs the engine in a child process, with limits, because LiteRT can abort."""
