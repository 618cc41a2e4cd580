"""Turns what runs on a whole signal into the graph for its next chunk."""
