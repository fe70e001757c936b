"""The graph representation of a model or a step: ops, nodes, graphs and their text form."""
