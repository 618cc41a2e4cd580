"""Chooses a solver for each node of a graph, and lowers the graph to a program."""
