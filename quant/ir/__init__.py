"""The graph, its grids and weights, and the means to edit it."""
