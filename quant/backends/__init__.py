"""The runtimes and devices that a file can be made for. Each has a table of what it runs."""
