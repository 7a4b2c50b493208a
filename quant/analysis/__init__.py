"""Measures a float model on sample data: its ranges, and what each tensor does to the outputs."""
