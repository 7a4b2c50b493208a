"""Ways to lower the error of a plan."""
