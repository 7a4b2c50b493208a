"""A way to judge each kind of output, as its user would."""
