"""Builds the backward graph of a forward one, from a rule for each op."""
