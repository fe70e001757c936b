"""Pure functions from a graph to a graph, and the lowering of the result to native calls."""
