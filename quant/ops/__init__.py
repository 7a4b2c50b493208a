"""All that is known about each op."""
